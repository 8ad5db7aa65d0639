"""A finished task never changes, and the tests notice when a protection is taken out."""

from pathlib import Path

import pytest
import torch
from support import (
    DROPOUT_NET,
    TASKS,
    TWO_RANKS,
    WITNESS,
    command,
    fit,
    fit_args,
    logits,
    pack_bytes,
    pack_of,
    refusal,
    results,
    unchanged,
    witnessed_logits,
)

from packlight.methods.packnet_task import PackNetTask
from packlight.pack import format as file
from packlight.pack import ledger
from packlight.packnet.masks import WeightMasks
from packlight.training.callbacks import packing

DECAY = {"model.optimizer_args": {"weight_decay": 0.05}}
CASES = {
    "sgd": DECAY,
    "adamw": {"model.optimizer": "torch.optim.AdamW", **DECAY},
    "per_task": {"model.norm": "per_task", **DECAY},
    "contiguous": {"model.channels_last": False},
    "accumulation": {"trainer.accumulate_grad_batches": 3},
    "dropout": DROPOUT_NET,
    "dropout_per_task": {**DROPOUT_NET, "model.norm": "per_task"},
    "no_retraining": {"model.retrain_epochs": 0},
    **{p: {"trainer.precision": p} for p in ("bf16-mixed", "bf16-true", "16-true", "64-true")},
}
OPTIMIZERS = [
    name
    for name in torch.optim.__all__
    if name[0].isupper() and name not in ("Optimizer", "SparseAdam", "SGD", "AdamW")
]


@pytest.mark.parametrize("settings", CASES.values(), ids=CASES)
def test_old_logits_are_equal_after_later_tasks(settings):
    assert unchanged(fit("run", {**WITNESS, **settings})) == [True] * 3


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_trains_and_holds_old_tasks(name):
    arguments = {"max_iter": 2} if name == "LBFGS" else {}
    settings = {"model.optimizer": name, "model.optimizer_args": arguments, "data.tasks": TASKS[:2]}
    run = fit("run", {**WITNESS, **settings, "model.epochs": 1})
    assert unchanged(run) == [True] * 2
    contents = pack_of(run).contents
    assert contents.weights["block2.conv.weight"][contents.owners["block2.conv.weight"] == 2].any()


@pytest.mark.parametrize("norm", ["frozen", "per_task"])
@pytest.mark.long
def test_two_ranks_agree_hold_old_tasks_and_count_each_image_once(norm, digits_run):
    settings = {**WITNESS, **DECAY, **TWO_RANKS, **DROPOUT_NET, "model.norm": norm}
    run = fit("run", {**settings, "trainer.accumulate_grad_batches": 1 + (norm == "per_task")})
    assert unchanged(run) == [True] * 3
    for task in "abc":
        torch.testing.assert_close(*(torch.load(run / f"{task}-rank{r}.pt") for r in (0, 1)), rtol=0, atol=0)
    samples = [task["samples"] for task in results(run)["tasks"].values()]
    assert samples == [task["samples"] for task in results(digits_run)["tasks"].values()]
    assert any(count % 2 for count in samples)
    if norm == "frozen":  # Here Lightning starts the second rank itself, and the run picks its own folder.
        done = command(*fit_args(..., {**settings, "trainer.max_epochs": 4}))
        assert done.returncode == 0, done.stderr
        (stopped,) = Path("runs").iterdir()
        assert pack_bytes(fit(stopped, {**settings, "ckpt_path": stopped / "last.ckpt"})) == pack_bytes(run)


@pytest.mark.parametrize("norm", ["frozen", "per_task"])
def test_later_tasks_have_no_effect_on_the_first(norm):
    settings = {**DROPOUT_NET, "model.prune_ratio": 0.5, "model.norm": norm}
    alone, followed = fit("alone", {**settings, "data.tasks": TASKS[:1]}), fit("followed", settings)
    assert torch.equal(logits(alone, "a"), logits(followed, "a"))
    assert pack_of(alone).task("a").seal == pack_of(followed).task("a").seal


PROTECTIONS = {
    "restoring weights": (WeightMasks, "restore", lambda self: None),
    "freezing statistics": (packing, "freeze_statistics", lambda backbone: None),
    "freezing gains": (PackNetTask, "trainable", lambda self, phase: list(self.parameters())),
}


@pytest.mark.parametrize("protection", PROTECTIONS)
def test_the_seal_stops_a_run_without_a_protection(protection, monkeypatch, capsys):
    monkeypatch.setattr(*PROTECTIONS[protection])
    assert "the seal of task 'a' is broken" in refusal(capsys, *fit_args("run", {**WITNESS, **DECAY}))
    assert unchanged("run") == [True]


@pytest.mark.parametrize("case", ["sgd", "adamw", "per_task", "contiguous", "bf16-mixed"])
def test_old_logits_move_without_restoring_and_seals(case, monkeypatch):
    monkeypatch.setattr(*PROTECTIONS["restoring weights"])
    monkeypatch.setattr(ledger, "verify_seals", lambda contents: None)
    monkeypatch.setattr(file, "verify_chain", lambda contents: None)
    assert unchanged(fit("run", {**WITNESS, **CASES[case]}))[:2] == [False, False]


def test_the_optimizer_never_sees_a_gradient_of_a_held_weight(monkeypatch):
    seen = []

    def before_step(module, optimizer):
        owners = module.ledger.owners["block2.conv.weight"]
        seen.append(module.backbone.block2.conv.weight.grad[owners != module.ledger.current].any().item())

    monkeypatch.setattr(PackNetTask, "on_before_optimizer_step", before_step)
    fit("masked")
    assert seen
    assert not any(seen)
    monkeypatch.setattr(WeightMasks, "mask_gradients", lambda self: None)
    fit("unmasked")
    assert any(seen)


@pytest.mark.parametrize(
    ("backbone", "norm"),
    [
        pytest.param("torchvision.models.vgg16", "frozen", marks=pytest.mark.slow),
        pytest.param("torchvision.models.vgg16_bn", "per_task", marks=pytest.mark.slow),
        pytest.param("support.slim_vgg16", "frozen", marks=pytest.mark.slow),
        ("support.slim_vgg16_bn", "per_task"),
        pytest.param("resnet50", "frozen", marks=pytest.mark.slow),
        ("densenet121", "frozen"),
        ("mobilenetv3_small_050", "per_task"),
        ("vit_tiny_patch16_224", "frozen"),
    ],
)
@pytest.mark.long
def test_published_backbones(backbone, norm, tmp_path):
    tasks = [{**task, "per_class": 2} for task in TASKS[:2]]
    settings = {"model.backbone": backbone, "model.backbone_args": ..., "model.norm": norm, "model.lr": 1e-3}
    small = {"data.tasks": tasks, "data.image_size": 32, "data.holdout": 0.01, "model.epochs": 1}
    short = {
        "model.overrides": [{"task": "a", "phase": "retrain", "epochs": 0}],
        "model.prune_ratio": [0.5, 0],
    }
    short["model.recalibrate"] = backbone not in ("resnet50", "densenet121")  # It takes a pass a layer.
    if "models.vgg" in backbone:  # Each epoch writes a checkpoint of a gigabyte.
        short["model.retrain_epochs"] = 0
    run = fit("run", {**WITNESS, **settings, **small, **short})
    assert torch.equal(logits(run, "a", 32), witnessed_logits(run, "a", 32))
    assert results(run)["tasks"]["b"]["weights_owned"] == pytest.approx(
        results(run)["weights"]["total"] / 2, 0.01
    )
    for large in run.iterdir():
        large.unlink()

"""Low-rank tasks, the default on a base, keep every promise that masks and owned weights do."""

import json
import shutil
from pathlib import Path

import onnxruntime
import pytest
import torch
from lightning.pytorch import Callback
from safetensors.torch import load_file
from support import (
    ON_A_BASE,
    TASKS,
    TRUSTED_CKPT,
    TWO_RANKS,
    WITNESS,
    cli,
    fit,
    fit_args,
    logits,
    pack_bytes,
    pack_of,
    probe,
    published_net,
    refusal,
    results,
    unchanged,
)


@pytest.fixture(scope="module")
def low_rank_run(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("lowrank") / "run", {**ON_A_BASE, **WITNESS, "model.rank": 3})


def ranks(run, task):
    """The matrix rank of what the task adds to each weight."""
    pack = pack_of(run)
    updates = ((pack.state(task)[key] - weight).flatten(1) for key, weight in pack.contents.weights.items())
    return {int(torch.linalg.matrix_rank(update, atol=1e-6)) for update in updates}


def test_the_base_stays_whole_and_each_task_adds_an_update_of_its_rank(low_rank_run):
    pack, published = pack_of(low_rank_run), published_net(pretrained=True).state_dict()
    stored = pack.contents.weights | pack.contents.shared
    assert all(torch.equal(tensor, published[key]) for key, tensor in stored.items())
    assert unchanged(low_rank_run) == [True] * 3
    for name, task in results(low_rank_run)["tasks"].items():
        assert (task["adapter"], task["rank"], ranks(low_rank_run, name)) == ("lowrank", 3, {3})
        assert {key.rpartition(".")[2] for key in pack.task(name).parts.get("state", {})} == {
            "weight",
            "bias",
        }
        assert task["top1"] > 0.8


def test_factors_alone_learn():
    still = {"model.norm": "frozen", "model.lr": 0, "model.fit_heads": False, "model.epochs": 10}
    settings = {**ON_A_BASE, **still, "model.optimizer": "SGD", "data.tasks": TASKS[:1]}
    without, learnt = (fit(f"{rate}", {**settings, "model.lowrank_lr": rate}) for rate in (0, 0.1))
    assert results(learnt)["mean_top1"] > results(without)["mean_top1"] + 0.15


CASES = {
    "tied and dropout": {"model.backbone_args": {"awkward": True}, "trainer.accumulate_grad_batches": 2},
    "batch statistics": {"model.frozen_statistics": False, "trainer.precision": "bf16-mixed"},
    "half": {"trainer.precision": "16-true"},
}


@pytest.mark.parametrize("settings", CASES.values(), ids=CASES)
def test_tasks_never_change_and_resume_exactly(settings):
    settings = {**ON_A_BASE, **WITNESS, **settings, "data.tasks": TASKS[:2]}
    whole = fit("whole", settings)
    assert unchanged(whole) == [True] * 2
    assert all(pack_of(whole).task(task).parts["lowrank"] for task in "ab")
    fit("stopped", {**settings, "trainer.max_epochs": 2})
    assert cli("fit", *TRUSTED_CKPT, "stopped/last.ckpt", "--trainer.max_epochs", 3) == 0
    assert cli("fit", *TRUSTED_CKPT, "stopped/last.ckpt") == 0
    assert pack_bytes("stopped") == pack_bytes(whole)


def test_two_ranks_agree_and_stop_together():
    patient = {"model.epochs": ..., "model.steps": 250, "model.patience": 1, "data.tasks": TASKS[:2]}
    run = fit("run", {**ON_A_BASE, **WITNESS, **TWO_RANKS, **patient})
    assert unchanged(run) == [True] * 2
    assert results(run)["epochs"]["done"] < 20
    for task in "ab":
        torch.testing.assert_close(*(torch.load(run / f"{task}-rank{r}.pt") for r in (0, 1)), rtol=0, atol=0)
        assert pack_of(run).task(task).parts["lowrank"]


def test_exports_are_plain_networks(low_rank_run):
    for out in ("b.safetensors", "b.onnx"):
        assert (
            cli("export", low_rank_run / "pack.safetensors", "--task", "b", "--out", out, "--allow-import")
            == 0
        )
    network, expected = published_net().eval(), logits(low_rank_run, "b")
    network.fc = torch.nn.Linear(16, 2)
    network.load_state_dict(load_file("b.safetensors"))
    assert torch.equal(network(pack_of(low_rank_run).network("b").standardise(probe())), expected)
    (found,) = onnxruntime.InferenceSession("b.onnx").run(None, {"images": probe().numpy()})
    torch.testing.assert_close(torch.tensor(found), expected, atol=1e-4, rtol=1e-4)


def test_tasks_with_different_adapters_share_a_pack_and_keep_them_through_edits(low_rank_run, capsys):
    shutil.copytree(low_rank_run, "a")
    assert cli("extract", "a/pack.safetensors", "--task", "a", "--out", "a/pack.safetensors") == 0
    for last, task, adapter in (("a", TASKS[1], "mask"), ("b", TASKS[2], "gains")):
        added = {"model.pack": f"{last}/pack.safetensors", "data.tasks": [task], "model.adapter": adapter}
        fit(task["name"], {**ON_A_BASE, **added, "model.mask_lr": 0.5})
    assert torch.equal(logits("c", "a"), logits(low_rank_run, "a"))
    capsys.readouterr()
    assert cli("inspect", "c/pack.safetensors", "--json") == 0
    inspected = json.loads(capsys.readouterr().out)["tasks"]
    assert [task["adapter"] for task in inspected.values()] == ["lowrank", "mask", "gains"]
    parts = pack_of("c").task("c").parts
    statistics = sum(tensor.nbytes for part in ("statistics", "familiar") for tensor in parts[part].values())
    assert inspected["c"]["own_bytes"] - statistics == 4 * (2 * (8 + 12 + 16) + 3 * 17)

    update = {**ON_A_BASE, "model.pack": "c/pack.safetensors", "model.update": ["a"], "data.tasks": TASKS[:1]}
    assert pack_bytes(fit("again", update)) == pack_bytes("c")
    both = {**update, "model.update": ["a", "b"], "data.tasks": TASKS[:2]}
    assert "different adapters" in refusal(capsys, *fit_args("both", both))

    assert cli("extract", "c/pack.safetensors", "--task", "a", "--without-base", "--out", "alone") == 0
    assert cli("remove", "c/pack.safetensors", "--task", "a", "--out", "rest") == 0
    assert cli("rename", "alone", "--task", "a", "--to", "z", "--out", "alone") == 0
    assert cli("merge", "rest", "alone", "--out", "merged/pack.safetensors") == 0
    for old, new in zip("abc", "zbc", strict=True):
        assert torch.equal(logits("merged", new), logits("c", old))


class Collapse(Callback):
    """Switches off the last layer's ReLUs in the second epoch."""

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.current_epoch == 1:
            module.backbone.block3.norm.bias.data.fill_(-1000)


def test_a_collapse_is_undone_and_resumes_exactly():
    callbacks = [{"class_path": f"{__name__}.Collapse"}]
    settings = {**ON_A_BASE, "model.epochs": 4, "data.tasks": TASKS[:1], "trainer.callbacks": callbacks}
    guarded = results(fit("guarded", {**settings, "model.lowrank_lr": 0.04}))["tasks"]["a"]
    assert guarded["epochs_undone"] == 1
    assert guarded["top1"] > 0.7
    fit("stopped", {**settings, "trainer.max_epochs": 2})
    adam = torch.load("stopped/last.ckpt")["optimizer_states"][0]["parts"][1]
    assert [group.get("lr_factor") for group in adam["param_groups"]] == [None, 0.5]
    assert cli("fit", *TRUSTED_CKPT, "stopped/last.ckpt") == 0
    assert pack_bytes("stopped") == pack_bytes("guarded")


def published_vit(pretrained=False):
    import timm

    torch.manual_seed(0)
    return timm.create_model("test_vit", img_size=32)


def test_a_transformer_gets_factors_in_its_attention_and_shares_its_position_table():
    vit = {"model.backbone": f"{__name__}.published_vit", "data.image_size": 32, "data.tasks": TASKS[:1]}
    run = fit("run", {**ON_A_BASE, **WITNESS, **vit})
    task = pack_of(run).task("a")
    assert {"blocks.0.attn.qkv.weight/up", "blocks.0.attn.proj.weight/up"} <= task.parts["lowrank"].keys()
    assert "pos_embed" not in task.parts["state"]
    assert unchanged(run, size=32) == [True]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model.adapter": "lowrank"}, "lowrank needs a base"),
        ({**ON_A_BASE, "model.adapter": "lowrank", "model.masks": True}, "which disagree"),
        ({**ON_A_BASE, "model.adapter": "gains", "model.norm": "frozen"}, "Leave norm out"),
        ({**ON_A_BASE, "model.rank": 0}, "rank must be 1 or more"),
        ({**ON_A_BASE, "model.lowrank_lr": -1}, "lowrank_lr must be 0 or more"),
    ],
)
def test_wrong_settings(settings, cause, capsys):
    assert cause in refusal(capsys, *fit_args("run", settings))
    assert not Path("run").exists()

"""A pretrained base and learnt masks keep every promise that owned weights do."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import (
    DROPOUT_NET,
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

from packlight import load_pack
from packlight.report.runs import load_run

QUICK_MASKS = {"model.masks": True, "model.mask_lr": 0.1}
MASKED = {**ON_A_BASE, "model.adapter": "mask", "model.epochs": 4}


@pytest.fixture(scope="module")
def base_run(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("base") / "run", {**MASKED, **WITNESS})


def test_masks_keep_the_published_network_whole(base_run):
    pack, found, published = pack_of(base_run), results(base_run), published_net(pretrained=True).state_dict()
    stored = pack.contents.weights | pack.contents.shared
    assert all(torch.equal(tensor, published[key]) for key, tensor in stored.items())
    assert found["weights"] == {"total": 2808, "free": 0, "base": 2808}
    assert found["epochs"]["planned"] == 3 * 4
    assert unchanged(base_run) == [True] * 3
    for name, task in found["tasks"].items():
        zeros = sum(int((pack.state(name)[key] == 0).sum()) for key in pack.contents.weights)
        assert task["weights_owned"] == 0 < task["weights_masked"] == zeros
        assert {key.rpartition(".")[2] for key in pack.task(name).parts.get("state", {})} == {
            "weight",
            "bias",
        }
        assert task["top1"] > 0.8


def test_a_task_is_the_same_alone_and_when_added_later(base_run, capsys):
    assert torch.equal(logits(fit("c", {**MASKED, "data.tasks": TASKS[2:]}), "c"), logits(base_run, "c"))
    fit("old", {**MASKED, "data.tasks": TASKS[:1]})
    later = {
        **MASKED,
        "model.pack": "old/pack.safetensors",
        "model.pretrained": ...,
        "data.tasks": TASKS[1:],
    }
    assert pack_bytes(fit("new", later)) == pack_bytes(base_run)
    assert "already holds 'a'" in refusal(capsys, *fit_args("again", {**later, "data.tasks": TASKS}))
    assert "cannot change" in refusal(capsys, *fit_args("again", {**later, "model.base": False}))


def test_a_base_run_is_exported_inspected_scored_and_reported(base_run, capsys):
    pack = shutil.copytree(base_run, Path("run")) / "pack.safetensors"
    assert cli("export", pack, "--task", "b", "--out", "b.safetensors", "--allow-import") == 0
    network = published_net().eval()
    network.fc = torch.nn.Linear(16, 2)
    network.load_state_dict(load_file("b.safetensors"))
    standardised = pack_of("run").network("b").standardise(probe())
    assert torch.equal(network(standardised), logits("run", "b"))
    capsys.readouterr()
    assert cli("inspect", pack, "--json") == 0
    inspected = json.loads(capsys.readouterr().out)
    assert inspected["weights"] == results("run")["weights"]
    for key, layer in results("run")["layers"].items():
        assert inspected["layers"][key]["masked"] == layer["masked"]
    assert cli("inspect", pack) == 0
    assert "2,808 of 2,808 weights are a shared base" in capsys.readouterr().out
    assert cli("test", *TRUSTED_CKPT, "run/last.ckpt") == 0
    assert results("run", "results-test.json")["mean_top1"] == results("run")["mean_top1"]
    assert cli("report", "run", "--out", "report.html") == 0
    assert "Masks by layer" in Path("report.html").read_text()


CASES = {
    "base": {**ON_A_BASE, "model.backbone_args": {"awkward": True}},
    "base_frozen_norm": {**ON_A_BASE, "model.norm": "frozen", "model.optimizer": "Muon"},
    "base_batch_statistics": {
        **ON_A_BASE,
        "model.frozen_statistics": False,
        "trainer.precision": "bf16-mixed",
    },
    "base_half": {**ON_A_BASE, "trainer.precision": "16-true"},
    "free_weights": {**DROPOUT_NET, "model.optimizer": "AdamW", "trainer.accumulate_grad_batches": 2},
    "full_at_once": {"model.prune_ratio": 0, "model.norm": "per_task"},
}


@pytest.mark.parametrize("settings", CASES.values(), ids=CASES)
def test_masked_tasks_never_change_and_resume_exactly(settings):
    settings = {**settings, **QUICK_MASKS, **WITNESS, "model.mask_lr": 0.4}
    whole = fit("whole", settings)
    assert unchanged(whole) == [True] * 3
    assert all(pack_of(whole).task(task).parts["mask"] for task in "bc")
    # One stop within the second task, and one at its end.
    end = 2 * results(whole)["epochs"]["planned"] // 3
    fit("stopped", {**settings, "trainer.max_epochs": end - 1})
    assert cli("fit", *TRUSTED_CKPT, "stopped/last.ckpt", "--trainer.max_epochs", end) == 0
    assert cli("fit", *TRUSTED_CKPT, "stopped/last.ckpt") == 0
    assert pack_bytes("stopped") == pack_bytes(whole)


def test_a_task_masks_only_earlier_weights():
    contents = pack_of(fit("run", {**QUICK_MASKS, "model.mask_lr": 1.0})).contents
    assert not contents.tasks[0].parts.get("mask")
    for key, owners in contents.owners.items():
        hidden = contents.seen_by("b")[key] == 0
        assert hidden[owners == 1].any()
        assert not hidden[owners == 2].any()


def test_masks_alone_learn():
    settings = {
        **ON_A_BASE,
        "model.norm": "frozen",
        "model.optimizer": "SGD",
        "model.lr": 0,
        "model.fit_heads": False,
        "model.epochs": 10,
        "model.schedule": "cosine",
    }
    settings["data.tasks"] = TASKS[:1]
    without, learnt = (
        fit(f"{masks}", {**settings, **QUICK_MASKS, "model.masks": masks}) for masks in (False, True)
    )
    assert results(learnt)["mean_top1"] > results(without)["mean_top1"] + 0.15


def touchy_net(pretrained=False):
    """The published network's very function, with gains and shifts a sixty-fourth of the size."""
    network = published_net(pretrained)
    with torch.no_grad():
        for before, after in ((network.block1, network.block2), (network.block2, network.block3)):
            before.norm.weight /= 64
            before.norm.bias /= 64
            after.conv.weight *= 64
    return network


def test_a_sensitive_base_gets_lower_rates(base_run):
    settings = {**ON_A_BASE, "model.backbone": f"{__name__}.touchy_net", "data.tasks": TASKS[:1]}
    run = fit("run", {**settings, "model.schedule": "constant"})
    factor = results(run)["tasks"]["a"]["rate_factor"]
    assert factor <= results(base_run)["tasks"]["a"]["rate_factor"] / 8
    assert load_run(run).curves()["lr_gains"].tolist() == pytest.approx([0.003 * factor] * 2)


def test_a_fitted_head_classifies_before_any_step():
    settings = {**ON_A_BASE, "model": "ClassifierOnly", "model.lr": 0, "model.epochs": 1}
    assert results(fit("run", settings))["mean_top1"] > 0.75


@pytest.mark.parametrize(
    ("model", "fitted"), [("PackNetTask", [False, True, True]), ("IndividualNetworks", [False] * 3)]
)
def test_no_head_is_fitted_to_a_random_backbone(model, fitted):
    def heads(fit_heads):
        still = {"model": model, "model.lr": 0, "model.epochs": 1, "model.retrain_epochs": 0}
        run = fit(f"{fit_heads}", {**still, **WITNESS, "model.fit_heads": fit_heads})
        return [torch.load(run / f"{task}-rank0.pt")["head"]["weight"] for task in "abc"]

    assert [not torch.equal(*pair) for pair in zip(heads(False), heads(True), strict=True)] == fitted


@pytest.mark.long
def test_the_recipe_from_scratch_learns_and_takes_a_task_later():
    recipe = {"config": "from-scratch", "model.epochs": ..., "model.retrain_epochs": ...}
    whole = fit("whole", {**recipe, **WITNESS})
    assert unchanged(whole) == [True] * 3
    tasks = results(whole)["tasks"].values()
    assert [task["weights_owned"] for task in tasks] == [2808 / 4] * 3
    assert sum(task["weights_masked"] for task in tasks) > 0
    assert min(task["top1"] for task in tasks) > 0.85
    fit("old", {**recipe, "data.tasks": TASKS[:2], "model.reserve": 2})
    later = fit("new", {**recipe, "data.tasks": TASKS[2:], "model.pack": "old/pack.safetensors"})
    assert torch.equal(logits(later, "c"), logits(whole, "c"))


@pytest.mark.long
def test_separate_networks_get_the_same_recipe():
    found = results(fit("run", {**ON_A_BASE, "model": "IndividualNetworks", "model.epochs": ...}))
    assert found["epochs"]["planned"] == 3 * 4
    state = load_pack(Path("run", found["tasks"]["c"]["pack"])).state("c")
    published = published_net(pretrained=True).state_dict()
    moved = {
        key.rpartition(".")[2] for key, tensor in state.items() if not torch.equal(tensor, published[key])
    }
    assert moved == {"weight", "bias"}


@pytest.mark.parametrize(
    ("setting", "kept"), [({"model.base": False}, 0.5), ({"model.prune_ratio": 0.75}, 0.25)]
)
def test_sharing_out_pretrained_weights_is_one_setting_away(setting, kept):
    found = results(fit("run", {**ON_A_BASE, **setting, "model.epochs": ..., "trainer.max_epochs": 5}))
    assert found["epochs"]["planned"] == 3 * 5
    assert found["tasks"]["a"]["weights_owned"] == found["weights"]["total"] * kept
    assert (found["tasks"]["a"]["norm"], found["tasks"]["a"]["masks"]) == ("per_task", False)


@pytest.mark.long
def test_two_ranks_agree_on_masks_heads_and_a_teacher(digits_run):
    teachers = [
        {"task": "b", "teacher": str(digits_run / "pack.safetensors"), "losses": {"vid_lp": 1, "kd": 1}}
    ]
    run = fit("run", {**CASES["base"], **QUICK_MASKS, **WITNESS, **TWO_RANKS, "model.teachers": teachers})
    assert unchanged(run) == [True] * 3
    for task in "abc":
        torch.testing.assert_close(*(torch.load(run / f"{task}-rank{r}.pt") for r in (0, 1)), rtol=0, atol=0)
        assert pack_of(run).task(task).parts["mask"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model.base": True}, "base needs `pretrained: true`"),
        ({**ON_A_BASE, "model.base": True, "model.prune_ratio": 0.5}, "a base is never pruned"),
        ({"model.mask_lr": -1}, "mask_lr must be 0 or more"),
        ({"model.norm_lr": -1}, "norm_lr must be 0 or more"),
    ],
)
def test_wrong_settings(settings, cause, capsys):
    assert cause in refusal(capsys, *fit_args("run", settings))
    assert not Path("run").exists()

import shutil
from pathlib import Path

import pytest
import torch
from support import (
    DROPOUT_NET,
    TASKS,
    TRUSTED_CKPT,
    cli,
    fit,
    fit_args,
    logits,
    pack_bytes,
    pack_of,
    refusal,
    results,
)

HALF = {"model.prune_ratio": 0.5}
LATER = {"model.pack": "old/pack.safetensors", "model.backbone_args": ..., "data.image_size": ...}


@pytest.mark.parametrize("norm", ["frozen", "per_task"])
def test_adding_later_gives_the_pack_of_one_long_run(norm):
    old = fit("old", {**HALF, "model.norm": norm, "data.tasks": TASKS[:2]})
    before = pack_bytes(old)
    new = fit("new", {**HALF, **LATER, "data.tasks": TASKS[2:]})
    assert pack_bytes(old) == before
    assert pack_bytes(new) == pack_bytes(fit("whole", {**HALF, "model.norm": norm}))
    assert all(torch.equal(logits(old, task), logits(new, task)) for task in "ab")
    tasks = results(new)["tasks"]
    assert [(name, task.get("recorded", False)) for name, task in tasks.items()] == [
        ("a", 1),
        ("b", 1),
        ("c", 0),
    ]
    assert tasks["b"]["top1"] == results(old)["tasks"]["b"]["top1"]


@pytest.mark.parametrize(("first", "then"), [("frozen", "per_task"), ("per_task", "frozen")])
def test_a_new_task_may_have_another_norm_and_size(first, then):
    old = fit("old", {"model.norm": first, "data.tasks": TASKS[:2]})
    new = fit("new", {**LATER, "model.norm": then, "data.image_size": 12, "data.tasks": TASKS[2:]})
    assert all(torch.equal(logits(old, task), logits(new, task)) for task in "ab")
    assert bool(pack_of(new).task("c").parts.get("state", {})) == (then == "per_task")
    assert [pack_of(new).preprocess(task).size for task in "abc"] == [8, 8, 12]


@pytest.mark.parametrize("start", ["Classifier", "PackNetTask"])
def test_a_run_is_resumed_and_scored_after_the_old_pack_is_gone(start):
    fit("old", {"model": start, "data.tasks": TASKS[:1]})
    settings = {**LATER, "data.tasks": TASKS if start == "Classifier" else TASKS[1:]}
    whole = fit("whole", settings)
    fit("stopped", {**settings, "trainer.max_epochs": 2})
    shutil.rmtree("old")
    assert cli("fit", *TRUSTED_CKPT, "stopped/last.ckpt") == 0
    assert pack_bytes("stopped") == pack_bytes(whole)
    assert cli("test", *TRUSTED_CKPT, "stopped/last.ckpt") == 0


def test_a_classifiers_task_is_pruned_and_retrained_but_not_trained_again(capsys):
    old = fit("old", {"model": "Classifier", "model.epochs": 6, "data.tasks": TASKS[:1]})
    assert "List its task 'a' first" in refusal(capsys, *fit_args("new", {**LATER, "data.tasks": TASKS[1:]}))
    swapped = [{**TASKS[0], "classes": ["1", "0", "2"]}]
    assert "in the same order" in refusal(capsys, *fit_args("new", {**LATER, "data.tasks": swapped}))
    new = results(fit("new", LATER))
    assert new["tasks"]["a"]["before_pruning"] == results(old)["mean_top1"] > 0.6
    assert new["epochs"]["planned"] == 1 + 3 + 3
    assert new["tasks"]["a"]["weights_owned"] == new["weights"]["total"] // 4


NEW = [{**TASKS[0], "name": "new"}]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"data.tasks": TASKS[1:2]}, "already holds 'b'"),
        ({"model.backbone": "resnet18"}, "the pack's backbone is 'convnet'"),
        ({"trainer.precision": "64-true"}, "the precision that the pack was trained in"),
        (
            {"model.prune_ratio": 0, "data.tasks": [*NEW, {**NEW[0], "name": "z"}]},
            "no free weights are left for task 'z'",
        ),
    ],
)
def test_wrong_settings(settings, cause, digits_run, capsys):
    later = {**LATER, "model.pack": digits_run / "pack.safetensors", "data.tasks": NEW}
    assert cause in refusal(capsys, *fit_args("new", {**later, **settings}))
    assert not Path("new").exists()


def test_a_full_pack_is_refused_with_a_cure(capsys):
    fit("old", {"model.reserve": 0})
    error = refusal(capsys, *fit_args("new", {**LATER, "data.tasks": NEW}))
    assert "is full" in error
    assert "model.reserve" in error
    assert "model.masks true" in error


@pytest.mark.parametrize("start", [{"model.reserve": 0}, {"model": "Classifier", "data.tasks": TASKS[1:2]}])
def test_a_full_pack_takes_new_tasks_with_masks(start):
    old = fit("old", start)
    recipe = {"model.masks": True, "model.norm": "per_task", "model.epochs": 8}
    new = fit("new", {**LATER, **recipe, "data.tasks": NEW})
    newer = fit(
        "newer", {**LATER, "model.pack": "new/pack.safetensors", "data.tasks": [{**NEW[0], "name": "z"}]}
    )
    assert all(torch.equal(logits(old, task), logits(newer, task)) for task in pack_of(old).tasks)
    assert torch.equal(logits(new, "new"), logits(newer, "new"))
    for name in ("new", "z"):
        task = results(newer)["tasks"][name]
        assert task["weights_owned"] == 0 < task["weights_masked"]
    assert results(new)["tasks"]["new"]["top1"] > 0.6


def test_a_factory_is_imported_only_with_permission(capsys):
    fit("old", {**DROPOUT_NET, "data.tasks": TASKS[:1]})
    assert "allow_import" in refusal(capsys, *fit_args("new", {**LATER, "data.tasks": NEW}))
    assert pack_of(fit("named", {**LATER, **DROPOUT_NET, "data.tasks": NEW})).tasks == ["a", "new"]
    assert pack_of(fit("allowed", {**LATER, "model.allow_import": True, "data.tasks": NEW})).tasks == [
        "a",
        "new",
    ]

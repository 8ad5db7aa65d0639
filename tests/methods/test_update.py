"""A task is trained again in its place, without the other tasks' data."""

from pathlib import Path

import pytest
import torch
from support import (
    ON_A_BASE,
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

import packlight

MORE = {**TASKS[0], "per_class": 30}
UPDATE = {"model.pack": "old/pack.safetensors", "model.update": ["a"], "data.tasks": [MORE]}


def test_an_update_gives_the_pack_of_a_run_on_the_new_images(capsys):
    old = fit("old", ON_A_BASE)
    before = pack_bytes(old)
    fit("new", {**ON_A_BASE, **UPDATE, "trainer.max_epochs": 1})
    assert pack_bytes(old) == before
    Path("old/pack.safetensors").unlink()
    capsys.readouterr()
    assert cli("fit", *TRUSTED_CKPT, "new/last.ckpt") == 0
    assert "before update" in capsys.readouterr().out
    assert results("new")["tasks"]["a"]["before_update"] == results(old)["tasks"]["a"]["top1"]
    assert pack_bytes("new") == pack_bytes(fit("whole", {**ON_A_BASE, "data.tasks": [MORE, *TASKS[1:]]}))


def test_classes_may_change_and_a_new_task_may_come_along():
    old = fit("old", ON_A_BASE)
    tasks = [
        {**TASKS[0], "name": "d"},
        {**TASKS[1], "classes": ["3", "4", "9"]},
        {**TASKS[2], "classes": ["7", "5"]},
    ]
    new = fit(
        "new", {**ON_A_BASE, **UPDATE, "model.update": ["b", "c"], "data.tasks": tasks, "data.image_size": 12}
    )
    assert (pack_of(new).tasks, pack_of(new).classes("b")) == (["a", "b", "c", "d"], ["3", "4", "9"])
    assert torch.equal(logits(new, "a"), logits(old, "a"))
    found = results(new)["tasks"]
    assert [name for name, task in found.items() if "before_update" in task] == ["c"]
    assert found["c"]["before_update"] > 0.6  # With the labels in the new order it would be near 0.


def test_in_a_shared_out_pack_only_the_last_tasks_are_updated(capsys):
    half, last = {"model.prune_ratio": 0.5, "model.norm": "per_task"}, {**TASKS[2], "per_class": 30}
    fit("old", half)
    assert "Only the last tasks" in refusal(capsys, *fit_args("new", UPDATE))
    new = fit("new", {**half, **UPDATE, "model.update": ["c"], "data.tasks": [last]})
    assert pack_bytes(new) == pack_bytes(fit("whole", {**half, "data.tasks": [*TASKS[:2], last]}))


def test_the_only_task_on_a_base_is_updated():
    fit("old", {**ON_A_BASE, "data.tasks": TASKS[:1]})
    new = fit("new", {**ON_A_BASE, **UPDATE})
    assert pack_bytes(new) == pack_bytes(fit("whole", {**ON_A_BASE, "data.tasks": [MORE]}))


def test_tasks_that_two_people_added_to_one_full_pack_merge():
    fit("old", {"model": "Classifier", "data.tasks": TASKS[:1]})
    later = {"model.pack": "old/pack.safetensors", "model.masks": True, "model.norm": "per_task"}
    mine, yours = (fit(task["name"], {**later, "data.tasks": [task]}) for task in TASKS[1:])
    packlight.merge([pack_of(mine), pack_of(yours)]).without("b").save("both/pack.safetensors")
    assert pack_of("both").tasks == ["a", "c"]
    assert torch.equal(logits("both", "c"), logits(yours, "c"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model.pack": ...}, "needs --model.pack"),
        ({"model.update": ["z"]}, "no task 'z'"),
        ({"model.update": ["a", "b"]}, "names 'b', and data.tasks gives no images"),
        ({"model.update": ...}, "--model.update to train it again"),
    ],
)
def test_wrong_settings(settings, cause, capsys):
    fit("old", {**ON_A_BASE, "model.epochs": 1})
    assert cause in refusal(capsys, *fit_args("new", {**ON_A_BASE, **UPDATE, **settings}))
    assert not Path("new").exists()

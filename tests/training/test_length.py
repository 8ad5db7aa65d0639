"""How long a task trains: epochs, steps, the defaults and patience."""

from pathlib import Path

import pandas as pd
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
    refusal,
    results,
    write_images,
)

from packlight.data.batches import plan_steps
from packlight.training.recipe import in_steps

ONE_TASK = {**ON_A_BASE, "data.tasks": TASKS[:1], "model.epochs": ...}


def steps_taken(run):
    return torch.load(Path(run, "last.ckpt"), weights_only=True)["global_step"]


def test_steps_go_on_through_the_passes_and_skip_no_batch():
    def plan_pass(number):
        return [(number, batch) for batch in range(7)]

    epochs = [plan_steps(plan_pass, 7, range(start, start + 5)) for start in range(0, 35, 5)]
    assert [plan for epoch in epochs for plan in epoch] == [p for n in range(5) for p in plan_pass(n)]


def test_any_number_of_steps_is_kept_within_two_percent():
    for steps in [*range(2000), 50_000, 1_000_003]:
        length = in_steps(steps)
        assert length["epochs"] * length["epoch_steps"] == pytest.approx(steps, rel=0.02)


def test_steps_that_make_whole_passes_give_the_network_of_those_epochs():
    plain = {**ONE_TASK, "model.schedule": "constant"}  # 60 images make four batches.
    by_steps, by_epochs = (
        fit("steps", {**plain, "model.steps": 60}),
        fit("epochs", {**plain, "model.epochs": 15}),
    )
    assert steps_taken(by_steps) == steps_taken(by_epochs) == 60
    assert torch.equal(logits(by_steps, "a"), logits(by_epochs, "a"))


def test_training_and_retraining_share_the_steps():
    unset = {"model.epochs": ..., "model.retrain_epochs": ...}
    run = fit(
        "run", {**unset, "data.tasks": TASKS[:1], "model.steps": 30, "trainer.accumulate_grad_batches": 2}
    )
    assert steps_taken(run) == 30
    assert list(pd.read_csv(run / "metrics.csv").phase) == ["train", "retrain"]


def test_by_default_few_images_get_the_least_steps_and_many_get_whole_passes():
    few = fit("few", {**ONE_TASK, "data.tasks": [{**TASKS[0], "per_class": 2}]})
    assert steps_taken(few) == 4 * 50
    many = {"data.tasks": [{**TASKS[0], "per_class": 40}], "data.batch_size": 2, "trainer.max_epochs": 1}
    assert steps_taken(fit("many", {**ONE_TASK, **many})) == 60


@pytest.mark.parametrize("settings", [ON_A_BASE, {"model": "Classifier"}], ids=["base", "scratch"])
def test_a_users_own_images_are_not_mirrored_unless_asked(settings):
    task = {"name": "a", "root": str(write_images("images"))}
    default, shifted, mirrored = (
        pack_bytes(fit(f"run{number}", {**settings, "data.tasks": [task], "data.augment": augment}))
        for number, augment in enumerate([..., ["crop"], ["crop", "flip"]])
    )
    assert default == shifted != mirrored


def test_patience_ends_at_the_best_epoch_and_resumes_exactly():
    patient = {**ONE_TASK, "data.tasks": TASKS[:2], "model.patience": 2, "model.schedule": "constant"}
    whole = fit("whole", {**patient, "model.epochs": 30})
    scores = pd.read_csv(whole / "metrics.csv").query("task == 'a'").held_out_top1
    best = int(scores.argmax()) + 1
    assert len(scores) == best + 2 == 30 - results(whole)["tasks"]["a"]["epochs_spared"]
    assert results(whole)["finished"]
    assert torch.equal(logits(fit("short", {**patient, "model.epochs": best}), "a"), logits(whole, "a"))
    fit("stopped", {**patient, "model.epochs": 30, "trainer.max_epochs": best + 1})
    assert cli("fit", *TRUSTED_CKPT, "stopped/last.ckpt", "--trainer.max_epochs", best + 3) == 0
    assert cli("fit", *TRUSTED_CKPT, "stopped/last.ckpt") == 0
    assert pack_bytes("stopped") == pack_bytes(whole)
    assert cli("report", "whole") == 0


def test_patience_never_looks_at_the_images_that_are_reported():
    for root, classes in {"right": ("cat", "dog"), "swapped": ("dog", "cat")}.items():
        write_images(f"{root}/train", count=10)
        write_images(f"{root}/val", classes, seed=1)
        tasks = [{"name": "a", "root": root}]
        fit(f"{root}/run", {**ONE_TASK, "model.epochs": 9, "model.patience": 1, "data.tasks": tasks})
    assert [results(f"{root}/run")["mean_top1"] for root in ("right", "swapped")] == [1, 0]
    assert torch.equal(logits("right/run", "a"), logits("swapped/run", "a"))


@pytest.mark.parametrize("name", ["steps", "patience"])
def test_a_count_below_one_is_refused(name, capsys):
    assert f"{name} must be 1 or more" in refusal(capsys, *fit_args("run", {f"model.{name}": 0}))

import pytest
import torch
from support import (
    TASKS,
    TRUSTED_CKPT,
    TWO_RANKS,
    WITNESS,
    cli,
    fit,
    fit_args,
    logits,
    pack_bytes,
    refusal,
    results,
    witnessed_logits,
    write_images,
)

from packlight.methods.packnet_task import PackNetTask
from packlight.packnet.pruning import furthest_ratio

GRADUAL = {"model.prune_steps": 3, "model.retrain_epochs": 2, "model.prune_ratio": 0.875}
BUDGET = {"model.accuracy_budget": 0.02, "data.holdout": 0.2, "model.epochs": 6, "model.norm": "per_task"}


def test_each_step_takes_the_same_share_and_the_last_ends_where_one_shot_does(monkeypatch):
    alive = []

    def count(module, *_):
        if module.phase.name == "retrain" and module.phase.task == "a":
            weight = module.backbone.block2.conv.weight
            alive.append(weight.count_nonzero().item() / weight.numel())

    with monkeypatch.context() as patch:
        patch.setattr(PackNetTask, "on_before_optimizer_step", count)
        run = fit("run", {**WITNESS, **GRADUAL})
    assert alive == [1 / 2] * 2 + [1 / 4] * 2 + [1 / 8] * 4
    assert results(run)["layers"] == results(fit("once", {**GRADUAL, "model.prune_steps": 1}))["layers"]
    assert all(torch.equal(logits(run, task), witnessed_logits(run, task)) for task in "abc")


@pytest.mark.parametrize("settings", [GRADUAL, {**GRADUAL, **BUDGET, "model.epochs": 2}])
def test_a_run_resumes_between_two_steps(settings):
    settings = {**settings, "model.retrain_epochs": 4, "data.tasks": TASKS[:2]}
    fit("stopped", {**settings, "trainer.max_epochs": 3})
    assert cli("fit", *TRUSTED_CKPT, "stopped/last.ckpt") == 0
    assert pack_bytes("stopped") == pack_bytes(fit("whole", settings))


def test_more_steps_than_batches_still_reach_the_ratio():
    found = results(fit("run", {**GRADUAL, "model.prune_steps": 50, "model.retrain_epochs": 0}))
    assert found["tasks"]["a"]["weights_owned"] == found["weights"]["total"] / 8


@pytest.mark.long
def test_a_budget_is_kept_and_a_larger_one_prunes_further():
    owned = []
    for budget in (0.02, 0.3):
        found = results(fit(f"run{budget}", {**BUDGET, "model.accuracy_budget": budget}))
        for task in found["tasks"].values():
            assert task["before_pruning"] - task["after_pruning"] <= budget + 1e-9
        first = found["tasks"]["a"]
        assert 1 - first["weights_owned"] / found["weights"]["total"] == pytest.approx(
            first["prune_ratio"], abs=0.01
        )
        owned.append(first["weights_owned"])
    assert found["weights"]["total"] > owned[0] > owned[1]


@pytest.mark.long
def test_two_ranks_agree_on_steps_within_a_budget():
    run = fit("run", {**WITNESS, **TWO_RANKS, **BUDGET, "model.prune_steps": 2, "data.tasks": TASKS[:2]})
    torch.testing.assert_close(*(torch.load(run / f"b-rank{rank}.pt") for rank in (0, 1)), rtol=0, atol=0)
    assert torch.equal(logits(run, "a"), witnessed_logits(run, "a"))


def test_a_task_that_a_budget_leaves_no_weights_is_named_and_finished(monkeypatch, caplog):
    monkeypatch.setattr("packlight.training.callbacks.pruning.furthest_ratio", lambda low, *_: low)
    run = fit("run", {**BUDGET, **WITNESS, "model.norm": "frozen"})
    assert "No weight is free for task 'b'" in caplog.text
    assert (results(run)["tasks"]["b"]["weights_owned"], results(run)["finished"]) == (0, True)
    assert torch.equal(logits(run, "a"), witnessed_logits(run, "a"))


def test_a_budget_never_decides_on_test_images(capsys):
    for seed, split in enumerate(("train", "test")):
        write_images(f"images/{split}", seed=seed)
    settings = {"model.accuracy_budget": 0.01, "data.tasks": [{"name": "t", "root": "images"}]}
    assert "--data.holdout" in refusal(capsys, *fit_args("run", settings))


@pytest.mark.parametrize("edge", [0.0, 0.3, 0.77, 1.0])
def test_the_search_ends_just_inside_the_edge(edge):
    assert min(edge, 0.9) - 0.9 / 64 <= furthest_ratio(0, 0.9, lambda ratio: ratio <= edge) <= min(edge, 0.9)

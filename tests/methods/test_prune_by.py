"""`prune_by` decides which weights a task gives up."""

from pathlib import Path

import pytest
import torch
from support import TASKS, TRUSTED_CKPT, TWO_RANKS, cli, fit, fit_args, pack_bytes, pack_of, refusal, results
from torch import nn

from packlight.packnet.criteria import activation_scores, input_sizes
from packlight.report.runs import load_runs

CRITERIA = """
import torch
def first_ones(weight): return -torch.arange(weight.numel()).view(weight.shape).float()
def random(weight): return torch.rand_like(weight.contiguous())
def flat(weight): return weight.flatten()
"""
ONE = {"data.tasks": TASKS[:1], "model.prune_ratio": 0.5}


@pytest.fixture(autouse=True)
def criteria():
    Path("own_criteria.py").write_text(CRITERIA)


def test_a_function_keeps_its_highest_scores_and_sets_its_run_apart():
    for owners in pack_of(
        fit("runs/own", {**ONE, "model.prune_by": "own_criteria.first_ones"})
    ).contents.owners.values():
        assert owners.flatten().tolist() == [1] * (owners.numel() // 2) + [0] * (owners.numel() // 2)
    assert results("runs/own")["plan"]["prune_by"] == "own_criteria.first_ones"
    for name in ("magnitude", "activation"):
        fit(f"runs/{name}", {**ONE, "model.prune_by": name})
    assert len({run.label for run in load_runs("runs")}) == 3
    assert pack_bytes("runs/magnitude") != pack_bytes("runs/activation")


def test_activation_is_the_size_of_each_weights_term():
    layer, images = nn.Conv2d(3, 4, 1), torch.randn(5, 3, 6, 6) * torch.tensor([0.1, 1, 10]).view(3, 1, 1)
    (sizes,) = input_sizes(layer, map(layer, images.split(2))).values()
    terms = (layer.weight.detach()[:, None] * images).square().sum((1, 3, 4)).sqrt()
    expected = terms / terms.norm(dim=1, keepdim=True)
    torch.testing.assert_close(activation_scores(layer.weight, sizes).flatten(1), expected)


def test_a_random_criterion_resumes_exactly_and_needs_permission(capsys):
    settings = {
        **ONE,
        "model.prune_by": "own_criteria.random",
        "model.prune_steps": 2,
        "model.retrain_epochs": 4,
    }
    fit("stopped", {**settings, "trainer.max_epochs": 3})
    assert "'own_criteria.random'" in refusal(capsys, "fit", "--ckpt_path", "stopped/last.ckpt")
    assert cli("fit", *TRUSTED_CKPT, "stopped/last.ckpt") == 0
    assert pack_bytes("stopped") == pack_bytes(fit("whole", settings))


@pytest.mark.long
def test_two_ranks_free_the_same_weights():
    assert pack_of(
        fit("run", {"data.tasks": TASKS[:2], "model.prune_by": "activation", **TWO_RANKS})
    ).tasks == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("size", "magnitude, activation or"),
        ("own_criteria.none", "cannot import"),
        ("own_criteria.flat", "shape"),
    ],
)
def test_a_wrong_criterion_is_refused_before_training(name, cause, capsys):
    assert cause in refusal(capsys, *fit_args("run", {"model.prune_by": name}))
    assert not Path("run").exists()

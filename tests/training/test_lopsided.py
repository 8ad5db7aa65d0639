"""A rare class is found by default, and a score that hides its misses does not stand alone."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import balanced_accuracy_score
from support import cli, fit, results

from packlight.networks import lopsided
from packlight.networks.head_fitting import fit_head


def two_bells(common, rare):
    """Values around -1 and 1. If both were as common, the best boundary would be 0."""
    labels = torch.tensor([0] * common + [1] * rare)
    return torch.randn(len(labels), 1, generator=torch.Generator().manual_seed(0)) + 2 * labels[
        :, None
    ] - 1, labels


def test_the_loss_puts_the_boundary_where_equally_common_classes_would_have_it():
    (values, labels), line = two_bells(19_000, 1000), torch.zeros(2, 2, requires_grad=True)
    solver = torch.optim.LBFGS([line], max_iter=100)

    def objective():
        solver.zero_grad()
        loss = lopsided.class_loss(values * line[0] + line[1], labels, [19_000, 1000], 0.0)
        loss.backward()
        return loss

    solver.step(objective)
    slope, offset = (line[:, 1] - line[:, 0]).tolist()
    assert (slope, offset) == pytest.approx((2, 0), abs=0.1)


def test_smoothing_does_not_turn_a_common_image_into_a_rare_one():
    logits = torch.zeros(1, 2, requires_grad=True)
    for _ in range(300):
        (gradient,) = torch.autograd.grad(
            lopsided.class_loss(logits, torch.tensor([0]), [99, 1], 0.1), logits
        )
        logits = logits - 20 * gradient
    assert logits[0, 0] - logits[0, 1] > 2


def test_a_fitted_head_has_that_boundary_too():
    values, labels = two_bells(19_000, 1000)
    plain, evened = (fit_head(values, labels, 2, evened) for evened in (False, True))
    boundaries = [float(-head["bias"].diff() / head["weight"][:, 0].diff()) for head in (plain, evened)]
    assert boundaries == pytest.approx([np.log(19) / 2, 0], abs=0.1)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """Defective parts are a little brighter, but the two kinds overlap."""
    root, noise = tmp_path_factory.mktemp("parts"), np.random.default_rng(0)
    for split, counts in {"train": (228, 12), "val": (60, 40)}.items():
        for name, count, level in zip(("good", "defective"), counts, (110, 140), strict=True):
            (root / split / name).mkdir(parents=True)
            for n in range(count):
                pixels = (noise.normal(level, 18) + noise.normal(0, 1, (8, 8))).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{n}.png")
    return {"data.tasks": [{"name": "parts", "root": str(root)}], "data.batch_size": 64, "model.epochs": 6}


@pytest.mark.parametrize("method", ["PackNetTask", "JointTraining"])
def test_a_rare_class_is_found_and_its_recall_is_shown(parts, method, capsys):
    run = fit("run", {**parts, "model": method})
    task, printed = results(run)["tasks"]["parts"], capsys.readouterr().out
    assert results(run)["plan"]["tasks"]["parts"]["lopsided"] == [12, 228]
    labels, predicted, counts = np.array(task["confusion_counts"]).T
    assert task["balanced_top1"] == pytest.approx(
        balanced_accuracy_score(labels, predicted, sample_weight=counts)
    )
    assert task["balanced_top1"] > 0.7
    assert f"'parts': mean recall {task['balanced_top1']:.1%}, at worst" in printed
    assert cli("evaluate", run / "pack.safetensors", parts["data.tasks"][0]["root"], "--json") == 0
    assert json.loads(capsys.readouterr().out)["balanced_top1"] == task["balanced_top1"]


def test_a_plain_loss_misses_it_and_fit_says_so(parts, capsys, monkeypatch):
    monkeypatch.setattr(lopsided, "LOPSIDED", 100)
    assert results(fit("run", {**parts, "model.epochs": 1}))["tasks"]["parts"]["balanced_top1"] == 0.5
    assert "'parts' is no better than always naming one class." in capsys.readouterr().out

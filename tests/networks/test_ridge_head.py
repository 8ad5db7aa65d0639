"""The ridge head, against scikit-learn and against really leaving each image out."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge as Oracle

from packlight.networks import ridge_head
from packlight.networks.head_fitting import spreads
from packlight.networks.ridge_head import Calibration, Ridge


def blobs(counts, width, apart, seed=0):
    """Features of very different scales and offsets, whose classes differ along all of them."""
    fixed, random = (torch.Generator().manual_seed(one) for one in (99, seed))
    centres, scales = (
        torch.randn(len(counts), width, generator=fixed),
        torch.rand(width, generator=fixed) + 0.1,
    )
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return (torch.randn(len(labels), width, generator=random) + apart * centres[labels]) * scales + 5, labels


@pytest.mark.parametrize("width", [8, 30])
@pytest.mark.parametrize("evened", [False, True])
def test_outputs_and_left_out_outputs_are_those_of_scikit_learn(evened, width):
    features, labels = blobs([14, 6, 4], width, 0.5)
    ridge, points = (
        Ridge(features, labels, 3, evened),
        (features.double() / spreads(features.double())).numpy(),
    )
    targets = F.one_hot(labels).numpy()
    weights = (8 / labels.bincount()[labels]).double().numpy() if evened else np.ones(24)

    def oracle(rows):
        return Oracle(ridge_head.RIDGES[0] * points.var(0).sum()).fit(
            points[rows], targets[rows], weights[rows]
        )

    logits = F.linear(features, **ridge.head(Calibration(2.0, [0.0, 0.0, 0.0])))
    expected = torch.tensor(2 * oracle(slice(None)).predict(points)).float()
    torch.testing.assert_close(logits.log_softmax(1), expected.log_softmax(1), atol=1e-4, rtol=0)
    left_out = [oracle(np.arange(24) != row).predict(points[[row]])[0] for row in range(24)]
    np.testing.assert_allclose(ridge.left_out(), left_out, atol=1e-6)


def unseen_scores(counts, evened, calibrated=True):
    ridge = Ridge(*blobs(counts, 400, 0.13), len(counts), evened)
    calibration = ridge.calibration() if calibrated else Calibration(8.0, [0.0] * len(counts))
    features, labels = blobs([1000] * len(counts), 400, 0.13, seed=1)
    scores, answers = F.linear(features, **ridge.head(calibration)).softmax(1).max(1)
    return float(scores.mean()), float((answers == labels).float().mean())


def test_its_scores_match_its_accuracy_on_unseen_images():
    score, top1 = unseen_scores([40] * 4, evened=False)
    assert 0.5 < top1 < 0.9
    assert score == pytest.approx(top1, abs=0.08)


def test_left_out_outputs_find_a_rare_class_that_weights_alone_miss():
    (score, recall), (_, by_weights) = (unseen_scores([380, 20], True, one) for one in (True, False))
    assert recall > by_weights + 0.1
    assert score == pytest.approx(recall, abs=0.08)


@pytest.mark.parametrize("counts", [[1, 1], [30, 1], [30, 30, 1]])
def test_a_class_of_one_image_gets_a_finite_head_and_no_shift(counts):
    features, labels = blobs(counts, 20, 2.0)
    ridge = Ridge(features, labels, len(counts), evened=True)
    assert ridge.calibration().shifts[-1] == 0
    assert torch.equal(F.linear(features, **ridge.head(ridge.calibration())).argmax(1), labels)


def test_with_many_images_the_ridge_is_the_one_with_the_most_left_out_hits():
    random = torch.Generator().manual_seed(0)
    labels = torch.arange(1200) % 10
    faint = torch.randn(10, 40, generator=random)[labels] + torch.randn(1200, 40, generator=random)
    features = 0.05 * faint + torch.randn(1200, 3, generator=random) @ torch.randn(3, 40, generator=random)
    assert Ridge(features, labels, 10, False).calibration().ridge < ridge_head.RIDGES[0]
    assert Ridge(features[:900], labels[:900], 10, False).calibration().ridge == ridge_head.RIDGES[0]

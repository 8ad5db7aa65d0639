import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.utils.flop_counter import FlopCounterMode

from packlight.networks.head_fitting import PENALTY, fit_further_rows, fit_head


def probabilities(head, features):
    return (features @ head["weight"].T + head["bias"]).softmax(1)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-3, 0), (200, 500)])
def test_it_is_scikit_learns_regression_at_any_scale(scale, shift):
    torch.manual_seed(0)
    labels = torch.arange(90) % 4
    features = torch.randn(90, 512) + 0.1 * torch.randn(4, 512)[labels]
    features = (features - features.mean(0)) / (features - features.mean(0)).square().mean().sqrt()
    oracle = LogisticRegression(C=1 / PENALTY, tol=1e-8).fit(features.double(), labels)
    moved = scale * features + shift
    ours = probabilities(fit_head(moved, labels, 4), moved)
    assert ours.numpy() == pytest.approx(oracle.predict_proba(features.double()), abs=2e-3)


def test_constant_features_give_the_class_frequencies():
    features = torch.full((4, 3), 0.7)
    found = probabilities(fit_head(features, torch.tensor([0, 0, 0, 1]), 2), features)
    assert found[0].tolist() == pytest.approx([0.75, 0.25], abs=1e-3)


def clusters(classes, each):
    means = 5 + torch.randn(classes, 32, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(classes).repeat(each)
    return means[labels] + 0.3 * torch.randn(len(labels), 32), labels


@pytest.mark.parametrize("each", [1, 3])
def test_many_classes_are_told_apart_at_a_cost_that_grows_no_faster_than_they_do(each):
    costs = []
    for classes in (501, 2004):
        with FlopCounterMode(display=False) as counter:
            head = fit_head(*clusters(classes, each), classes)
        costs.append(counter.get_total_flops())
        unseen, labels = clusters(classes, 1)
        assert (probabilities(head, unseen).argmax(1) == labels).float().mean() > 0.95
    assert costs[1] <= 4 * costs[0]


def test_further_rows_come_in_groups_and_leave_the_old_ones(monkeypatch):
    monkeypatch.setattr("packlight.networks.head_fitting.MOST_REGRESSED", 4)
    features, labels = clusters(13, 10)
    old = labels < 3
    head, means = fit_head(features[old], labels[old], 3), features.view(10, 13, -1).mean(0)
    grown = fit_further_rows(head, means[:3], features[~old], labels[~old] - 3)
    assert torch.equal(grown["weight"][:3], head["weight"])
    assert torch.equal(probabilities(grown, features).argmax(1), labels)

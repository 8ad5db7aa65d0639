import pytest
import torch
from sklearn.linear_model import LogisticRegression

from packlight.networks.head_fitting import PENALTY, fit_head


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

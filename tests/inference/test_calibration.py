import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from packlight.inference import calibration
from packlight.networks.head_fitting import evenly


def temperature(features, logits, labels):
    head = {"weight": torch.eye(logits.shape[1]), "bias": torch.zeros(logits.shape[1])}
    return calibration.fit_temperature(features, logits, head, labels)


@pytest.mark.parametrize("width", [6, 50])
def test_left_out_logits_are_those_of_a_regression_fitted_without_each_image(width):
    chance = np.random.default_rng(width)
    features, logits = chance.random((20, width)), chance.normal(size=(20, 3))
    points = features / np.linalg.norm(features, axis=1, keepdims=True)
    ridge = Ridge(calibration._RIDGE * points.var(0).sum())
    found = calibration.left_out(torch.tensor(features), torch.tensor(logits))
    np.testing.assert_allclose(found, cross_val_predict(ridge, points, logits, cv=LeaveOneOut()), atol=1e-8)


@pytest.mark.parametrize("factor", [0.4, 3.0])
def test_logits_that_are_off_by_a_factor_get_it_as_their_temperature(factor):
    torch.manual_seed(0)
    features = torch.nn.functional.normalize(torch.randn(3000, 8))
    true = 2 * features @ torch.randn(8, 4)
    labels = torch.multinomial(true.softmax(1), 1)[:, 0]
    assert temperature(features, factor * true, labels) == pytest.approx(factor, rel=0.1)


def test_labels_that_were_only_learnt_by_heart_give_no_confidence():
    torch.manual_seed(0)
    features, labels = torch.randn(60, 200), torch.arange(60) % 2
    assert temperature(features, 5.0 * torch.eye(2)[labels], labels) > 2


def test_thousands_of_classes_get_their_temperature_from_some_of_the_images():
    torch.manual_seed(0)
    features = torch.nn.functional.normalize(torch.randn(200_000, 8))
    weight = 2 * torch.randn(5000, 8)
    # Only the rows that are judged need true labels, and all logits together would take 4 GB.
    rows, labels = evenly(len(features), calibration._MOST_LOGITS // 5000), torch.zeros(200_000).long()
    labels[rows] = torch.multinomial((features[rows] @ weight.T).softmax(1), 1)[:, 0]
    head = {"weight": 3 * weight, "bias": torch.zeros(5000)}
    assert calibration.fit_temperature(features, features, head, labels) == pytest.approx(3, rel=0.1)

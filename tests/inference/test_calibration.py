import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from packlight.inference import calibration


@pytest.mark.parametrize("width", [6, 50])
def test_left_out_logits_are_those_of_a_regression_fitted_without_each_image(width):
    chance = np.random.default_rng(width)
    features, logits = chance.random((20, width)), chance.normal(size=(20, 3))
    points = features / np.linalg.norm(features, axis=1, keepdims=True)
    ridge = Ridge(calibration._RIDGE * points.var(0).sum())
    found = calibration.left_out_logits(torch.tensor(features), torch.tensor(logits))
    np.testing.assert_allclose(found, cross_val_predict(ridge, points, logits, cv=LeaveOneOut()), atol=1e-8)


@pytest.mark.parametrize("factor", [0.4, 3.0])
def test_logits_that_are_off_by_a_factor_get_it_as_their_temperature(factor):
    torch.manual_seed(0)
    features = torch.nn.functional.normalize(torch.randn(3000, 8))
    true = 2 * features @ torch.randn(8, 4)
    labels = torch.multinomial(true.softmax(1), 1)[:, 0]
    assert calibration.fit_temperature(features, factor * true, labels) == pytest.approx(factor, rel=0.1)


def test_labels_that_were_only_learnt_by_heart_give_no_confidence():
    torch.manual_seed(0)
    features, labels = torch.randn(60, 200), torch.arange(60) % 2
    assert calibration.fit_temperature(features, 5.0 * torch.eye(2)[labels], labels) > 2

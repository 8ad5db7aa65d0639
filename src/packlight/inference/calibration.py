"""A task's temperature, from its training images alone.

The network has learnt those by heart, so its own logits for them say nothing of unseen images, and training
it again without some would double the cost. Instead each image's logits are predicted from those of all the
others, by ridge regression on the reference features, and the temperature is fitted to these predictions.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from packlight.inference.class_statistics import directions

_RIDGE = 0.003  # Small, so that the regression fits its images about as closely as the network does.
_DOUBT = 1.0  # The weight of a prior for 1, without which few or easy images give an extreme temperature.
_TEMPERATURES = torch.logspace(-1, 1, 161, dtype=torch.float64)


def left_out_logits(features: Tensor, logits: Tensor) -> Tensor:
    """For each image, what a ridge regression with an intercept on all other images makes of it."""
    points, targets = directions(features), logits.double()
    points = points - points.mean(0)
    basis, lengths, _ = torch.linalg.svd(points, full_matrices=False)
    ridge = (_RIDGE * points.square().sum(1).mean()).clamp(min=1e-12)
    shrunk = basis * (lengths.square() / (lengths.square() + ridge))
    fitted = targets.mean(0) + shrunk @ (basis.T @ (targets - targets.mean(0)))
    leverage = (shrunk * basis).sum(1, keepdim=True) + 1 / len(points)
    return targets - (targets - fitted) / (1 - leverage)


def fit_temperature(features: Tensor, logits: Tensor, labels: Tensor) -> float:
    """What to divide the task's logits by, given the reference features and the logits of its images."""
    if len(labels) < 2:
        return 1.0
    unseen = left_out_logits(features, logits)
    losses = torch.stack([F.cross_entropy(unseen / one, labels, reduction="sum") for one in _TEMPERATURES])
    return float(_TEMPERATURES[(losses + _DOUBT * _TEMPERATURES.log().square()).argmin()])

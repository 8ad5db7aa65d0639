"""A task's temperature, from its training images alone.

The network has learnt those by heart, so its own logits for them say nothing of unseen images, and training
it again without some would double the cost. Instead each image's logits are predicted from those of all the
others, by ridge regression on the reference features, and the temperature is fitted to these predictions.
"""

from bisect import bisect_left

import torch
import torch.nn.functional as F
from torch import Tensor

from packlight.inference.class_statistics import directions
from packlight.networks.head_fitting import evenly
from packlight.networks.leaving_out import missed_when_left_out
from packlight.networks.state import State

_RIDGE = 0.003  # Small, so that the regression fits its images about as closely as the network does.
_DOUBT = 1.0  # The weight of a prior for 1, without which few or easy images give an extreme temperature.
_TEMPERATURES = torch.logspace(-1, 1, 161, dtype=torch.float64)
_MOST_LOGITS = 1 << 22  # A task with more of them, in images times classes, is judged by some of its images.


def left_out(features: Tensor, targets: Tensor, groups: Tensor | None = None) -> Tensor:
    """Predict each row's targets by a ridge regression with an intercept on the rows of all other groups."""
    points, targets = directions(features), targets.double()
    points -= points.mean(0)
    gram = points.T @ points
    gram.diagonal().add_((_RIDGE * gram.trace() / len(points)).clamp(min=1e-12))
    factor = torch.linalg.solve_triangular(torch.linalg.cholesky(gram), points.T, upper=False).T
    factor = torch.cat([factor, factor.new_full((len(points), 1), len(points) ** -0.5)], 1)
    return targets - missed_when_left_out(targets - factor @ (factor.T @ targets), factor, groups)


def fit_temperature(
    reference: Tensor, own: Tensor, head: State, labels: Tensor, groups: Tensor | None = None
) -> float:
    """Return what to divide the head's logits by, given the reference features and those that it gets."""
    if len(labels) < 2:
        return 1.0
    rows = evenly(len(labels), _MOST_LOGITS // len(head["bias"]))
    # The head is linear, so predicting its input predicts its logits, at a cost that no class adds to.
    unseen = F.linear(left_out(reference, own, groups)[rows], head["weight"].double(), head["bias"].double())

    def loss(number: int) -> float:
        one = _TEMPERATURES[number]
        return float(F.cross_entropy(unseen / one, labels[rows], reduction="sum") + _DOUBT * one.log() ** 2)

    steps = range(len(_TEMPERATURES) - 1)
    return float(_TEMPERATURES[bisect_left(steps, True, key=lambda number: loss(number + 1) >= loss(number))])

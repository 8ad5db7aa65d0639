"""A linear head fitted to fixed features, so that training starts from a network that already classifies."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from packlight.networks.state import State

PENALTY = 100.0  # For 512 features; chosen on held-out training images. See docs/measurements.md.
_STEPS = 60


def balanced(labels: np.ndarray, total: int, least_a_class: int) -> np.ndarray:
    """The indices of about `total` images, as many of each class, and from across it."""
    members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    each = max(least_a_class, total // len(members))
    return np.concatenate([m[np.linspace(0, len(m) - 1, min(each, len(m)), dtype=int)] for m in members])


@torch.enable_grad()
def fit_head(features: Tensor, labels: Tensor, classes: int) -> State:
    """The weight and bias of a logistic regression on N x F features, with an L2 penalty.

    It is solved on centred features of one mean length, so the penalty suits any backbone's scale and width.
    """
    features = features.float()
    centre = features.mean(0)
    scale = ((features - centre).square().sum(1).mean() / 512).sqrt().clamp(min=1e-6)
    inputs = (features - centre) / scale
    weight, bias = (inputs.new_zeros(shape).requires_grad_() for shape in ((classes, len(centre)), classes))
    solver = torch.optim.LBFGS([weight, bias], max_iter=_STEPS, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        solver.zero_grad()
        loss = F.cross_entropy(F.linear(inputs, weight, bias), labels)
        loss = loss + PENALTY / (2 * len(labels)) * weight.square().sum()
        loss.backward()
        return loss.detach()

    solver.step(objective)
    unscaled = weight.detach() / scale
    return {"weight": unscaled, "bias": bias.detach() - unscaled @ centre}

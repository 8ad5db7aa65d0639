"""A linear head fitted to fixed features, so that training starts from a network that already classifies."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from packlight.networks.state import State

PENALTY = 100.0  # For 512 features; chosen on held-out training images. See docs/measurements.md.
_STEPS = 60
_STAND_INS = 5000


def balanced(labels: np.ndarray, total: int, least_a_class: int) -> np.ndarray:
    """The indices of about `total` images, as many of each class, and from across it."""
    members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    each = max(least_a_class, total // len(members))
    return np.concatenate([m[np.linspace(0, len(m) - 1, min(each, len(m)), dtype=int)] for m in members])


@torch.enable_grad()
def fit_head(features: Tensor, labels: Tensor, classes: int, before: Tensor | None = None) -> State:
    """The weight and bias of a logistic regression on N x F features, with an L2 penalty.

    It is solved on centred features of one mean length, so the penalty suits any backbone's scale and width.
    `before` has the logits of further classes, which come first and are not fitted.
    """
    features = features.float()
    centre = features.mean(0)
    scale = ((features - centre).square().sum(1).mean() / 512).sqrt().clamp(min=1e-6)
    inputs = (features - centre) / scale
    weight, bias = (inputs.new_zeros(shape).requires_grad_() for shape in ((classes, len(centre)), classes))
    solver = torch.optim.LBFGS([weight, bias], max_iter=_STEPS, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        solver.zero_grad()
        logits = F.linear(inputs, weight, bias)
        loss = F.cross_entropy(logits if before is None else torch.cat([before, logits], 1), labels)
        loss = loss + PENALTY / (2 * len(labels)) * weight.square().sum()
        loss.backward()
        return loss.detach()

    solver.step(objective)
    unscaled = weight.detach() / scale
    return {"weight": unscaled, "bias": bias.detach() - unscaled @ centre}


@torch.enable_grad()
def fit_further_rows(head: State, old_means: Tensor, features: Tensor, labels: Tensor) -> State:
    """The head with a row for each new class, which `labels` number from 0. Its own rows stay as they are.

    In place of the old classes' images, each of their mean features gets the new images' deviations.
    """
    old, members = len(old_means), F.one_hot(labels).T.float()
    deviations = features - (members @ features / members.sum(1, keepdim=True))[labels]
    spread = torch.linspace(0, len(labels) - 1, min(len(labels), max(_STAND_INS // old, 5))).long()
    inputs = torch.cat([(old_means[:, None] + deviations[spread]).flatten(0, 1), features])
    targets = torch.cat([torch.arange(old).repeat_interleave(len(spread)), old + labels])
    fixed = F.linear(inputs, head["weight"].float(), head["bias"].float())
    rows = fit_head(inputs, targets, len(members), fixed)
    return {key: torch.cat([tensor, rows[key].to(tensor.dtype)]) for key, tensor in head.items()}

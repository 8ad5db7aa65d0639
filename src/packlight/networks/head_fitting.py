"""A linear head fitted to fixed features, so that training starts from a network that already classifies."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from packlight.networks.state import State

PENALTY = 100.0  # For 512 features; chosen on held-out training images.
_STEPS = 60
_STAND_INS = 5000
MOST_REGRESSED = 500  # Classes. A regression costs images times classes, which is the square of the classes.
_MOST_LOGITS = 1 << 22  # That are computed at once.


def balanced(labels: np.ndarray, total: int, least_a_class: int) -> np.ndarray:
    """The indices of about `total` images, as many of each class, and from across it."""
    ends = np.unique(labels, return_counts=True)[1].cumsum()
    members = np.split(labels.argsort(kind="stable"), ends[:-1])
    each = max(least_a_class, total // len(members))
    return np.concatenate([m[np.linspace(0, len(m) - 1, min(each, len(m)), dtype=int)] for m in members])


def evenly(count: int, most: int) -> Tensor:
    """Return at most this many of `count` indices, at equal steps."""
    return torch.linspace(0, count - 1, min(count, most), dtype=torch.float64).round().long()


def class_means(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Return each class's mean, which is zero if it has no image, and its count."""
    counts = labels.bincount(minlength=classes)
    sums = features.new_zeros(classes, features.shape[1]).index_add_(0, labels, features)
    return sums / counts.clamp(min=1)[:, None], counts


def spreads(features: Tensor) -> Tensor:
    """Return what to divide each of N x F features by, so that all but nearly constant ones vary alike."""
    deviations = features.std(0, correction=0)
    return (deviations + 0.1 * deviations.median()).clamp(min=1e-6 + 1e-3 * float(deviations.mean()))


def fit_head(features: Tensor, labels: Tensor, classes: int, evened: bool = False) -> State:
    """Return the weight and bias of a linear classifier of N x F features.

    If it is `evened`, it treats all classes as equally common.
    """
    if classes <= MOST_REGRESSED:
        head = _regression(features, labels, classes)
        if evened:
            logs = labels.bincount(minlength=classes).clamp(min=1).log()
            head["bias"] -= logs - logs.mean()
        return head
    head = _discriminant(features.cpu().double(), labels.cpu(), classes)
    return {key: tensor.float().to(features.device) for key, tensor in head.items()}


def _regression(features: Tensor, labels: Tensor, classes: int, before: Tensor | None = None) -> State:
    """Fit a logistic regression. `before` has the logits of further classes, which come first and stay."""

    def loss(logits: Tensor) -> Tensor:
        return F.cross_entropy(logits if before is None else torch.cat([before, logits], 1), labels)

    return fit_linear(features, classes, loss)


@torch.enable_grad()
def fit_linear(features: Tensor, outputs: int, mean_loss: Callable[[Tensor], Tensor]) -> State:
    """Fit a linear layer to any loss of its outputs, with an L2 penalty.

    It is solved on centred features of one mean length, so the penalty suits any backbone's scale and width.
    """
    features = features.float()
    centre = features.mean(0)
    scale = ((features - centre).square().sum(1).mean() / 512).sqrt().clamp(min=1e-6)
    inputs = (features - centre) / scale
    weight, bias = (inputs.new_zeros(shape).requires_grad_() for shape in ((outputs, len(centre)), outputs))
    solver = torch.optim.LBFGS([weight, bias], max_iter=_STEPS, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        solver.zero_grad()
        loss = mean_loss(F.linear(inputs, weight, bias))
        loss = loss + PENALTY / (2 * len(features)) * weight.square().sum()
        loss.backward()
        return loss.detach()

    solver.step(objective)
    unscaled = weight.detach() / scale
    return {"weight": unscaled, "bias": bias.detach() - unscaled @ centre}


def _discriminant(features: Tensor, labels: Tensor, classes: int) -> State:
    """Fit a linear discriminant analysis, whose cost grows only with the images."""
    centre = features.mean(0)
    features = features - centre
    means, _ = class_means(features, labels, classes)
    # The ridge is the features' whole variance, so that classes of one image still give a covariance.
    ridge = features.square().mean().clamp(min=1e-12)
    features -= means[labels]
    covariance = features.T @ features / len(features) + ridge * torch.eye(len(centre))
    weight = torch.linalg.solve(covariance, means, left=False)
    # Gaussians are far too sure. A class's mean gets the lead that just outweighs all other classes.
    weight *= (math.log(classes) + 1) / (weight * means).sum(1).mean().clamp(min=1e-12)
    return {"weight": weight, "bias": -(weight * (centre + means / 2)).sum(1)}


def fit_further_rows(head: State, old_means: Tensor, features: Tensor, labels: Tensor) -> State:
    """The head with a row for each new class, which `labels` number from 0. Its own rows stay as they are.

    In place of the old classes' images, each of their mean features gets the new images' deviations.
    """
    means, _ = class_means(features, labels, int(labels.max()) + 1)
    deviations = features - means[labels]
    for first in range(0, len(means), MOST_REGRESSED):
        new = (labels >= first) & (labels < first + MOST_REGRESSED)
        old = torch.cat([old_means, means[:first]])
        spread = deviations[evenly(len(labels), max(_STAND_INS // len(old), 5))]
        inputs = torch.cat([(old[:, None] + spread).flatten(0, 1), features[new]])
        # The old rows are fixed, so they act as one class, whose logit is their log-sum-exp.
        targets = torch.cat([labels.new_zeros(len(old) * len(spread)), labels[new] - first + 1])
        weight, bias = head["weight"].float(), head["bias"].float()
        parts = inputs.split(_MOST_LOGITS // len(old))
        before = torch.cat([F.linear(part, weight, bias).logsumexp(1, keepdim=True) for part in parts])
        rows = _regression(inputs, targets, int(targets.max()), before)
        head = {key: torch.cat([tensor, rows[key].to(tensor.dtype)]) for key, tensor in head.items()}
    return head

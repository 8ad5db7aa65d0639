"""A head by ridge regression, which needs fewer images than a logistic one when features are many.

Its left-out predictions have a closed form. They say how sure it may be, and where a rare class begins.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from packlight.networks.head_fitting import spreads
from packlight.networks.state import State

_RIDGE = 0.3  # Times an image's mean squared length; chosen on held-out training images.
_USUAL_SCALE = 8.0  # Few or easy images would give an extreme one, so a prior draws it towards this.
_STEPS = 50


class Calibration(NamedTuple):
    """Logits are `scale` times the regression's outputs, plus `shifts`."""

    scale: float
    shifts: list[float]


class Ridge:
    """A regression from N x F features to one-hot labels. If it is `evened`, all classes weigh the same."""

    def __init__(self, features: Tensor, labels: Tensor, classes: int, evened: bool) -> None:
        features, self._labels, self._evened = features.cpu().double(), labels.cpu(), evened
        self._counts = self._labels.bincount(minlength=classes).double()
        weights = 1 / self._counts[self._labels] if evened else features.new_ones(len(labels))
        self._weights = (weights / weights.mean())[:, None]
        self._centre, self._spreads = (self._weights * features).mean(0), spreads(features)
        self._points = (features - self._centre) / self._spreads
        targets = F.one_hot(self._labels, classes).double()
        self._shares = (self._weights * targets).mean(0)
        self._targets = targets - self._shares
        gram = self._points.T @ (self._weights * self._points)
        gram.diagonal().add_((_RIDGE * self._points.var(0, correction=0).sum()).clamp(min=1e-12))
        self._root = torch.linalg.cholesky(gram)
        self._slopes = torch.cholesky_solve(self._points.T @ (self._weights * self._targets), self._root)

    def head(self, calibration: Calibration) -> State:
        weight = calibration.scale * self._slopes.T / self._spreads
        bias = calibration.scale * self._shares + torch.tensor(calibration.shifts) - weight @ self._centre
        return {"weight": weight.float().contiguous(), "bias": (bias - bias.mean()).float()}

    def left_out(self) -> Tensor:
        """The outputs for each image, had the regression not seen it."""
        whitened = torch.linalg.solve_triangular(self._root, self._points.T, upper=False)
        leverage = self._weights * (whitened.square().sum(0)[:, None] + 1 / len(self._points))
        missed = (self._targets - self._points @ self._slopes) / (1 - leverage).clamp(min=1e-9)
        return self._shares + self._targets - missed

    @torch.enable_grad()
    def calibration(self) -> Calibration:
        """What makes the left-out outputs the best logits. Only an `evened` head gets shifts."""
        outputs, judged = self.left_out(), self._counts > 1  # Left out, a class's only image has no class.
        weights = judged.double()
        if self._evened and judged.any():  # Each class counts as their harmonic mean of images.
            weights /= self._counts.clamp(min=1) * (1 / self._counts[judged]).mean()
        log_scale = outputs.new_tensor(math.log(_USUAL_SCALE)).requires_grad_()
        shifts = outputs.new_zeros(len(judged)).requires_grad_()
        solver = torch.optim.LBFGS([log_scale, shifts], max_iter=_STEPS, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            solver.zero_grad()
            logits = log_scale.exp() * outputs + shifts * judged * self._evened
            loss = F.cross_entropy(logits, self._labels, weights, reduction="sum")
            loss = loss + (log_scale - math.log(_USUAL_SCALE)).square() + 0.1 * shifts.square().sum()
            loss.backward()
            return loss.detach()

        solver.step(objective)
        return Calibration(math.exp(log_scale.item()), shifts.tolist())

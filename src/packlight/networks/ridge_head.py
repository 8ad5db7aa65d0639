"""A head by ridge regression, which needs fewer images than a logistic one when features are many.

Its left-out predictions have a closed form. They say how sure it may be, and where a rare class begins.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from packlight.networks.head_fitting import spreads
from packlight.networks.leaving_out import groups_by_class, missed_when_left_out
from packlight.networks.state import State

RIDGES = (0.3, 0.1, 0.03, 0.01)  # Times an image's mean squared length. The first suits few images.
_IMAGES_TO_CHOOSE = 1000  # With fewer, the choice among them would be chance.
_USUAL_SCALE = 8.0  # Few or easy images would give an extreme one, so a prior draws it towards this.
_STEPS = 50


class Calibration(NamedTuple):
    """Logits are `scale` times the regression's outputs, plus `shifts`."""

    scale: float
    shifts: list[float]
    ridge: float = RIDGES[0]


class Regression:
    """A ridge regression from N x F features to N x K targets. Its ridges are like `RIDGES`."""

    def __init__(
        self, features: Tensor, targets: Tensor, groups: Tensor | None = None, weights: Tensor | None = None
    ) -> None:
        self._groups = groups
        features, targets = features.cpu().double(), targets.cpu().double()
        weights = features.new_ones(len(features)) if weights is None else weights
        self._weights = (weights / weights.mean())[:, None]
        self._centre, self._spreads = (self._weights * features).mean(0), spreads(features)
        self._points = self._weights.sqrt() * (features - self._centre) / self._spreads
        self.means = (self._weights * targets).mean(0)
        self._targets = targets - self.means
        self._length = (features / self._spreads).var(0, correction=0).sum().clamp(min=1e-12)
        # The points along their principal axes, from the smaller of their two Gram matrices.
        is_wide = features.shape[1] > len(features)
        narrow = self._points.T if is_wide else self._points
        squares, axes = torch.linalg.eigh(narrow.T @ narrow)
        self._squares = squares.clamp(min=0)
        self._along = axes * self._squares.sqrt() if is_wide else self._points @ axes

    def _fit(self, ridge: float) -> tuple[Tensor, Tensor]:
        """What it misses of each weighted target, and the factor of its fit, with the intercept."""
        factor = self._along / (self._squares + ridge * self._length).sqrt()
        targets = self._weights.sqrt() * self._targets
        missed = targets - factor @ (factor.T @ targets)
        return missed, torch.cat([factor, (self._weights / len(factor)).sqrt()], 1)

    def layer(self, ridge: float, scale: float = 1.0, shifts: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """The weight and bias that give `scale` times its outputs, plus `shifts`."""
        slopes = self._fit(ridge)[0].T @ self._points / (ridge * self._length)
        weight = scale * slopes / self._spreads
        return weight, scale * self.means + shifts - weight @ self._centre

    def left_out(self, ridge: float = RIDGES[0]) -> Tensor:
        """The outputs for each image, had the regression not seen it or its group."""
        missed = missed_when_left_out(*self._fit(ridge), self._groups) / self._weights.sqrt()
        return self.means + self._targets - missed


class Ridge(Regression):
    """A regression to one-hot labels. If it is `evened`, all classes weigh the same."""

    def __init__(
        self, features: Tensor, labels: Tensor, classes: int, evened: bool, groups: Tensor | None = None
    ) -> None:
        self._labels, self._evened = labels.cpu(), evened
        self._counts = self._labels.bincount(minlength=classes).double()
        weights = 1 / self._counts[self._labels] if evened else None
        super().__init__(features, F.one_hot(self._labels, classes), groups, weights)

    def head(self, calibration: Calibration) -> State:
        weight, bias = self.layer(calibration.ridge, calibration.scale, torch.tensor(calibration.shifts))
        return {"weight": weight.float().contiguous(), "bias": (bias - bias.mean()).float()}

    def best_ridge(self) -> float:
        """The largest of those with which most left-out images are right."""

        def right(ridge: float) -> float:
            return float(self._weights[self.left_out(ridge).argmax(1) == self._labels].sum())

        return max(RIDGES, key=right) if len(self._labels) >= _IMAGES_TO_CHOOSE else RIDGES[0]

    @torch.enable_grad()
    def calibration(self) -> Calibration:
        """What makes the left-out outputs the best logits. Only an `evened` head gets shifts."""
        outputs = self.left_out(ridge := self.best_ridge())
        # Left out, a class's only group has no class.
        judged = groups_by_class(self._labels, self._groups, len(self._counts)) > 1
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
        return Calibration(math.exp(log_scale.item()), shifts.tolist(), ridge)

"""What the targets share whose outputs are independent, and are calibrated on images held back for that."""

from abc import abstractmethod
from itertools import product
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from packlight.networks.head_fitting import fit_linear
from packlight.networks.ridge_head import Regression
from packlight.networks.state import State
from packlight.targets.protocol import Examples, Material, Target

_RIDGES = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03)


class Regressed(Target):
    """A head that is fitted anew learns from the held images too, each of which is judged as if left out."""

    holds_back = 0.15
    stretches: ClassVar[tuple[float, ...]] = (1.0,)  # To try, on a regression's departures from its mean.

    @abstractmethod
    def ideal(self, truth: Tensor) -> Tensor:
        """The outputs that a regression aims at."""

    def error(self, outputs: Tensor, ideal: Tensor) -> Tensor:
        """The sum by which a regression is chosen."""
        return (outputs - ideal).square().sum()

    @abstractmethod
    def calibrated(self, head: State, unseen: Tensor, truth: Tensor) -> tuple[State, State]:
        """What `finish` gives, from a head and its outputs for images that it has not seen."""

    def first_head(self, seen: Examples) -> State:
        def loss(live: Tensor) -> Tensor:  # A head's outputs scale as its bias does.
            return len(self.classes) * self.loss(self.packed({"bias": live})["bias"], seen.truth, 0.0)

        return self.packed(fit_linear(seen.features, len(self.classes), loss))

    def foresee(self, seen: Examples) -> Any:
        """The held images are few, so the training images' errors on the untrained features vote too."""
        return self._errors(self._regression(seen), seen.truth).tolist()

    def finish(self, material: Material) -> tuple[State, State]:
        held = material.held()
        if not material.refits:
            head = {key: own.cpu().double() for key, own in material.head.items()}
            return self.calibrated(head, F.linear(held.features.cpu().double(), **head), held.truth.cpu())
        seen = material.seen()
        apart = held._replace(groups=held.groups + seen.groups.max() + 1)
        regression = self._regression(Examples(*map(torch.cat, zip(seen, apart, strict=True))))
        errors = self._errors(regression, held.truth) + torch.tensor(material.foreseen)
        head, unseen = self._best(regression, errors)
        return self.calibrated(head, unseen[len(seen.truth) :], held.truth.cpu())

    def left_out(self, seen: Examples) -> Tensor:
        """Each image's outputs from the best regression on all other groups."""
        regression = self._regression(seen)
        return self._best(regression, self._errors(regression, seen.truth))[1]

    def _regression(self, given: Examples) -> Regression:
        return Regression(given.features, self.ideal(given.truth.cpu().double()), given.groups)

    def _errors(self, regression: Regression, truth: Tensor) -> Tensor:
        """For each ridge and stretch, the sum over the regression's last images, which have this truth."""
        ideal, means = self.ideal(truth.cpu().double()), regression.means
        unseen = (regression.left_out(ridge)[-len(ideal) :] for ridge in _RIDGES)
        stretched = (means.lerp(own, stretch) for own in unseen for stretch in self.stretches)
        return torch.stack([self.error(outputs, ideal) for outputs in stretched])

    def _best(self, regression: Regression, errors: Tensor) -> tuple[State, Tensor]:
        ridge, stretch = [*product(_RIDGES, self.stretches)][int(errors.argmin())]
        weight, bias = regression.layer(ridge, stretch, (1 - stretch) * regression.means)
        return {"weight": weight, "bias": bias}, regression.means.lerp(regression.left_out(ridge), stretch)

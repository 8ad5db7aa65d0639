"""What the targets share whose outputs are independent, and are calibrated on images held back for that."""

from abc import abstractmethod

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

    @abstractmethod
    def ideal(self, truth: Tensor) -> Tensor:
        """The outputs that a regression aims at."""

    @abstractmethod
    def calibrated(self, head: State, unseen: Tensor, truth: Tensor) -> tuple[State, State]:
        """What `finish` gives, from a head and its outputs for images that it has not seen."""

    def first_head(self, seen: Examples) -> State:
        def loss(live: Tensor) -> Tensor:  # A head's outputs scale as its bias does.
            return len(self.classes) * self.loss(self.packed({"bias": live})["bias"], seen.truth, 0.0)

        return self.packed(fit_linear(seen.features, len(self.classes), loss))

    def finish(self, material: Material) -> tuple[State, State]:
        held = material.held()
        if not material.refits:
            head = {key: own.cpu().double() for key, own in material.head.items()}
            return self.calibrated(head, F.linear(held.features.cpu().double(), **head), held.truth.cpu())
        seen = material.seen()
        apart = held._replace(groups=held.groups + seen.groups.max() + 1)
        both = Examples(*map(torch.cat, zip(seen, apart, strict=True)))
        return self.calibrated(*self.regressed(both, len(seen.truth)), held.truth.cpu())

    def regressed(self, given: Examples, first_judged: int = 0) -> tuple[State, Tensor]:
        """The regression that best predicts the images from `first_judged` on, and those predictions."""
        ideal = self.ideal(given.truth.cpu().double())
        regression = Regression(given.features, ideal, given.groups)
        unseen = {ridge: regression.left_out(ridge)[first_judged:] for ridge in _RIDGES}
        best = min(unseen, key=lambda ridge: float((unseen[ridge] - ideal[first_judged:]).square().sum()))
        return dict(zip(("weight", "bias"), regression.layer(best), strict=True)), unseen[best]

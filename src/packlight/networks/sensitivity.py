"""How large a step a network can take, measured on the network itself."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from packlight.seeds import generator

TOLERANCE = 0.15  # The default rates stay below it on the ResNets that they were tuned on.
_HALVINGS = 10


@torch.no_grad()
def step_factor(features: Callable[[], Tensor], parameters: Sequence[Tensor], step: float) -> float:
    """The largest of 1, 1/2, 1/4, ... by which `step` must be scaled for the features to stand it.

    Adam moves every entry by about its rate, whatever that does to the network. So each entry is moved by
    that much in a random direction, and the features, N x F, may change by `TOLERANCE` of their spread.
    The parameters are left as they were.
    """
    before, start, chance = features().float(), [p.clone() for p in parameters], generator("sensitivity")
    signs = [(2 * torch.randint(2, p.shape, generator=chance) - 1).to(p) for p in parameters]
    allowed = TOLERANCE * (before - before.mean(0)).norm()
    for halvings in range(_HALVINGS + 1):
        for parameter, sign in zip(parameters, signs, strict=True):
            parameter.add_(sign, alpha=step / 2**halvings)
        change = (features().float() - before).norm()
        for parameter, value in zip(parameters, start, strict=True):
            parameter.copy_(value)
        if change <= allowed:
            break
    return 1 / 2**halvings

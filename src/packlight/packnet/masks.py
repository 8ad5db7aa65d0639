"""Hold the weights that a phase may not train, bit for bit."""

import torch
from torch import Tensor

_INTEGER_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class WeightMask:
    """Lets only the `trainable` entries of one weight change.

    It works on the bit patterns, because NaN times zero is NaN, and a bitwise AND is the fastest select.
    """

    def __init__(self, weight: Tensor, trainable: Tensor) -> None:
        self._weight = weight
        bits = _bits(weight)
        self._open = torch.empty_like(bits).copy_(trainable).neg_()  # All ones where the entry may change.
        self._held = bits & ~self._open

    def mask_gradient(self) -> None:
        """Zero the gradient of held entries, so that clipping and optimiser state never see it."""
        if self._weight.grad is not None:
            _bits(self._weight.grad).bitwise_and_(self._open)

    def restore(self) -> None:
        """Put the held entries back: weight decay and some optimisers move them without a gradient."""
        _bits(self._weight).bitwise_and_(self._open).bitwise_or_(self._held)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().view(_INTEGER_OF_SIZE[tensor.element_size()])

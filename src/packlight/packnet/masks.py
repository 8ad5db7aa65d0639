"""Hold the weights that a phase may not train, bit for bit."""

from collections.abc import Iterable

import torch
from torch import Tensor

_INTEGER_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class WeightMasks:
    """Lets only the trainable entries of some weights change. Each weight comes with their boolean map.

    It multiplies bit patterns, as integers, by 0 or 1: unlike a float product that is safe from NaN, and
    unlike a bitwise AND it has a kernel that takes all layers at once. Nothing waits for the device.
    """

    def __init__(self, layers: Iterable[tuple[Tensor, Tensor]] = ()) -> None:
        self._weights: list[Tensor] = []
        self._open: list[Tensor] = []
        self._held: list[Tensor] = []
        for weight, trainable in layers:
            is_open = torch.empty_like(_bits(weight)).copy_(trainable)
            self._weights.append(weight)
            self._open.append(is_open)
            self._held.append((1 - is_open).mul_(_bits(weight)))
        self._bits = [_bits(weight) for weight in self._weights]

    def mask_gradients(self) -> None:
        """Zero the gradient of held entries, so that clipping and optimiser state never see it."""
        pairs = [
            (_bits(w.grad), o) for w, o in zip(self._weights, self._open, strict=True) if w.grad is not None
        ]
        if pairs:
            torch._foreach_mul_(*zip(*pairs, strict=True))

    def restore(self) -> None:
        """Put the held entries back: weight decay and some optimisers move them without a gradient."""
        if self._bits:
            torch._foreach_mul_(self._bits, self._open)
            torch._foreach_add_(self._bits, self._held)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().view(_INTEGER_OF_SIZE[tensor.element_size()])

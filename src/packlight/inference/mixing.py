"""One pass of a backbone in which each row of the batch runs on its own task's tensors.

The backbone is not rewritten. Its calls into torch are intercepted, and one that is given a tensor that
differs by row is replaced by its counterpart here. Convolutions and matrix products still run once, on the
base's weights, and each row's low-rank term is added to the result.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from packlight.adapters.protocol import ByRow, Factors

_ELEMENTWISE = {"add", "add_", "sub", "mul", "mul_", "div", "addcmul"}
_RESHAPING = {"view", "reshape", "expand", "unsqueeze", "to"}


class UnmixableError(Exception):
    """The backbone uses a task's tensor in a way that has no counterpart by row."""


class Mixing(TorchFunctionMode):
    """While it is entered, this thread runs a batch of `count` rows on what `gather` gives for each tensor.

    `keys` names the backbone's tensors by their `id`. Every activation is taken to have the rows first, so
    a backbone must be checked before its results are trusted.
    """

    def __init__(self, keys: dict[int, str], gather: Callable[[str], ByRow | None], count: int) -> None:
        super().__init__()
        self._keys, self._gather, self._count = keys, gather, count
        self._reshaped: dict[int, tuple[Tensor, Tensor]] = {}  # Each is kept, so that its id stays its own.
        self._layers: dict[Any, Callable[..., Tensor]] = {
            F.linear: self._linear,
            F.conv2d: self._conv2d,
            F.batch_norm: self._batch_norm,
            F.layer_norm: self._layer_norm,
            F.group_norm: self._group_norm,
            torch.cat: self._cat,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if layer := self._layers.get(func):
            return layer(*args, **kwargs)
        given = [one for one in _leaves([args, [*kwargs.values()]]) if self._is_stored(one)]
        if given and func.__name__ in _ELEMENTWISE and not kwargs:
            like = next((one for one in args if isinstance(one, Tensor) and not self._is_stored(one)), None)
            if like is not None and not (func.__name__.endswith("_") and self._is_stored(args[0])):
                return func(*(self._broadcast(one, like) for one in args))
        result = func(*args, **kwargs)
        if given and any(isinstance(one, Tensor) for one in _leaves(result)):
            if func.__name__ not in _RESHAPING:
                self._require_shared(*given)
            elif self._is_stored(args[0]) and (own := self._values(args[0])) is not None:
                by_row = torch.vmap(lambda one: func(one, *args[1:], **kwargs))(own)
                self._reshaped[id(result)] = result, by_row
        return result

    def _is_stored(self, value: Any) -> bool:
        return id(value) in self._keys or id(value) in self._reshaped

    def _by_row(self, value: Any) -> ByRow | None:
        if id(value) in self._reshaped:
            return self._reshaped[id(value)][1]
        return self._gather(self._keys[id(value)]) if id(value) in self._keys else None

    def _values(self, value: Any) -> Tensor | None:
        if isinstance(own := self._by_row(value), Factors):
            raise UnmixableError
        return own

    def _factors(self, weight: Tensor) -> Factors | None:
        if isinstance(own := self._by_row(weight), Tensor):
            raise UnmixableError
        return own

    def _require_shared(self, *values: Any) -> None:
        if any(self._by_row(one) is not None for one in values):
            raise UnmixableError

    def _spread(self, own: Tensor, like: Tensor) -> Tensor:
        """One entry for each of `like`, which has several a row where images are cut into windows."""
        return own if len(like) == self._count else own.repeat_interleave(len(like) // self._count, 0)

    def _broadcast(self, value: Any, like: Tensor) -> Any:
        """What stands in for `value` where it meets the activation `like`."""
        if (own := self._values(value)) is None:
            return value
        if value.ndim < like.ndim:
            return self._spread(own.view(len(own), *[1] * (like.ndim - own.ndim), *value.shape), like)
        # It has the batch's dimension already, as a class token has.
        return self._spread(own[:, 0], like)

    def _cat(self, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        like = next((one for one in tensors if not self._is_stored(one)), None)
        if like is None:
            self._require_shared(*tensors)
        return torch.cat([one if like is None else self._broadcast(one, like) for one in tensors], dim)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        self._require_shared(input)
        factors, shifts = self._factors(weight), self._values(bias)
        output = F.linear(input, weight, bias if shifts is None else None)
        if factors or shifts is not None:
            term = factors and (input.reshape(self._count, -1, input.shape[-1]) @ factors.down.mT, factors.up)
            _add_own(output.view(self._count, -1, len(weight)), term, shifts)
        return output

    def _conv2d(self, input: Tensor, weight: Tensor, bias: Tensor | None = None, *geometry: Any) -> Tensor:
        factors, shifts = self._factors(weight), self._values(bias)
        output = F.conv2d(input, weight, bias if shifts is None else None, *geometry)
        if factors is None and shifts is None:
            return output
        output = output.contiguous(memory_format=torch.channels_last)
        groups = input.shape[1] // weight.shape[1]
        flat = output.permute(0, 2, 3, 1).view(self._count, -1, len(weight))
        term = factors and (_narrow(input, factors.down, groups, geometry[:3]), _by_group(factors.up, groups))
        _add_own(flat, term, shifts)
        return output

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        **options: Any,
    ) -> Tensor:
        if options["training"]:  # It has no running statistics, so each row depends on the others.
            raise UnmixableError
        mean, variance, gain, shift = (
            self._by_channel(one, input) for one in (running_mean, running_var, weight, bias)
        )
        assert mean is not None and variance is not None
        scale = (variance + options["eps"]).rsqrt() * (1 if gain is None else gain)
        return torch.addcmul((0 if shift is None else shift) - mean * scale, input, scale)

    def _layer_norm(
        self, input: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        gain, shift = (self._broadcast(one, input) for one in (weight, bias))
        return _affine(F.layer_norm(input, shape, eps=eps), gain, shift)

    def _group_norm(
        self, input: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        gain, shift = (self._by_channel(one, input) for one in (weight, bias))
        return _affine(F.group_norm(input, groups, eps=eps), gain, shift)

    def _by_channel(self, value: Tensor | None, like: Tensor) -> Tensor | None:
        if value is None:
            return None
        own = self._values(value)
        return (value if own is None else self._spread(own, like)).view(
            -1, len(value), *[1] * (like.ndim - 2)
        )


def _leaves(value: Any) -> list[Any]:
    return [leaf for one in value for leaf in _leaves(one)] if isinstance(value, list | tuple) else [value]


def _affine(normalised: Tensor, gain: Tensor | None, shift: Tensor | None) -> Tensor:
    if gain is None:
        return normalised if shift is None else normalised.add_(shift)
    return normalised.mul_(gain) if shift is None else torch.addcmul(shift, normalised, gain, out=normalised)


def _add_own(output: Tensor, term: tuple[Tensor, Tensor] | None, shifts: Tensor | None) -> None:
    """Add B(Ax) and the bias to N x positions x channels, given Ax and B. It sweeps the output only once."""
    if term is None:
        assert shifts is not None
        output += shifts[:, None]
        return
    narrow, up = term
    if shifts is not None:
        narrow, up = F.pad(narrow, (0, 1), value=1), torch.cat([up, shifts[..., None]], dim=2)
    output.baddbmm_(narrow, up.mT)


def _narrow(images: Tensor, down: Tensor, groups: int, geometry: tuple[Any, ...]) -> Tensor:
    """Each image under its own few filters, as N x positions x (groups x rank)."""
    count, rank, channels, *kernel = down.shape
    taps, (stride, padding, dilation) = kernel[0] * kernel[1], geometry
    if groups > 1 or channels < taps:
        filters = down[:, None].expand(-1, groups, -1, -1, -1, -1).flatten(0, 2)
        side_by_side = images.reshape(1, -1, *images.shape[2:])
        narrow = F.conv2d(side_by_side, filters.contiguous(), None, stride, padding, dilation, count * groups)
        return narrow.reshape(count, groups * rank, -1).mT
    # A convolution in so many thin groups is slow. This applies every tap at every pixel in one matrix
    # product, and then a fixed convolution adds up the taps of each window.
    pixels = images.permute(0, 2, 3, 1)
    tapped = pixels.reshape(count, -1, channels) @ down.permute(0, 1, 3, 4, 2).reshape(count, -1, channels).mT
    tapped = tapped.view(*pixels.shape[:3], rank * taps).permute(0, 3, 1, 2)
    narrow = F.conv2d(tapped, _adder(rank, *kernel, tapped.dtype, tapped.device), None, *geometry)
    return narrow.permute(0, 2, 3, 1).reshape(count, -1, rank)


@cache
def _adder(rank: int, height: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Filters in which output r takes, at tap t, input channel (r, t)."""
    ones = torch.eye(rank * height * width, dtype=dtype, device=device)
    return ones.view(-1, rank, height, width).transpose(0, 1).contiguous(memory_format=torch.channels_last)


def _by_group(up: Tensor, groups: int) -> Tensor:
    """B as a block-diagonal matrix, so that each output reads only its own group's Ax."""
    if groups == 1:
        return up
    ones = torch.eye(groups, dtype=up.dtype, device=up.device)
    blocks = up.unflatten(1, (groups, -1))[:, :, :, None] * ones[:, None, :, None]
    return blocks.flatten(3).flatten(1, 2)

"""Low-rank updates of frozen weights (LoRA, Hu et al., 2021): a task runs on W + BA."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from packlight.adapters.protocol import Adapter, Factors
from packlight.networks.state import State, snapshot
from packlight.packnet.ownership import other_parameters
from packlight.seeds import generator

STORED_AS = torch.float16


def takes_factors(weight: Tensor) -> bool:
    """All but depthwise kernels do. Those have so few values a channel that factors would save nothing."""
    return weight.ndim == 2 or weight.shape[1] > 1


def is_table(tensor: Tensor) -> bool:
    """Whether it is more than a vector, as a ViT's position embedding is."""
    return tensor.numel() > max(tensor.shape, default=1)


def values_per_rank(weight: Tensor) -> int:
    return len(weight) + weight[0].numel()


def folded(weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """W + BA, where a kernel counts as a matrix with a row for each output channel."""
    return weight + (up @ down.flatten(1)).to(weight.dtype).view(weight.shape)


class _Factored(Tensor):
    """Stands in for W + BA. A plain convolution or linear layer computes Wx + B(Ax) from it.

    That spares the gradient of the whole weight, which is a third of a training step or more. Any other use,
    such as attention's or a grouped convolution's, gets the sum itself.
    """

    terms: tuple[Tensor, Tensor, Tensor]

    @classmethod
    def of(cls, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
        made = weight.detach().as_subclass(cls)
        made.terms = (weight, down.to(weight.dtype), up.to(weight.dtype))
        return made

    @cached_property
    def whole(self) -> Tensor:
        return folded(*self.terms)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.linear, F.conv2d) and not kwargs and isinstance(args[1], cls):
            (weight, down, up), (inputs, _, *rest) = args[1].terms, args
            if func is F.linear:
                return func(inputs, weight, *rest) + func(func(inputs, down), up)
            if inputs.shape[-3] == weight.shape[1]:  # One group.
                narrow = func(inputs, down, None, *rest[1:])
                return func(inputs, weight, *rest) + func(narrow, up[:, :, None, None])
        args, kwargs = tree_map_only(cls, lambda one: one.whole, (args, kwargs or {}))
        return func(*args, **kwargs)


class LowRank(Adapter):
    """For each weight, `down` (A) has the shape of `rank` filters, and `up` (B) mixes them into each output.

    The groups of a grouped convolution share A. Factors train in units of their weight's root mean square,
    so that one learning rate suits every layer. They are stored in float16, with that unit multiplied in.
    """

    part, sealed_as, trained_as = "lowrank", "factors", "low_rank"

    units: Tensor

    def __init__(self, weights: Mapping[str, Tensor], rank: int) -> None:
        super().__init__(weights)
        shapes = {key: weight.shape for key, weight in weights.items() if takes_factors(weight)}
        ranks = [min(rank, shape[0], shape[1:].numel()) for shape in shapes.values()]
        self.keys = list(shapes)
        self.down = nn.ParameterList(
            torch.zeros(r, *s[1:]) for r, s in zip(ranks, shapes.values(), strict=True)
        )
        self.up = nn.ParameterList(torch.zeros(s[0], r) for r, s in zip(ranks, shapes.values(), strict=True))
        self.register_buffer("units", torch.zeros(len(shapes)))
        self._seed = int(torch.randint(2**31, ()))

    @torch.no_grad()
    def start(self, weights: Mapping[str, Tensor], inherited: Callable[[], State]) -> None:
        for number, (key, down, up) in enumerate(zip(self.keys, self.down, self.up, strict=True)):
            down.copy_(torch.randn(down.shape, generator=generator(self._seed, key)))
            up.zero_()
            size = weights[key].float().contiguous().square().mean().sqrt()
            self.units[number] = (size / math.sqrt(len(down))).sqrt()

    def factors(self) -> Iterable[tuple[str, Tensor, Tensor]]:
        """Each weight's key, A and B."""
        for key, down, up, unit in zip(self.keys, self.down, self.up, self.units, strict=True):
            yield key, down * unit, up * unit

    def leaves_alone(self, backbone: nn.Module) -> list[nn.Parameter]:
        # A copy of a table can be larger than all the factors together.
        return [p for p in other_parameters(backbone) if is_table(p)]

    def training_weights(self, backbone: nn.Module) -> State:
        stand_in = folded if torch.compiler.is_compiling() else _Factored.of
        return {key: stand_in(backbone.get_parameter(key), down, up) for key, down, up in self.factors()}

    def stored(self, backbone: nn.Module, shared: State) -> State:
        return snapshot(
            {
                f"{key}/{name}": factor.to(STORED_AS)
                for key, down, up in self.factors()
                if up.any()
                for name, factor in (("down", down), ("up", up))
            }
        )

    @staticmethod
    def adapted(state: State, stored: State) -> State:
        # In float64 these sums of float16 products are exact, so every machine gets the same weights.
        return {
            key: folded(tensor, stored[f"{key}/down"].double(), stored[f"{key}/up"].double())
            if f"{key}/up" in stored
            else tensor
            for key, tensor in state.items()
        }

    @staticmethod
    def by_row(state: State, stored: Sequence[State]) -> dict[str, Factors]:
        found = {}
        for key in state:
            downs, ups = ([own.get(f"{key}/{name}") for own in stored] for name in ("down", "up"))
            if any(up is not None for up in ups):
                # Unlike `stack`, `cat` keeps the factors' layout in memory.
                down = torch.cat(_of_one_rank(downs, 0)).unflatten(0, (len(stored), -1))
                found[key] = Factors(down, torch.stack(_of_one_rank(ups, 1)))
        return found


def _of_one_rank(factors: Sequence[Tensor | None], dim: int) -> list[Tensor]:
    """Zeros fill up a factor of a lower rank, and stand in for one that a task lacks."""
    widest = max((one for one in factors if one is not None), key=lambda one: one.shape[dim])

    def filled(factor: Tensor | None) -> Tensor:
        whole = torch.zeros_like(widest)
        if factor is not None:
            whole.narrow(dim, 0, factor.shape[dim]).copy_(factor)
        return whole

    return [one if one is not None and one.shape == widest.shape else filled(one) for one in factors]

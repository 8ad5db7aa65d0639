"""Read any layer's output by its name, with no change to the network."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from packlight.errors import PacklightError, nearest, require
from packlight.networks.state import evaluating


class _DeepEnough(Exception):
    """Ends a forward pass at the last layer that is tapped."""


@contextmanager
def tapped(network: nn.Module, names: Iterable[str], stop: bool = False) -> Iterator[dict[str, Tensor]]:
    """Collect these layers' outputs, as maps, from a forward pass inside the block.

    With `stop`, the block ends as soon as all of them are there.
    """
    outputs: dict[str, Tensor] = {}
    wanted, shape = set(names), [1, 1]

    def measure(_network: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        shape[:] = inputs[0].shape[-2:]

    def keep(name: str, _layer: nn.Module, _inputs: Any, output: Tensor) -> None:
        outputs[name] = as_map(output, shape).clone()  # A following in-place ReLU or += would overwrite it.
        if stop and len(outputs) == len(wanted):
            raise _DeepEnough

    with ExitStack() as hooks, suppress(_DeepEnough):
        if wanted:
            hooks.enter_context(network.register_forward_pre_hook(measure))
        for name in wanted:
            hooks.enter_context(network.get_submodule(name).register_forward_hook(partial(keep, name)))
        yield outputs


def as_map(output: Tensor, image: Sequence[int] = (1, 1)) -> Tensor:
    """N x C x H x W from that, from vectors, from N x H x W x C, or from tokens N x L x C.

    Tokens are laid out as the largest grid of the `image`'s aspect at their end, which drops class and
    register tokens.
    """
    if output.ndim == 2:
        return output[:, :, None, None]
    if output.ndim == 3:
        rows, columns = (side // math.gcd(*image) for side in image)
        times = math.isqrt(output.shape[1] // (rows * columns))
        grid = (times * rows, times * columns) if times else (1, output.shape[1])
        return output[:, -math.prod(grid) :].unflatten(1, grid).permute(0, 3, 1, 2)
    _, first, second, third = output.shape
    return output.permute(0, 3, 1, 2) if first == second != third else output


class Survey:
    """What a trial pass shows of a network: the shape of each layer that can be tapped, in running order."""

    def __init__(self, network: nn.Module, images: Tensor, role: str) -> None:
        self.role, self.layers = role, dict(network.named_modules())
        del self.layers[""]
        calls: list[tuple[str, Any]] = []

        def note(name: str, _layer: nn.Module, _inputs: Any, output: Any) -> None:
            usable = isinstance(output, Tensor) and 2 <= output.ndim <= 4 and len(output) == len(images)
            calls.append((name, as_map(output, images.shape[-2:]).shape[1:] if usable else None))

        with ExitStack() as hooks, evaluating(network):
            for name, layer in self.layers.items():
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
            network(images)
        self._calls = Counter(name for name, _ in calls)
        self.shapes: dict[str, torch.Size] = {n: shape for n, shape in calls if shape and self._calls[n] == 1}

    def shape(self, name: str) -> torch.Size:
        """C x H x W of a layer's output, or a clear error if it cannot be tapped."""
        if name in self.shapes:
            return self.shapes[name]
        require(
            self._calls[name] < 2,
            f"the {self.role}'s layer {name!r} runs {self._calls[name]} times in a pass, so it has no one "
            "output. Name the block around it.",
        )
        problem = "gives no batch of activations" if name in self.layers else "does not exist"
        raise PacklightError(f"the {self.role}'s layer {name!r} {problem}. {nearest(name, self.shapes)}")

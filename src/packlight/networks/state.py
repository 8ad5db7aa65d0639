"""A network's tensors by name, each tensor once."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.func import functional_call

State = dict[str, Tensor]


def state_of(network: nn.Module) -> State:
    """The live parameters and persistent buffers. A tied tensor appears under its first name only."""
    first: dict[int, tuple[str, Tensor]] = {}
    for key, tensor in network.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            first.setdefault(id(tensor), (key, tensor))
    return dict(first.values())


def snapshot(state: Mapping[str, Tensor]) -> State:
    """Contiguous copies on the CPU."""
    return {
        key: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, tensor in state.items()
    }


@torch.no_grad()
def assign(network: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Copy `values` into the network's own tensors."""
    state = state_of(network)
    for key, value in values.items():
        state[key].copy_(value)


def places_of(network: nn.Module) -> dict[str, str]:
    """Each attribute of a layer that holds one of the network's tensors, and that tensor's key."""
    keys = {id(tensor): key for key, tensor in state_of(network).items()}
    return {
        place: keys[id(tensor)]
        for prefix, layer in network.named_modules()
        for named in (layer.named_parameters, layer.named_buffers)
        for place, tensor in named(prefix, recurse=False, remove_duplicate=False)
        if id(tensor) in keys
    }


def call_with(network: nn.Module, places: dict[str, str], values: State, images: Tensor) -> Any:
    """A forward pass in which `values` stand in for the network's own tensors, at its `places_of`."""
    placed = {place: values[key] for place, key in places.items() if key in values}
    # functional_call's own tying fails to restore a layer that has two names.
    return functional_call(network, placed, (images,), tie_weights=False)


def caching_layers(network: nn.Module) -> list[nn.Module]:
    """Those that may keep, in eval mode, what they work out from their tensors, as LeViT's attention does."""
    return [layer for layer in network.modules() if type(layer).train is not nn.Module.train]


def forget(caching: Iterable[nn.Module]) -> None:
    """Make `caching_layers` drop what they kept. They do so when training starts."""
    for layer in caching:
        training = layer.training
        layer.train()
        layer.train(training)


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Eval mode without autograd. Afterwards each layer is back in the mode that it had."""
    modes = [(layer, layer.training) for layer in network.modules()]
    network.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, mode in modes:
            layer.training = mode


class NeverHalf(nn.Module):
    """A module that follows its parent to any device and dtype, except half precision.

    There, small steps are rounded away, and a parameter may never move.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def never_half(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return tensor.to(result.device) if result.element_size() < 4 else result

        return super()._apply(never_half, recurse)

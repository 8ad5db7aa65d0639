"""Replace a network's BatchNorm layers, keeping the activations that timm puts inside its own."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from packlight.errors import PacklightError

_WITH_TAIL = ("BatchNormAct2d", "SyncBatchNormAct")


def tail_of(layer: nn.Module) -> nn.Sequential | None:
    """What a BatchNorm does after normalising, or None if it is a kind whose forward pass is unknown."""
    if type(layer).forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
        return nn.Sequential()
    if type(layer).__name__ in _WITH_TAIL:
        return nn.Sequential(OrderedDict(drop=layer.get_submodule("drop"), act=layer.get_submodule("act")))
    return None


def swap_batchnorm(network: nn.Module, make: Callable[[Any, nn.Sequential], nn.Module]) -> nn.Module:
    """Put `make(layer, its tail)` in the place of every torch BatchNorm. Returns the changed network."""
    replacements = {}
    for name, layer in network.named_modules():
        if isinstance(layer, _BatchNorm):
            if (tail := tail_of(layer)) is None:
                raise PacklightError(
                    f"cannot replace {name!r}: {type(layer).__name__} has its own forward pass."
                )
            replacements[layer] = make(layer, tail)
    return replace_layers(network, replacements)


def remove_batchnorm(network: nn.Module) -> nn.Module:
    """Take every BatchNorm out, with its scale and shift. Returns the changed network."""
    return swap_batchnorm(network, lambda _, tail: tail or nn.Identity())


def replace_layers(network: nn.Module, replacements: dict[Any, nn.Module]) -> nn.Module:
    """Replace each of these layers under every name that it has."""
    for name, layer in list(network.named_modules(remove_duplicate=False)):
        if name and layer in replacements:
            network.set_submodule(name, replacements[layer])
    return replacements.get(network, network)

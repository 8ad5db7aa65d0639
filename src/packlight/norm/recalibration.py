"""Running statistics recomputed exactly from data."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from packlight.networks.state import evaluating
from packlight.norm.reference import batchnorm_layers


def recalibrate(
    network: nn.Module, batches: Iterable[Tensor | Sequence[Tensor]], spare: Collection[nn.Module] = ()
) -> nn.Module:
    """Set each BatchNorm's running statistics to those of all the data as one batch. Returns `network`.

    The order and the sizes of the batches do not matter. A layer's input depends on the statistics of the
    layers before it, so the data is read once for each layer, as deep as that layer. Dropout is off.
    Frozen layers are recalibrated too. If anything fails, the old statistics are put back.

    Args:
        network: Any module. Layers that it does not run are left alone.
        batches: Inputs, or (input, label) pairs, the same in every pass. An iterator is read into memory.
        spare: Layers that keep their statistics.
    """
    data = list(batches) if isinstance(batches, Iterator) else batches
    layers: list[Any] = [
        layer
        for layer in batchnorm_layers(network).values()
        if layer.running_var is not None and layer not in spare
    ]
    old = {layer: (layer.running_mean.clone(), layer.running_var.clone()) for layer in layers}
    final = old
    with evaluating(network):
        try:
            calls, exact = _calls(network, layers, data), {}
            for layer in dict.fromkeys(calls):
                moments = _measure(network, layer, calls.count(layer), data)
                # Later layers must see what one big batch would give them: the biased variance.
                _set(layer, moments.mean, moments.squares / moments.count)
                exact[layer] = moments.mean, moments.squares / (moments.count - 1)
            final = exact
        finally:
            for layer, statistics in final.items():
                _set(layer, *statistics)
    return network


class _Moments:
    """A count, a mean and a sum of squared deviations by channel, merged batch by batch in float64."""

    def __init__(self, channels: int) -> None:
        self.count = 0
        self.mean, self.squares = torch.zeros(2, channels, dtype=torch.float64)

    def add(self, x: Tensor) -> None:
        count = x.numel() // x.shape[1]
        if count:
            variance, mean = _variance_and_mean(x)
            gap, share = mean - self.mean, count / (self.count + count)
            # The second term is the spread between batches, which averaging their variances would miss.
            self.squares += count * variance + gap.square() * self.count * share
            self.mean += gap * share
            self.count += count


def _variance_and_mean(x: Tensor) -> tuple[Tensor, Tensor]:
    """By channel, in float64 on the CPU. Not every device has float64."""
    others = [0, *range(2, x.ndim)]
    if x.is_cpu:
        return torch.var_mean(x.double(), others, correction=0)
    # What is left after taking away a rough mean is small, so float32 loses nothing of a large mean.
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    rough = x.mean(others, keepdim=True)
    found = torch.stack([*torch.var_mean(x - rough, others, correction=0), rough.flatten()]).cpu().double()
    return found[0], found[1] + found[2]


class _DeepEnough(Exception):
    """Ends a forward pass at the layer that is being measured."""


def _measure(network: nn.Module, layer: Any, calls: int, data: Iterable[Any]) -> _Moments:
    moments, seen = _Moments(len(layer.running_mean)), 0

    def add(_layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        nonlocal seen
        moments.add(inputs[0])
        seen += 1
        if seen % calls == 0:
            raise _DeepEnough

    with layer.register_forward_pre_hook(add):
        for batch in data:
            with suppress(_DeepEnough):
                network(_input(batch).to(layer.running_mean.device))
    if moments.count < 2:
        raise ValueError("recalibrating needs more than one value a channel")
    return moments


def _calls(network: nn.Module, layers: list[Any], data: Iterable[Any]) -> list[Any]:
    """The layers in the order in which they run, each as often as it does."""
    first, calls = next(iter(data), None), []
    if first is None:
        raise ValueError("recalibrating needs at least one batch")
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: calls.append(layer)))
        if layers:
            network(_input(first).to(layers[0].running_mean.device))
    return calls


def _input(batch: Tensor | Sequence[Tensor]) -> Tensor:
    return batch if isinstance(batch, Tensor) else batch[0]


def _set(layer: Any, mean: Tensor, variance: Tensor) -> None:
    for running, value in ((layer.running_mean, mean), (layer.running_var, variance)):
        running.copy_(value.to(running.dtype))

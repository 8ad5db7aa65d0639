"""Adaptive average pooling. torch's has no deterministic gradient on CUDA, and takes few sizes on MPS."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packlight.networks.surgery import replace_layers


def pooled(maps: Tensor, size: tuple[int, int]) -> Tensor:
    """Return the maps, average-pooled to this height and width."""
    if maps.shape[-2:] == size:
        return maps
    if maps.is_cpu:
        return F.adaptive_avg_pool2d(maps, size)
    return _averaging(maps, -2, size[0]).T @ maps @ _averaging(maps, -1, size[1])


def _averaging(maps: Tensor, axis: int, after: int) -> Tensor:
    """Return the matrix that pools along one axis: each output averages the inputs that it overlaps."""
    before = maps.shape[axis]
    inputs, outputs = (torch.arange(0, before * after, step, device=maps.device) for step in (after, before))
    offsets = inputs[:, None] - outputs
    overlaps = (offsets > -after) & (offsets < before)
    return (overlaps / overlaps.sum(0)).to(maps.dtype)


class DeterministicPool(nn.AdaptiveAvgPool2d):
    """torch's layer, computed by `pooled`."""

    def forward(self, maps: Tensor) -> Tensor:
        size = self.output_size
        height, width = size if isinstance(size, tuple | list) else (size, size)
        return pooled(maps, (height or maps.shape[-2], width or maps.shape[-1]))


def pool_deterministically(network: nn.Module) -> nn.Module:
    """Replace adaptive pooling such as VGG's and AlexNet's. Pooling to one cell is a mean, and stays."""
    replacements: dict[nn.Module, nn.Module] = {
        layer: DeterministicPool(layer.output_size)
        for layer in network.modules()
        if type(layer) is nn.AdaptiveAvgPool2d and layer.output_size not in (1, (1, 1))
    }
    return replace_layers(network, replacements)

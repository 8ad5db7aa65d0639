"""Pruning without gradient steps or labels, as in Optimal Brain Compression (Frantar et al., 2022).

A layer's kept weights are refitted by least squares, so that it answers some images as it did before.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packlight.networks.state import State
from packlight.packnet.criteria import watch_inputs
from packlight.seeds import generator

_DAMPING = 0.03  # Of the mean diagonal, so that few images do not fit directions that they never show.
_ITERATIONS = 12
_ROWS_AN_IMAGE = 128  # A larger map is sampled.
_WIDEST = 8192  # Inputs of a layer. A wider one's matrix would take gigabytes, and it is not refitted.


def input_grams(backbone: nn.Module, passes: Iterable[object]) -> State:
    """By weight, X'X of what its rows or filters are multiplied with during `passes`."""
    grams: State = {}
    chance = generator("grams")

    def add(key: str, layer: nn.Module, inputs: Tensor) -> None:
        if isinstance(layer, nn.Conv2d):
            if isinstance(layer.padding, str) or layer.weight[0].numel() > _WIDEST:
                return
            inputs = F.unfold(inputs, layer.kernel_size, layer.dilation, layer.padding, layer.stride).mT
        if inputs.shape[-1] <= _WIDEST:
            rows, most = inputs.flatten(0, -2).float(), _ROWS_AN_IMAGE * len(inputs)
            rows = rows[torch.randperm(len(rows), generator=chance)[:most]]
            grams.setdefault(key, rows.new_zeros(rows.shape[1], rows.shape[1])).addmm_(rows.T, rows)

    watch_inputs(backbone, passes, add)
    return grams


def refitted(weight: Tensor, kept: Tensor, gram: Tensor) -> Tensor:
    """The V that is zero outside `kept` and minimises (W - V) H (W - V)', by conjugate gradients."""
    dense, kept = weight.detach().flatten(1).float(), kept.flatten(1)
    damping = _DAMPING * gram.diagonal().mean()
    diagonal = (gram.diagonal() + damping).clamp(min=1e-30)

    def times_gram(rows: Tensor) -> Tensor:
        return (rows @ gram + damping * rows) * kept

    def ratio(above: Tensor, below: Tensor) -> Tensor:
        return torch.where(below > 0, above / below, 0)

    fitted, residual = dense * kept, times_gram(dense * ~kept)
    direction = residual / diagonal
    length = (residual * direction).sum(1, keepdim=True)
    for _ in range(_ITERATIONS):
        moved = times_gram(direction)
        step = ratio(length, (direction * moved).sum(1, keepdim=True))
        fitted, residual = fitted + step * direction, residual - step * moved
        before, length = length, (residual.square() / diagonal).sum(1, keepdim=True)
        direction = residual / diagonal + ratio(length, before) * direction
    return fitted.view(weight.shape).to(weight.dtype)

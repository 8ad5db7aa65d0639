"""Fold BatchNorm into the convolution or linear layer before it."""

import copy
from collections import Counter, OrderedDict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.parametrize import is_parametrized
from torch.utils._pytree import tree_leaves

from packlight.errors import require
from packlight.networks.surgery import replace_layers, tail_of
from packlight.networks.taps import tapped
from packlight.norm.freeze import layers_with_statistics, unfreeze_statistics
from packlight.norm.reference import ReferenceBatchNorm

_AFFINE = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


def fold_batchnorm(network: nn.Module, example: Tensor, taps: Sequence[str] = ()) -> nn.Module:
    """A copy of `network` for inference, without the BatchNorm layers that can be folded away.

    One is folded if it has running statistics, and is the only reader of a convolution's or linear layer's
    output. The graph is that of a pass over `example`, on which the result is checked too. The layers named
    in `taps` keep their outputs, as the network does.
    """
    folded = unfreeze_statistics(copy.deepcopy(network)).eval()
    pairs, expected = _foldable_pairs(folded, example, taps)
    for layer, norm in pairs:
        _absorb(layer, norm)
    folded = replace_layers(folded, {norm: _tail(norm) or nn.Identity() for _, norm in pairs}).eval()
    with torch.no_grad():
        for before, after in zip(expected, _outputs(folded, example, taps), strict=True):
            tolerance = max(1e-2, 16 * torch.finfo(before.dtype).eps)
            require(
                (before - after).float().norm() <= tolerance * before.float().norm(),
                "folding changed the network's output: it uses a layer in a way that its graph hides.",
            )
    return folded


def _foldable_pairs(
    network: nn.Module, example: Tensor, taps: Sequence[str]
) -> tuple[list[tuple[Any, Any]], list[Tensor]]:
    """(layer, BatchNorm) pairs, and the network's outputs. Autograd's graph tells who reads each output."""
    producers: dict[Any, nn.Module] = {}
    sources: dict[nn.Module, Any] = {}
    calls: Counter[nn.Module] = Counter()

    def note_output(layer: nn.Module, _inputs: Any, output: Tensor) -> None:
        calls[layer] += 1
        # A linear layer acts on the last dimension and BatchNorm on the second.
        if output.grad_fn is not None and (output.ndim == 2 or not isinstance(layer, nn.Linear)):
            producers[output.grad_fn] = layer

    def note_input(norm: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        calls[norm] += 1
        sources[norm] = inputs[0].grad_fn  # After an in-place ReLU this is no longer the producer's.
        return inputs[0].clone()  # One edge in the graph, however often the layer reads its input.

    with ExitStack() as hooks, torch.enable_grad():
        for layer in filter(_is_affine, network.modules()):
            hooks.enter_context(layer.register_forward_hook(note_output))
        for norm in layers_with_statistics(network):
            if _tail(norm) is not None:
                hooks.enter_context(norm.register_forward_pre_hook(note_input))
        traced = example.detach().clone().requires_grad_(example.is_floating_point()).clone()
        outputs = _outputs(network, traced, taps)
    readers = _count_readers(outputs)
    pairs = [
        (producers[node], norm) for norm, node in sources.items() if node in producers and readers[node] == 1
    ]
    return [pair for pair in pairs if calls[pair[0]] == calls[pair[1]] == 1], [
        out.detach() for out in outputs
    ]


def _count_readers(outputs: list[Tensor]) -> Counter[Any]:
    readers: Counter[Any] = Counter()
    waiting = [output.grad_fn for output in outputs]
    while waiting:
        node = waiting.pop()
        readers[node] += 1
        if node is not None and readers[node] == 1:
            waiting += [source for source, _ in node.next_functions]
    return readers


@torch.no_grad()
def _absorb(layer: Any, norm: Any) -> None:
    gain = _exact(norm.weight, 1) / (_exact(norm.running_var) + norm.eps).sqrt()
    bias = (_exact(layer.bias) - _exact(norm.running_mean)) * gain + _exact(norm.bias)
    if getattr(layer, "transposed", False):  # Its weight is inputs x outputs-of-the-group.
        gain = gain.view(layer.groups, -1).repeat_interleave(layer.in_channels // layer.groups, dim=0)
    scaled = _exact(layer.weight) * gain.view(*gain.shape, *[1] * (layer.weight.ndim - gain.ndim))
    # New parameters, in case another layer shares the old ones.
    old = layer.weight
    layer.weight, layer.bias = (
        nn.Parameter(new.to(old.dtype).to(old.device), old.requires_grad) for new in (scaled, bias)
    )


def _exact(tensor: Tensor | None, otherwise: float = 0) -> Tensor:
    """In float64 on the CPU, since not every device has it."""
    return torch.tensor(otherwise, dtype=torch.float64) if tensor is None else tensor.cpu().double()


def _is_affine(layer: nn.Module) -> bool:
    """Not a subclass that, say, standardises its weight first. timm's Conv2dSame only pads."""
    plain = (
        any(type(layer).forward is kind.forward for kind in _AFFINE) or type(layer).__name__ == "Conv2dSame"
    )
    return plain and not is_parametrized(layer) and isinstance(layer.weight, nn.Parameter)


def _tail(norm: nn.Module) -> nn.Sequential | None:
    if isinstance(norm, ReferenceBatchNorm):
        return nn.Sequential(OrderedDict(norm.named_children()))
    return tail_of(norm) if isinstance(norm, _BatchNorm) else None


def _outputs(network: nn.Module, example: Tensor, taps: Sequence[str]) -> list[Tensor]:
    with tapped(network, taps) as seen:
        leaves = tree_leaves([network(example), [seen[name] for name in taps]])
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]

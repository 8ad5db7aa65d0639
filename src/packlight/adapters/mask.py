"""Learnt binary masks: a task switches off some of the weights that it may not train (Piggyback, CPG)."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from packlight.adapters.protocol import Adapter
from packlight.networks.state import State
from packlight.packnet.bits import count_bits, from_bits, to_bits

_OUT_OF_REACH = 1e9  # The score of a weight that cannot be masked: no run has the steps to bring it to 0.


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, scores: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return torch.where(scores >= 0, weight, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient * ctx.saved_tensors[0]


def masked(weight: Tensor, scores: Tensor) -> Tensor:
    """`weight`, with zero where the score is negative. Each score gets the gradient of its mask's bit.

    The weight's gradient is right only where it is kept, which every weight that trains is.
    """
    return _StraightThrough.apply(weight, scores)


def initial_scores(weight: Tensor, maskable: Tensor) -> Tensor:
    """Each maskable weight's magnitude over their mean, so that the small ones are the first to go.

    Piggyback starts all scores equal. Like those, these do not depend on the scale of a layer.
    """
    magnitude = torch.where(maskable, weight.detach().float().abs(), 0)
    mean = magnitude.sum() / maskable.count_nonzero()
    return torch.where(maskable & (mean > 0), magnitude / mean, _OUT_OF_REACH)


class Mask(Adapter):
    """A real score for each prunable weight. The task runs on those that score 0 or more.

    It stores a bit a weight, 1 for off, in each layer in which anything is off.
    """

    part, sealed_as, trained_as = "mask", "masks", "mask_scores"

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__(weights)
        self.keys = list(weights)
        self.scores = nn.ParameterList(
            torch.full(weight.shape, _OUT_OF_REACH, dtype=torch.float32) for weight in weights.values()
        )

    def layers(self) -> Iterable[tuple[str, Tensor]]:
        return zip(self.keys, self.scores, strict=True)

    @torch.no_grad()
    def start(self, weights: Mapping[str, Tensor], inherited: Callable[[], State]) -> None:
        maskable = inherited()
        for key, scores in self.layers():
            scores.copy_(initial_scores(weights[key], maskable[key].to(scores.device)))

    def training_weights(self, backbone: nn.Module) -> State:
        return {key: masked(backbone.get_parameter(key), scores) for key, scores in self.layers()}

    def hidden(self) -> State:
        """On the CPU, the boolean map of what is switched off, for each layer in which anything is."""
        maps = {key: (scores < 0).cpu() for key, scores in self.layers()}
        return {key: hidden for key, hidden in maps.items() if hidden.any()}

    def stored(self, backbone: nn.Module, shared: State) -> State:
        return {key: to_bits(hidden) for key, hidden in self.hidden().items()}

    @staticmethod
    def adapted(state: State, stored: State) -> State:
        return {
            key: tensor.masked_fill(from_bits(stored[key], tensor.shape), 0) if key in stored else tensor
            for key, tensor in state.items()
        }

    @staticmethod
    def masked_weights(stored: State) -> dict[str, int]:
        return {key: count_bits(bits) for key, bits in stored.items()}

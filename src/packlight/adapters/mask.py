"""Learnt binary masks: a task switches off some of the weights that it may not train (Piggyback, CPG)."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from packlight.networks.state import NeverHalf, State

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


class MaskScores(NeverHalf):
    """A real score for each prunable weight. The task in training runs on those that score 0 or more."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.keys = list(weights)
        self.scores = nn.ParameterList(
            torch.full(weight.shape, _OUT_OF_REACH, dtype=torch.float32) for weight in weights.values()
        )

    def layers(self) -> Iterable[tuple[str, Tensor]]:
        return zip(self.keys, self.scores, strict=True)

    @torch.no_grad()
    def reset(self, weights: Mapping[str, Tensor], maskable: Mapping[str, Tensor]) -> None:
        """Start a task, with every weight switched on."""
        for key, scores in self.layers():
            scores.copy_(initial_scores(weights[key], maskable[key].to(scores.device)))

    def hidden(self) -> State:
        """On the CPU, the boolean map of what is switched off, for each layer in which anything is."""
        maps = {key: (scores < 0).cpu() for key, scores in self.layers()}
        return {key: hidden for key, hidden in maps.items() if hidden.any()}


class MaskedBackbone(nn.Module):
    """Runs a backbone under its masks. The backbone's own weights stay as they are."""

    def __init__(self, backbone: nn.Module, masks: MaskScores) -> None:
        super().__init__()
        self.backbone, self.masks = backbone, masks
        # Each place once. functional_call's own tying fails to restore a layer that has two names.
        keys = {id(backbone.get_parameter(key)): key for key in masks.keys}
        self._places = {
            place: keys[id(weight)]
            for prefix, layer in backbone.named_modules()
            for place, weight in layer.named_parameters(prefix, recurse=False, remove_duplicate=False)
            if id(weight) in keys
        }

    def forward(self, images: Tensor) -> Any:
        weights = {key: masked(self.backbone.get_parameter(key), s) for key, s in self.masks.layers()}
        placed = {place: weights[key] for place, key in self._places.items()}
        return functional_call(self.backbone, placed, (images,), tie_weights=False)

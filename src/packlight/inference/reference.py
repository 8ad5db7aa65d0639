"""The reference features: what all tasks of a pack describe their classes in.

A network's last features are specialised to what it was trained on. With those of an earlier layer beside
them, classes that it never saw are told apart better.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_TRIAL_IMAGES = 3


class Reference:
    """`features` runs the backbone on standardised images, like `example`, and gives N x F."""

    def __init__(self, backbone: nn.Module, features: Callable[[Tensor], Tensor], example: Tensor) -> None:
        self._features = features
        layers = [layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
        last, inputs = self._watching(layers, example.new_zeros(_TRIAL_IMAGES, *example.shape[1:]))
        late = list(inputs.items())[3 * len(inputs) // 4 :]
        fitting = (layer for layer, own in late if len(own) == len(last) and own.shape[1] <= last.shape[1])
        self._layers = [*fitting][:1]

    def __call__(self, images: Tensor) -> Tensor:
        """The last features and that layer's input, each of unit length."""
        last, inputs = self._watching(self._layers, images)
        return torch.cat([F.normalize(own.float(), dim=1) for own in (last, *inputs.values())], dim=1)

    def _watching(
        self, layers: Sequence[nn.Module], images: Tensor
    ) -> tuple[Tensor, dict[nn.Module, Tensor]]:
        """A pass, and in running order the first input of each of these layers, averaged over positions."""
        inputs: dict[nn.Module, Tensor] = {}

        def keep(layer: nn.Module, given: tuple[Tensor, ...]) -> None:
            if given and given[0].ndim > 1 and layer not in inputs:
                own = given[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else given[0]
                inputs[layer] = own.float().reshape(len(own), -1, own.shape[-1]).mean(1)

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(keep))
            return self._features(images), inputs

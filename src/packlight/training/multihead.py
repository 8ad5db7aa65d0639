"""The live network of a run, as callbacks get it."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from packlight.networks.classifier import Pool, Shape, Standardise
from packlight.networks.state import evaluating, state_of
from packlight.norm.freeze import layers_with_statistics


@dataclass(frozen=True)
class Multihead:
    """A backbone with a head for each task. The module owns these layers, and this only points to them."""

    standardise: Standardise
    backbone: nn.Module
    heads: dict[str, nn.Module]
    image_size: int
    frozen: frozenset[str]  # The keys of the backbone's tensors that never change.

    @property
    def device(self) -> torch.device:
        return self.standardise.mean.device

    def frozen_tensors(self) -> list[Tensor]:
        return [tensor for key, tensor in state_of(self.backbone).items() if key in self.frozen]

    def frozen_norms(self) -> list[nn.Module]:
        """The layers whose running statistics are among those."""
        frozen = set(map(id, self.frozen_tensors()))
        return [layer for layer in layers_with_statistics(self.backbone) if id(layer.running_var) in frozen]

    def blank_images(self, count: int, shape: Shape | None = None) -> Tensor:
        """An input for a trial pass through the backbone."""
        return self.standardise.mean.new_zeros(count, 3, *shape or (self.image_size, self.image_size))

    def logits(self, images: Tensor, task: str) -> Tensor:
        """One pass through the bare backbone and a head, in the mode that they are in."""
        return self.heads[task](Pool()(self.backbone(self.standardise(images))))

    def features(self, batches: Iterable[Tensor]) -> Tensor:
        """What the backbone, in eval mode, makes of batches of float RGB in [0, 1]."""
        with evaluating(self.backbone):
            return torch.cat([Pool()(self.backbone(self.standardise(batch))) for batch in batches])

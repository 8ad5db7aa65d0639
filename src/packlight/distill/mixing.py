"""Mixed images: mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019), the same at any image size."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Mix = Literal["none", "mixup", "cutmix"]


class Mixer(NamedTuple):
    """Gives each image a `share` of the one before it: everywhere, or as a box at `place` from 0 to 1."""

    share: float
    place: tuple[float, float] | None = None

    @classmethod
    def drawn(cls, kind: Mix) -> "Mixer | None":
        if kind == "none":
            return None
        share, down, across = torch.rand(3).tolist()
        return cls(share, (down, across) if kind == "cutmix" else None)

    def __call__(self, images: Tensor) -> Tensor:
        other = images.roll(1, 0)
        if self.place is None:
            return images.lerp(other, self.share)
        side = math.sqrt(self.share)
        rows, columns = (
            slice(round(at * (1 - side) * length), round((at * (1 - side) + side) * length))
            for at, length in zip(self.place, images.shape[-2:], strict=True)
        )
        mixed = images.clone()
        mixed[..., rows, columns] = other[..., rows, columns]
        return mixed

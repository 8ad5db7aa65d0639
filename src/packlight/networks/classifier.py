"""What surrounds a backbone to make it the classifier of one task."""

import math
from collections import OrderedDict
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_UNSAID_AT_DEFAULT = ("interpolation", "torchvision_crop", "follow_metadata", "bits", "shape")

Shape = tuple[int, int]  # Height and width.


@dataclass(frozen=True)
class Preprocess:
    """How an image becomes a network's input.

    It is scaled to a square of side `resize` (with `keep_aspect`, its central square is) by the Pillow filter
    `interpolation`. The central `size` pixels are kept. RGB in [0, 1] is standardised by `mean` and `std`.

    With a `shape`, the task's network takes the image scaled to that. The square then only finds the task.

    With `follow_metadata`, a file's colour profile, declared depth and WhiteIsZero apply. A 16-bit image that
    declares no depth then has `bits`, or with None the depth of its own values. Without `follow_metadata`,
    as in tasks of formats before 5, every 16-bit image is scaled from 65,535.
    """

    size: int
    resize: int
    keep_aspect: bool = False
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    interpolation: str = "bilinear"
    torchvision_crop: bool = False  # With `keep_aspect`: round as torchvision's Resize and CenterCrop do.
    follow_metadata: bool = False
    bits: int | None = None
    shape: Shape | None = None

    @property
    def input_shape(self) -> Shape:
        """Of the images that the task's network takes."""
        return self.shape or (self.size, self.size)

    @property
    def scaled_shape(self) -> Shape:
        """Of a decoded image, before it is cropped."""
        return self.shape or (self.resize, self.resize)

    @property
    def square(self) -> "Preprocess":
        """The view that finds the task. Tasks of any shape share it, and so share a pass."""
        return replace(self, shape=None) if self.shape else self

    @property
    def image_bytes(self) -> int:
        """Of one decoded image, before it is cropped."""
        return math.prod(self.scaled_shape) * 3

    def at(self, size: int) -> "Preprocess":
        """The same view of an image, with this many pixels."""
        height, width, resize = (round(side * size / self.size) for side in (*self.input_shape, self.resize))
        return replace(self, size=size, resize=resize, shape=self.shape and (height, width))

    def to_dict(self) -> dict[str, Any]:
        """As packs and checkpoints hold it. Later fields go unsaid at their defaults, so old seals hold."""
        unsaid = [key for key in _UNSAID_AT_DEFAULT if getattr(self, key) == getattr(Preprocess, key)]
        return {key: value for key, value in asdict(self).items() if key not in unsaid}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Preprocess":
        tuples: dict[str, Any] = {key: tuple(own) for key, own in fields.items() if isinstance(own, list)}
        return cls(**fields | tuples)


class Standardise(nn.Module):
    """Float RGB in [0, 1] to what the backbone expects, in the backbone's dtype."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(1, 3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).to(self.mean.dtype)


class Pool(nn.Module):
    """Whatever a backbone returns (vectors, tokens, maps, or a tuple that starts with one) to N x F."""

    def forward(self, output: Tensor | tuple[Tensor, ...]) -> Tensor:
        features = output if isinstance(output, Tensor) else output[0]
        if features.ndim == 2:
            return features
        return features.mean(1) if features.ndim == 3 else features.flatten(2).mean(2)


def classifier(standardise: Standardise, backbone: nn.Module, head: nn.Module) -> nn.Sequential:
    """Float RGB in [0, 1], N x 3 x height x width, to logits. The parts are shared, not copied."""
    return nn.Sequential(OrderedDict(standardise=standardise, backbone=backbone, pool=Pool(), head=head))


def as_floats(pixels: Tensor) -> Tensor:
    """uint8 N x H x W x 3 to float N x 3 x H x W in [0, 1]. The result is channels-last in memory."""
    return pixels.permute(0, 3, 1, 2).float().div_(255)

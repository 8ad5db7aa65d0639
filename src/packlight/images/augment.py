"""Augmentation. Every image of a batch gets its own random parameters."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from packlight.devices import sent
from packlight.networks.classifier import Preprocess, Shape, as_floats


def centre_crop(pixels: Tensor, way: Preprocess) -> Tensor:
    """The centres of scaled images, N x H x W x 3, in the shape that the network takes."""
    height, width = way.input_shape
    top, left = (pixels.shape[1] - height) // 2, (pixels.shape[2] - width) // 2
    return pixels[:, top : top + height, left : left + width].contiguous()


def as_batch(images: Sequence[np.ndarray], way: Preprocess) -> Tensor:
    """Scaled uint8 images as a network takes them: their centres, N x 3 x H x W, in [0, 1]."""
    return as_floats(centre_crop(torch.from_numpy(np.stack(images)), way))


def random_crop(
    pixels: Tensor, way: Preprocess, generator: torch.Generator, like: Preprocess | None = None, part: int = 8
) -> Tensor:
    """A random window of each image. One with no room to spare is first mirrored out by this `part` of it.

    With `like`, it is the window that the same images would get at that other size.
    """
    count, like = len(pixels), like or way
    axes = zip(way.scaled_shape, way.input_shape, like.scaled_shape, like.input_shape, strict=True)
    rows, columns = (_window(count, *axis, part, generator) for axis in axes)
    rows = (torch.arange(count)[:, None] * pixels.shape[1] + rows) * pixels.shape[2]
    flat = sent(rows, pixels.device)[:, :, None] + sent(columns, pixels.device)[:, None, :]
    return pixels.reshape(-1, 3).index_select(0, flat.view(-1)).view(count, *way.input_shape, 3)


def _window(
    count: int, side: int, size: int, drawn_side: int, drawn_size: int, part: int, generator: torch.Generator
) -> Tensor:
    """For each image, `size` places along an axis of `side`."""
    padding = drawn_size // part if drawn_side == drawn_size else 0
    starts = torch.randint(-padding, drawn_side - drawn_size + padding + 1, (count, 1), generator=generator)
    starts = (starts * size + drawn_size // 2) // drawn_size
    return (side - 1) - ((side - 1) - (starts + torch.arange(size)).abs()).abs()


def random_flip(pixels: Tensor, generator: torch.Generator) -> Tensor:
    """Mirror each image left to right with probability one half."""
    chosen = sent((torch.rand(len(pixels), generator=generator) < 0.5).nonzero()[:, 0], pixels.device)
    return pixels.index_copy(0, chosen, pixels.index_select(0, chosen).flip(2))


def random_resized_crop(
    image: Image.Image, shape: Shape, generator: torch.Generator, method: Image.Resampling
) -> np.ndarray:
    """A window of 8% to 100% of the area and 3/4 to 4/3 times the aspect of `shape`, scaled to that."""
    for area, aspect, across, down in torch.rand(10, 4, generator=generator).tolist():
        side = math.sqrt((0.08 + 0.92 * area) * image.width * image.height)
        stretch = (4 / 3) ** (aspect - 0.5) * math.sqrt(shape[1] / shape[0])
        width, height = side * stretch, side / stretch
        if width <= image.width and height <= image.height:
            left, top = across * (image.width - width), down * (image.height - height)
            box = (left, top, left + width, top + height)
            return np.asarray(image.resize(shape[::-1], method, box))
    return np.asarray(image.resize(shape[::-1], method))

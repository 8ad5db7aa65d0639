"""Augmentation. Every image of a batch gets its own random parameters."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from packlight.devices import sent
from packlight.networks.classifier import as_floats


def centre_crop(pixels: Tensor, size: int) -> Tensor:
    """The central `size` x `size` of square images, N x S x S x 3."""
    start = (pixels.shape[1] - size) // 2
    return pixels[:, start : start + size, start : start + size].contiguous()


def as_batch(images: Sequence[np.ndarray], size: int) -> Tensor:
    """Square uint8 images as a network takes them: their centres, N x 3 x size x size, in [0, 1]."""
    return as_floats(centre_crop(torch.from_numpy(np.stack(images)), size))


def random_crop(
    pixels: Tensor, size: int, generator: torch.Generator, like: tuple[int, int] | None = None
) -> Tensor:
    """A random window of each image. One with no room to spare is first padded by an eighth, by mirroring.

    With `like`, it is the window that the same images would get at that other side and size.
    """
    count, side = pixels.shape[:2]
    drawn_side, drawn_size = like or (side, size)
    padding = drawn_size // 8 if drawn_side == drawn_size else 0
    last = drawn_side - drawn_size + padding
    starts = torch.randint(-padding, last + 1, (2, count, 1), generator=generator)
    starts = (starts * size + drawn_size // 2) // drawn_size
    places = (side - 1) - ((side - 1) - (starts + torch.arange(size)).abs()).abs()
    places[0] = (torch.arange(count)[:, None] * side + places[0]) * side
    rows, columns = sent(places, pixels.device)
    flat = rows[:, :, None] + columns[:, None, :]
    return pixels.reshape(-1, 3).index_select(0, flat.view(-1)).view(count, size, size, 3)


def random_flip(pixels: Tensor, generator: torch.Generator) -> Tensor:
    """Mirror each image left to right with probability one half."""
    chosen = sent((torch.rand(len(pixels), generator=generator) < 0.5).nonzero()[:, 0], pixels.device)
    return pixels.index_copy(0, chosen, pixels.index_select(0, chosen).flip(2))


def random_resized_crop(
    image: Image.Image, size: int, generator: torch.Generator, method: Image.Resampling
) -> np.ndarray:
    """A window of 8% to 100% of the area and an aspect of 3:4 to 4:3, scaled to `size` x `size`."""
    for area, aspect, across, down in torch.rand(10, 4, generator=generator).tolist():
        side = math.sqrt((0.08 + 0.92 * area) * image.width * image.height)
        stretch = (4 / 3) ** (aspect - 0.5)
        width, height = side * stretch, side / stretch
        if width <= image.width and height <= image.height:
            left, top = across * (image.width - width), down * (image.height - height)
            box = (left, top, left + width, top + height)
            return np.asarray(image.resize((size, size), method, box))
    return np.asarray(image.resize((size, size), method))

"""Pillow's scaling as matrix products, for a graph that takes images of any size."""

import torch
from torch import Tensor

from packlight.errors import require
from packlight.networks.classifier import Preprocess


def _bilinear(gap: Tensor) -> Tensor:
    return (1 - gap).clamp(min=0)


def _bicubic(gap: Tensor) -> Tensor:
    """Keys's kernel, with a = -0.5."""
    near, far = 1 + gap * gap * (1.5 * gap - 2.5), -0.5 * (gap - 1) * (gap - 2) ** 2
    return torch.where(gap < 1, near, far * (gap < 2))


_KERNELS = {"bilinear": _bilinear, "bicubic": _bicubic}


def require_kernel(way: Preprocess) -> None:
    require(way.interpolation in _KERNELS, f"the filter {way.interpolation!r} cannot be put in a graph.")


def resampled(image: Tensor, way: Preprocess) -> Tensor:
    """From uint8 H x W x 3 to the 1 x 3 x height x width floats that `scaled` and `as_batch` give."""
    centres = [torch.arange(side, dtype=torch.float32) + 0.5 for side in image.shape[:2]]
    sides = torch.stack([own[-1] + 0.5 for own in centres])
    pixels, (starts, steps) = image.permute(2, 0, 1).float(), _grid(sides, way)
    for axis in (1, 0):  # Across, then down, and to 8 bits after each, as Pillow does for most images.
        wanted = starts[axis] + steps[axis] * (torch.arange(way.input_shape[axis]) + 0.5)
        weights = _KERNELS[way.interpolation](
            (centres[axis][:, None] - wanted).abs() / steps[axis].clamp(min=1)
        )
        pixels = (pixels @ (weights / weights.sum(0)) + 0.5).floor().clamp(0, 255).transpose(1, 2)
    return pixels[None] / 255


def _grid(sides: Tensor, way: Preprocess) -> tuple[Tensor, Tensor]:
    """Along each axis, where the input begins in the image, and how many of its pixels make one."""
    scaled, kept = (torch.tensor(own, dtype=torch.float32) for own in (way.scaled_shape, way.input_shape))
    if way.torchvision_crop:
        scaled = (way.resize * sides / sides.min()).floor()
        return ((scaled - kept) / 2).round() * sides / scaled, sides / scaled
    steps = (sides / scaled).min().expand(2) if way.keep_aspect else sides / scaled
    return (sides - steps * scaled) / 2 + steps * ((scaled - kept) / 2).floor(), steps

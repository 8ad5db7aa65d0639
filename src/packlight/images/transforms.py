"""A user's own transforms as augmentation, such as torchvision's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from packlight.errors import PacklightError, require
from packlight.images.augment import centre_crop
from packlight.images.decoding import as_pixels, filter_of
from packlight.networks.classifier import Preprocess, as_floats
from packlight.seeds import generator, seeded_everywhere

_TRIALS = 16  # A transform that acts only now and then may fail only then.
_MOST_OUTSIDE = 0.3  # Noise and erasing put some values outside 0 to 1. Normalize puts half.


@dataclass(frozen=True)
class Transforms:
    """They get one image at a time: a PIL image, or if they take none, floats in [0, 1], 3 x H x W."""

    steps: Sequence[Callable[[Any], Any]]
    way: Preprocess
    on_tensors: bool = False

    @classmethod
    def tried(cls, steps: Sequence[Callable[[Any], Any]], way: Preprocess) -> "Transforms":
        shape = (_TRIALS, *way.scaled_shape, 3)
        pixels, errors = torch.randint(256, shape, dtype=torch.uint8, generator=generator("trial")), []
        for transforms in (cls(steps, way), cls(steps, way, on_tensors=True)):
            try:
                outputs = transforms._outputs(pixels, ("trial",))
                transforms._batch(outputs)
            except Exception as error:  # Other people's code.
                errors.append(error)
                continue
            outside = [((one < 0) | (one > 1)).float().mean() for one in outputs if _is_float(one)]
            require(
                sum(outside) <= _MOST_OUTSIDE * len(outputs),
                "`augment` must keep values from 0 to 1, without Normalize: packlight standardises "
                "them itself.",
            )
            return transforms
        raise PacklightError(f"`augment` fails on {shape[1]} x {shape[2]} pixels: {errors[0]}") from errors[0]

    def __call__(self, pixels: Tensor, key: tuple[object, ...]) -> Tensor:
        """uint8 N x H x W x 3, to the shape of the input. What is drawn depends on `key` alone."""
        return self._batch(self._outputs(pixels.cpu(), key)).to(pixels.device)

    def _outputs(self, pixels: Tensor, key: tuple[object, ...]) -> list[Any]:
        given = as_floats(pixels) if self.on_tensors else map(Image.fromarray, pixels.numpy())
        with seeded_everywhere(*key, "transforms"):
            return [reduce(lambda image, step: step(image), self.steps, image) for image in given]

    def _batch(self, outputs: list[Any]) -> Tensor:
        images, way = [], self.way
        for output in outputs:
            pixels = as_pixels(output.clamp(0, 1) if _is_float(output) else output)
            if pixels.shape[:2] != way.scaled_shape:
                pixels = np.asarray(Image.fromarray(pixels).resize(way.input_shape[::-1], filter_of(way)))
            images.append(centre_crop(torch.tensor(pixels)[None], way))
        return torch.cat(images)


def _is_float(image: Any) -> bool:
    return isinstance(image, Tensor) and image.is_floating_point()

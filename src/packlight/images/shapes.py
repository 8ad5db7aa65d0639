"""The height and width of a task's input, where a square would squeeze its images too much."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from PIL import ExifTags, Image

from packlight.errors import PacklightError
from packlight.images.decoding import Item, Region, UnreadableImageError, opened
from packlight.networks.backbones import Backbone, trial_pass
from packlight.networks.classifier import Preprocess
from packlight.networks.patches import whole_patches

_SAMPLED = 100
_MOST_DOUBLINGS = 4  # Sides relate as a power of two, up to 16, so that a pack has few shapes to batch.


def with_shape(way: Preprocess, shape: Sequence[int], backbone: Backbone) -> Preprocess:
    """`way` with this height and width, in whole patches. An error says if the backbone cannot take it."""
    height, width = (whole_patches(length, backbone.network) for length in shape)
    if height == width == way.size:
        return replace(way, shape=None)
    features = trial_pass(backbone.spec, backbone.network, (height, width)).shape[1]
    if features != backbone.features:
        raise PacklightError(f"backbone {backbone.spec.name!r} takes only squares. Give one image_size.")
    return replace(way, shape=(height, width))


def following_images(way: Preprocess, items: np.ndarray, backbone: Backbone) -> Preprocess:
    """`way` in the shape of these images, at about as many pixels, as far as the backbone takes it.

    It stays square unless three quarters of them are at least twice as wide as high, or as high as wide.
    """
    aspects = [aspect for item in items[:: math.ceil(len(items) / _SAMPLED)] if (aspect := _aspect(item))]
    low, middle, high = np.quantile(np.log2(aspects or [1]), [0.25, 0.5, 0.75])
    most = min(round(abs(middle)), _MOST_DOUBLINGS) if low >= 1 or high <= -1 else 0
    for doublings in range(most, 0, -1):
        stretch = 2 ** math.copysign(doublings / 2, middle)
        with suppress(PacklightError):
            return with_shape(way, (round(way.size / stretch), round(way.size * stretch)), backbone)
    return way


def _aspect(item: Item) -> float | None:
    """Width over height, once it is upright. Only a file's header is read."""
    with suppress(UnreadableImageError), opened(item, follow_metadata=False) as (image, _):
        left, top, right, bottom = item.box if isinstance(item, Region) else (0, 0, *image.size)
        aspect = max(right - left, 1) / max(bottom - top, 1)
        exif = Image.Image.getexif(image)  # A PNG's own method would decode it, to look behind its pixels.
        # Pillow gives a TIFF's size upright already.
        turned = image.format != "TIFF" and exif.get(ExifTags.Base.Orientation, 1) in range(5, 9)
        return 1 / aspect if turned else aspect
    return None

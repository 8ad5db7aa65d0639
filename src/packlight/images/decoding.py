"""One image, from a file or an array, to the pixels that a task takes."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pi_heif import register_heif_opener
from PIL import Image, ImageOps, UnidentifiedImageError

from packlight.errors import PacklightError, require
from packlight.images.arrays import Held, as_image
from packlight.networks.classifier import Preprocess

register_heif_opener()
Image.init()
# Pillow hands EPS to another program, and knows the others by their headers without decoding them.
FORMATS = tuple(name for name in Image.ID if name not in ("EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"))
_WITH_SIGNATURE = tuple(name for name in FORMATS if Image.OPEN[name][1])
MAX_PIXELS = 120_000_000
_LEAST_DRAFT = 256


class UnreadableImageError(PacklightError):
    """A file that should be an image and cannot be decoded."""


@dataclass(frozen=True)
class Region:
    """The part of an image file within a box: left, top, right and bottom, in stored pixels."""

    path: str
    box: tuple[float, float, float, float]

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        return self.path


class _Bytes(io.BytesIO):
    def __str__(self) -> str:
        return "the given bytes"


Item = str | Region | np.ndarray | _Bytes | Held
Given = str | os.PathLike[str] | bytes | Image.Image


def as_item(image: Given) -> Item:
    """What `open_image` takes, from what a caller has."""
    if isinstance(image, Image.Image):
        return as_pixels(image)
    require(
        isinstance(image, str | os.PathLike | bytes),
        f"an image is a path, a file's bytes or a PIL image, not {type(image).__name__}.",
    )
    return _Bytes(image) if isinstance(image, bytes) else os.fspath(image)


def as_pixels(image: Any) -> np.ndarray:
    """uint8 H x W x 3, upright, from a PIL image, an array, a tensor or the bytes of a file."""
    if isinstance(image, bytes):
        return np.asarray(open_image(_Bytes(image)))
    return np.asarray(_as_rgb(ImageOps.exif_transpose(as_image(image))))


def open_image(item: Item, side: int | None = None) -> Image.Image:
    """An upright 8-bit RGB image from a path or a uint8 array. The content decides the format.

    If it is going to be scaled to `side` pixels, a large JPEG is decoded at a half to an eighth of its size.
    """
    if isinstance(item, Held):
        item = as_pixels(item.read(item.index))
    if isinstance(item, np.ndarray):
        return Image.fromarray(item).convert("RGB")
    with _opened(item) as image:
        return _as_rgb(ImageOps.exif_transpose(_wanted_part(image, item, side)))


def pixel_count(item: Item) -> int:
    """Return an image's width times its height. Of a file, only the header is read."""
    if isinstance(item, Held | np.ndarray):
        return math.prod(open_image(item).size)
    with _opened(item) as image:
        return image.width * image.height


@contextmanager
def _opened(item: str | Region | _Bytes) -> Iterator[Image.Image]:
    """Read a file's header. Any failure, here or while it is decoded, becomes an `UnreadableImageError`."""
    try:
        with Image.open(item, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
            return
    except Image.DecompressionBombError:
        reason = f"it has more than the limit of {MAX_PIXELS:,} pixels"
    except UnidentifiedImageError:
        reason = "it is not a JPEG, a PNG or any other image that Pillow decodes"
    except Exception as error:  # Pillow's decoders raise many kinds on damaged data.
        reason = getattr(error, "strerror", None) or str(error)
    raise UnreadableImageError(f"cannot read {item}: {reason}")


def has_image_header(path: Path) -> bool:
    """Whether a file with an unfamiliar extension starts as an image does."""
    try:
        Image.open(path, formats=_WITH_SIGNATURE).close()
    except Image.DecompressionBombError:
        return True
    except Exception:  # Any decoder may stumble over a file that only starts like its own.
        return False
    return True


def square_pixels(item: Item, preprocess: Preprocess) -> np.ndarray:
    """uint8 `resize` x `resize` x 3: the image before it is cropped, at random or in the centre."""
    image, side = open_image(item, preprocess.resize), (preprocess.resize, preprocess.resize)
    if preprocess.torchvision_crop:
        return _around_centre_crop(image, preprocess)
    scale = ImageOps.fit if preprocess.keep_aspect else Image.Image.resize
    return np.asarray(scale(image, side, filter_of(preprocess)))


def _around_centre_crop(image: Image.Image, way: Preprocess) -> np.ndarray:
    """The square whose centre is torchvision's crop. A pixel's shift changes one label in twenty."""
    scaled = np.array([int(way.resize * side / min(image.size)) for side in image.size])
    starts = np.round((scaled - way.size) / 2).astype(int) - (way.resize - way.size) // 2
    ends = np.minimum(starts + way.resize, scaled)  # Only the window is scaled, however long the image is.
    box = np.concatenate([starts, ends]) * np.tile(image.size, 2) / np.tile(scaled, 2)
    window = image.resize(tuple((ends - starts).tolist()), filter_of(way), tuple(box.tolist()))
    lacking = [(0, way.resize - window.height), (0, way.resize - window.width), (0, 0)]
    return np.pad(np.asarray(window), lacking, "edge")


def filter_of(preprocess: Preprocess) -> Image.Resampling:
    return Image.Resampling[preprocess.interpolation.upper()]


def _wanted_part(image: Image.Image, item: Item, side: int | None) -> Image.Image:
    width, height = image.size
    left, top, right, bottom = item.box if isinstance(item, Region) else (0, 0, width, height)
    left, top, right, bottom = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
    if (shortest := min(right - left, bottom - top)) < 1:
        raise ValueError("its bounding box lies outside it")
    # Twice the side, so that the task's own filter still decides the result.
    if side and (scale := max(2 * side, _LEAST_DRAFT) / shortest) < 1:
        image.draft(None, (math.ceil(width * scale), math.ceil(height * scale)))
    if not isinstance(item, Region):
        return image
    across, down = image.width / width, image.height / height
    return image.crop((left * across, top * down, right * across, bottom * down))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16") or image.mode in ("I", "F"):
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
            raise ValueError("its 32-bit pixels have no fixed range; save it with 8 or 16 bits")
        image = Image.fromarray((values >> 8).astype(np.uint8))  # `convert` would saturate at 255.
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")

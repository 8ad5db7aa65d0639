"""One image, from a file or an array, to the pixels that a task takes."""

import io
import math
import os
import stat
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from pi_heif import register_heif_opener
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from packlight.errors import PacklightError, require
from packlight.images.arrays import Held, as_array
from packlight.images.colour import as_rgb
from packlight.images.depth import (
    Box,
    DeepImage,
    TooDeepError,
    deep_array,
    deep_image,
    is_deep,
    is_deep_grey,
    strips,
)
from packlight.networks.classifier import Preprocess

register_heif_opener()
Image.init()
# Pillow hands EPS to another program, and knows the others by their headers without decoding them.
FORMATS = tuple(name for name in Image.ID if name not in ("EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"))
_WITH_SIGNATURE = tuple(name for name in FORMATS if Image.OPEN[name][1])
MAX_PIXELS, MAX_SIDE = 120_000_000, 100_000
_LARGE, _REDUCED = 25_000_000, 4_000_000  # Above the first count of pixels, an image shrinks to the second.
_LEAST_DRAFT = 256


class UnreadableImageError(PacklightError):
    """A file that should be an image and cannot be decoded."""


class OutOfRangeError(UnreadableImageError):
    """A sound image whose values exceed the depth of one task. Another task may take it."""


@dataclass(frozen=True)
class Region:
    """The part of an image file within a box: left, top, right and bottom, in stored pixels."""

    path: str
    box: tuple[float, float, float, float]

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        return self.path


Item = str | Region | np.ndarray | bytes | Held | Image.Image
Given = str | os.PathLike[str] | bytes | Image.Image


def as_item(image: Given) -> Item:
    """What `open_image` takes, from what a caller has."""
    require(
        isinstance(image, str | os.PathLike | bytes | Image.Image),
        f"an image is a path, a file's bytes or a PIL image, not {type(image).__name__}.",
    )
    return os.fspath(image) if isinstance(image, os.PathLike) else image


def as_pixels(image: Any) -> np.ndarray:
    """Return upright uint8 H x W x 3 for any image that Python holds, whatever its metadata says."""
    return np.asarray(open_image(image, preprocess=Preprocess(1, 1)))


def open_image(item: Item, side: int | None = None, preprocess: Preprocess | None = None) -> Image.Image:
    """Return an upright 8-bit RGB image. The content of a file decides its format.

    If it is going to be scaled to `side` pixels, a large image is reduced while it is decoded. Without a
    task's `preprocess`, it is decoded as for a new task of 8-bit images.
    """
    if isinstance(item, np.ndarray) and item.dtype == np.uint8 and as_array(item).shape[2:] != (4,):
        return Image.fromarray(as_array(item)).convert("RGB")  # A shortcut for arrays without transparency.
    follows = preprocess is None or preprocess.follow_metadata
    least = side and _least_side(side)
    with opened(item, follows) as (image, deep):
        box = _load(image, item, least)
        bits = deep.bits_for(preprocess.bits if preprocess else None) if deep and follows else 16
        profile = image.info.get("icc_profile") if follows else None
        width, height = box[2] - box[0], box[3] - box[1]
        factor = 1
        if least and width * height > _LARGE:
            factor = min(math.isqrt(width * height // _REDUCED), max(min(width, height) // least, 1))
        result = Image.new("RGB", (math.ceil(width / factor), math.ceil(height / factor)))
        for strip in strips(box, factor):  # Each conversion is a copy, so none is of the whole image.
            part = as_rgb(deep.eight_bits(strip, bits) if deep else image.crop(strip), profile)
            result.paste(part.reduce(factor) if factor > 1 else part, (0, (strip[1] - box[1]) // factor))
        if orientation := image.getexif().get(ExifTags.Base.Orientation):
            result.getexif()[ExifTags.Base.Orientation] = orientation
            ImageOps.exif_transpose(result, in_place=True)
        return result


def _least_side(side: int) -> int:
    return max(2 * side, _LEAST_DRAFT)  # Twice, so that the task's own filter decides the result.


def decoding_of(preprocess: Preprocess) -> Hashable:
    """Tasks for which this is equal get the same result from `open_image`."""
    return _least_side(preprocess.resize), preprocess.follow_metadata, preprocess.bits


@contextmanager
def opened(item: Item, follow_metadata: bool = True) -> Iterator[tuple[Image.Image, DeepImage | None]]:
    """Open an image, with its 16-bit samples if it has any. Its pixels are decoded when they are used.

    Any failure, here or in the body, becomes an `UnreadableImageError`.
    """
    source = _source(item.read(item.index) if isinstance(item, Held) else item)
    kind = UnreadableImageError
    try:
        with ExitStack() as stack:
            file, deep = None, None
            if isinstance(source, np.ndarray):
                deep = deep_array(source) if source.dtype == np.uint16 else None
                image = deep.image if deep else Image.fromarray(source)
            elif isinstance(source, Image.Image):
                image = source
            else:
                # Given a path, Pillow maps the file into memory, and scrambles a TIFF that is turned.
                file = stack.enter_context(_binary(source))
                image = stack.enter_context(Image.open(file, formats=FORMATS))
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                if max(image.size) > MAX_SIDE:
                    raise ValueError(f"one side is longer than the limit of {MAX_SIDE:,} pixels")
            if follow_metadata:
                yield image, deep or deep_image(image, file)
            else:
                yield image, DeepImage(image) if is_deep_grey(image) else None
            return
    except Image.DecompressionBombError:
        reason = f"it has more than the limit of {MAX_PIXELS:,} pixels"
    except UnidentifiedImageError:
        reason = "it is not a JPEG, a PNG or any other image that Pillow decodes"
    except TooDeepError as error:
        kind, reason = OutOfRangeError, str(error)
    except Exception as error:  # Pillow's decoders raise many kinds on damaged data.
        reason = getattr(error, "strerror", None) or str(error)
    given = "the given bytes" if isinstance(item, bytes) else "the given image"
    raise kind(f"cannot read {item if isinstance(item, str | os.PathLike | Held) else given}: {reason}")


def _source(given: Any) -> str | os.PathLike[str] | bytes | np.ndarray | Image.Image:
    """A PIL image that is still undecoded is read from its file, if Pillow alone might lose something."""
    is_undecoded = isinstance(given, ImageFile.ImageFile) and given.tile and given.fp and not given.tell()
    if is_undecoded and (given.format == "TIFF" or is_deep(given)):
        given.fp.seek(0)
        return os.fsdecode(given.filename) or given.fp.read()
    return given if isinstance(given, str | os.PathLike | bytes | Image.Image) else as_array(given)


def _binary(source: str | os.PathLike[str] | bytes) -> IO[bytes]:
    """Open bytes or a regular file. Reading a pipe or a device could wait for ever."""
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if not stat.S_ISREG(Path(source).stat().st_mode):
        raise ValueError("it is a folder, a pipe or a device, and not a file")
    return Path(source).open("rb")


def has_image_header(path: Path) -> bool:
    """Whether a file with an unfamiliar extension starts as an image does."""
    try:
        with _binary(path) as file:
            Image.open(file, formats=_WITH_SIGNATURE)
    except Image.DecompressionBombError:
        return True
    except Exception:  # Any decoder may stumble over a file that only starts like its own.
        return False
    return True


def scaled_pixels(item: Item, preprocess: Preprocess) -> np.ndarray:
    """uint8 H x W x 3: the image before it is cropped, at random or in the centre."""
    return scaled(open_image(item, preprocess.resize, preprocess), preprocess)


def scaled(image: Image.Image, preprocess: Preprocess) -> np.ndarray:
    """`scaled_pixels` of an image that `open_image` has decoded."""
    if preprocess.torchvision_crop:
        return _around_centre_crop(image, preprocess)
    scale = ImageOps.fit if preprocess.keep_aspect else Image.Image.resize
    return np.asarray(scale(image, preprocess.scaled_shape[::-1], filter_of(preprocess)))


def _around_centre_crop(image: Image.Image, way: Preprocess) -> np.ndarray:
    """The square whose centre is torchvision's crop. A pixel's shift changes one label in twenty."""
    sides = np.array([int(way.resize * side / min(image.size)) for side in image.size])
    starts = np.round((sides - way.size) / 2).astype(int) - (way.resize - way.size) // 2
    ends = np.minimum(starts + way.resize, sides)  # Only the window is scaled, however long the image is.
    box = np.concatenate([starts, ends]) * np.tile(image.size, 2) / np.tile(sides, 2)
    window = image.resize(tuple((ends - starts).tolist()), filter_of(way), tuple(box.tolist()))
    lacking = [(0, way.resize - window.height), (0, way.resize - window.width), (0, 0)]
    return np.pad(np.asarray(window), lacking, "edge")


def filter_of(preprocess: Preprocess) -> Image.Resampling:
    return Image.Resampling[preprocess.interpolation.upper()]


def _load(image: Image.Image, item: Item, least: int | None) -> Box:
    """Decode an image, a JPEG file at a size down to `least`, and return the part of it that is wanted."""
    width, height = image.size
    left, top, right, bottom = item.box if isinstance(item, Region) else (0, 0, width, height)
    left, top, right, bottom = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
    if (shortest := min(right - left, bottom - top)) < 1:
        raise ValueError("its bounding box lies outside it")
    if least and (scale := least / shortest) < 1 and not isinstance(item, Held | Image.Image):
        image.draft(None, (math.ceil(width * scale), math.ceil(height * scale)))
    image.load()
    across, down = image.width / width, image.height / height
    return round(left * across), round(top * down), round(right * across), round(bottom * down)

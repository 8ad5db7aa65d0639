"""Images with more than 8 bits a sample: reading all of their bits, and scaling them to 8."""

import struct
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

Box = tuple[int, int, int, int]
_DEPTHS = (8, 10, 12, 14, 16)
_STRIP_PIXELS = 2**20
_HOT_PIXELS = 16  # This many, or a thousandth of a small image, may exceed the depth. They become white.


class TooDeepError(ValueError):
    """An image has values above the depth of the task that it is given to."""


def strips(box: Box, multiple: int = 1) -> Iterator[Box]:
    """Divide a box into strips of about a million pixels, whose heights are multiples of `multiple`."""
    left, top, right, bottom = box
    rows = max(_STRIP_PIXELS // (right - left) // multiple, 1) * multiple
    return ((left, start, right, min(start + rows, bottom)) for start in range(top, bottom, rows))


@dataclass(frozen=True)
class DeepImage:
    """A 16-bit image. Pillow has no such colour mode, so a colour `image` has only the high bytes."""

    image: Image.Image
    low_bytes: Callable[[Box], np.ndarray] | None = None
    stated_bits: int | None = None  # What the file's header says.
    stretched: bool = False  # Whether the format asks that those bits be stretched over all 16.
    white_is_zero: bool = False

    def samples(self, box: Box) -> np.ndarray:
        """Return uint16 H x W x C."""
        values = np.atleast_3d(np.asarray(self.image.crop(box)))
        if self.low_bytes:
            return values.astype(np.uint16) << 8 | self.low_bytes(box)
        if self.image.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
            raise ValueError("its 32-bit pixels have no fixed range; save it with 8 or 16 bits")
        return values.astype(np.uint16)

    def eight_bits(self, box: Box, bits: int) -> Image.Image:
        """Return a part of the image, with 2 ** `bits` - 1 as full brightness."""
        shifts = [bits - 8] * len(self.image.getbands())
        if self.image.mode == "RGBA":  # Opaque may be 65,535 whatever the depth of the colours is.
            shifts[3] = max(bits, _depth_of(int(self._counts[1].nonzero()[0][-1]))) - 8
        values = np.minimum(self.samples(box) >> np.array(shifts, np.uint16), 255).astype(np.uint8)
        values = ~values if self.white_is_zero else values
        mode = self.image.mode if self.low_bytes else "L"
        return Image.frombytes(mode, values.shape[1::-1], values.tobytes())

    def bits_for(self, task_bits: int | None) -> int:
        """Return the depth to scale from: the file's, or else the task's, or else that of the values."""
        if self.declared_bits or task_bits is None:
            return self.declared_bits or self.apparent_bits
        if self._peak >> task_bits:
            raise TooDeepError(
                f"it has values up to {self._peak:,}, and the task's images had {task_bits} bits, up to "
                f"{2**task_bits - 1:,}. Save it on their scale or with 8 bits, or train with such images"
            )
        return task_bits

    @property
    def declared_bits(self) -> int | None:
        """The depth according to the header, unless the values contradict it."""
        if self.stated_bits is None:
            return None
        fits = not self._peak >> self.stated_bits
        if not self.stretched:
            return self.stated_bits if fits else None
        # Some writers do not stretch. Stretching would have left the low bits of such small values empty.
        return self.stated_bits if fits and (self._levels % 2 ** (16 - self.stated_bits) > 1).any() else 16

    @property
    def apparent_bits(self) -> int:
        """The least usual depth that holds the values. An 8-bit image that was stretched to 16 has 16."""
        was_stretched = len(self._levels) > 2 and not all((self._levels % step).any() for step in (256, 257))
        return 16 if was_stretched else _depth_of(self._peak)

    @cached_property
    def _counts(self) -> np.ndarray:
        """How often each value occurs, in the colours and in the alpha channel."""
        counts, colours = np.zeros((2, 2**16), np.int64), 3 if self.image.mode == "RGBA" else 4
        for box in strips((0, 0, *self.image.size)):
            for own, values in zip(counts, np.dsplit(self.samples(box), [colours]), strict=True):
                own += np.bincount(values.ravel(), minlength=len(own))
        return counts

    @cached_property
    def _levels(self) -> np.ndarray:
        return self._counts[0].nonzero()[0]

    @cached_property
    def _peak(self) -> int:
        """The highest value, apart from a sensor's few hot pixels."""
        below = self._counts[0, self._levels].cumsum()
        return int(self._levels[below.searchsorted(below[-1] - min(below[-1] // 1000, _HOT_PIXELS))])


def _depth_of(peak: int) -> int:
    return next(bits for bits in _DEPTHS if not peak >> bits)


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or image.mode in ("I", "F")


def deep_array(values: np.ndarray) -> DeepImage:
    """Wrap uint16 H x W or H x W x C."""
    if values.ndim == 2:
        return DeepImage(Image.fromarray(values))
    high, low = (Image.fromarray(part.astype(np.uint8)) for part in (values >> 8, values))
    return DeepImage(high, lambda box: np.asarray(low.crop(box)))


def deep_image(image: Image.Image, file: IO[bytes] | None) -> DeepImage | None:
    """Return None for an 8-bit image. With the `file` that it has just been opened from, no bit is lost."""
    if not (is_deep(image) if file else is_deep_grey(image)):
        return None
    tags = getattr(image, "tag_v2", {})
    stated = _png_bits(file) if file and image.format == "PNG" else _tiff_bits(tags)
    if file and image.format == "PPM" and _maxval(image) != 0xFFFF:
        stated = 16  # Pillow scales from the header's maximum.
    low_bytes = _split_bytes(image, Image.open(file), tags) if file and not is_deep_grey(image) else None
    white_is_zero = tags.get(Tag.PhotometricInterpretation) == 0
    return DeepImage(image, low_bytes, stated, image.format == "PNG", white_is_zero)


def is_deep(image: Any) -> bool:
    """Whether a file that is open, and not yet decoded, has 16-bit samples that can be read."""
    if is_deep_grey(image):
        return True
    if image.format == "PNG":
        return any(";16" in tile.args for tile in image.tile)
    if image.format == "PPM":
        return image.tile[0].codec_name == "ppm" and _maxval(image) == 0xFFFF
    return 16 in getattr(image, "tag_v2", {}).get(Tag.BitsPerSample, ())


def _split_bytes(high: Any, low: Any, tags: Any) -> Callable[[Box], np.ndarray]:
    """Return a reader of the low bytes of a colour file. Pillow is told the opposite byte order for it."""
    if high.format == "PPM":
        high.tile = [high.tile[0]._replace(codec_name="raw", args="RGB;16B")]
    elif tags.get(Tag.PlanarConfiguration) == 2 and high.tile[0].codec_name == "raw":
        order = ";16L" if tags.prefix == b"II" else ";16B"  # Pillow would read each plane as 8-bit.
        high.tile = [_with_raw_mode(tile, _raw_mode(tile) + order) for tile in high.tile]
    elif tags.get(Tag.PlanarConfiguration) == 2 or _raw_mode(high.tile[0]).startswith("RGBa"):
        # Pillow gives only the high bytes of these, which do for an image that uses all 16 bits.
        if max(top for _, top in high.getextrema()[:3]) < 64:
            raise ValueError(
                "it is nearly black without its low bits, which cannot be read from compressed colour planes "
                "or premultiplied colours; save it as a PNG"
            )
        return lambda box: np.asarray(high.crop(box))
    if _raw_mode(high.tile[0]) == "LA;16B":  # It has no opposite, so its four bytes are read as they lie.
        low.tile = [_with_raw_mode(high.tile[0], "RGBA")]
        return lambda box: np.asarray(low.crop(box))[..., [1, 1, 1, 3]]
    opposite = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    low.tile = [_with_raw_mode(t, _raw_mode(t)[:-1] + opposite[_raw_mode(t)[-1]]) for t in high.tile]
    return lambda box: np.asarray(low.crop(box))


def _raw_mode(tile: Any) -> str:
    return tile.args if isinstance(tile.args, str) else tile.args[0]


def _with_raw_mode(tile: Any, mode: str) -> Any:
    return tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))


def _maxval(image: Any) -> int:
    return 0xFFFF if image.tile[0].codec_name == "raw" else image.tile[0].args[-1]


def _tiff_bits(tags: Any) -> int | None:
    """BitsPerSample or MaxSampleValue, where one of them says less than the 16 that any writer says."""
    maxima = (2 ** max(tags.get(Tag.BitsPerSample, [16])) - 1, np.max(tags.get(Tag.MaxSampleValue, 0)))
    return next((bits for bits in _DEPTHS[:-1] if 2**bits - 1 in maxima), None)


def _png_bits(file: IO[bytes]) -> int | None:
    """The significant bits in an sBIT chunk, which Pillow passes over."""
    file.seek(8)
    while (chunk := struct.unpack(">I4s", file.read(8)))[1] not in (b"sBIT", b"IDAT"):
        file.seek(chunk[0] + 4, 1)
    return bits if chunk[1] == b"sBIT" and 8 <= (bits := file.read(1)[0]) < 16 else None

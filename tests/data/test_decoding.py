"""Depth, polarity, orientation, colour profiles and size: each file gives the picture that it holds."""

import io
import os
import struct
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms

from packlight.data.objects import read_objects
from packlight.errors import PacklightError
from packlight.images import decoding, survey
from packlight.images.decoding import (
    UnreadableImageError,
    as_item,
    has_image_header,
    open_image,
    scaled_pixels,
)
from packlight.images.survey import preprocess_for
from packlight.networks.classifier import Preprocess
from packlight.targets.classes import Classes

COLOUR = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
GREY = COLOUR[..., :1]
OLD = Preprocess(32, 32)
NEW = replace(OLD, follow_metadata=True)


def deepened(pixels, bits):
    noise = np.random.default_rng(1).integers(0, 2 ** (bits - 8), pixels.shape, np.uint16)
    return pixels.astype(np.uint16) << (bits - 8) | noise


def png(values, **chunks):
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}
    bodies = [name.encode() + data for name, data in parts.items()]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body)) for body in bodies
    )


def tiff(values, order="<", deflate=False, planar=False, bits=16, tags=()):
    height, width, channels = values.shape
    planes = [one.astype(f"{order}u2") for one in (values.transpose(2, 0, 1) if planar else [values])]
    if bits == 12:
        planes = [np.packbits(np.unpackbits(values.astype(">u2").view(np.uint8), axis=2)[..., 4:])]
    data = [zlib.compress(one.tobytes()) if deflate else one.tobytes() for one in planes]
    fields = {256: [width], 257: [height], 258: [bits] * channels, 259: [8 if deflate else 1]}
    fields |= {262: [1 if channels == 1 else 2], 277: [channels], 278: [height], 284: [1 + planar]}
    fields |= {273: np.cumsum([8, *map(len, data[:-1])]).tolist(), 279: list(map(len, data)), **dict(tags)}
    body, entries = b"".join(data), b""
    for tag, own in sorted(fields.items()):
        packed = struct.pack(f"{order}{len(own)}H", *own)
        if len(packed) > 4:
            body, packed = body + packed, struct.pack(f"{order}I", 8 + len(body))
        entries += struct.pack(f"{order}HHI4s", tag, 3, len(own), packed)
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return start + body + struct.pack(f"{order}H", len(fields)) + entries + bytes(4)


def netpbm(values, top=65535):
    return f"P{5 if values.shape[2] == 1 else 6} 32 32 {top}\n".encode() + values.astype(">u2").tobytes()


def saved(image, kind="PNG", **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def decoded(content, way=NEW):
    """The pixels, which must be the same by path, by bytes and as a PIL image."""
    Path("image").write_bytes(content)
    with Image.open("image") as by_path, Image.open(io.BytesIO(content)) as by_bytes:
        first, *others = (scaled_pixels(as_item(one), way) for one in ("image", content, by_path, by_bytes))
    assert all((first == other).all() for other in others)
    return first.astype(int)


def task_of(**splits):
    items = {split: np.array([*map(as_item, own)], object) for split, own in splits.items()}
    return preprocess_for("t", items, OLD)


WRITERS = {
    "png": png,
    "opaque png": lambda values: png(np.dstack([values, np.full((32, 32), 65535)])),
    "tiff": tiff,
    "big-endian tiff": lambda values: tiff(values, ">"),
    "deflated tiff": lambda values: tiff(values, deflate=True),
    "planar tiff": lambda values: tiff(values, planar=values.shape[2] > 1),
    "netpbm": netpbm,
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("clean", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("bits", [8, 12, 16])
def test_the_depth_comes_from_all_of_a_task_s_images(writer, clean, bits):
    bright, dark = (WRITERS[writer](deepened(pixels, bits)) for pixels in (clean, clean // 20))
    way = task_of(train=[dark, dark], test=[bright])
    assert way.bits == bits
    assert (decoded(bright, way) == clean).all()
    assert (decoded(dark, way) == clean // 20).all()
    assert (decoded(bright) == clean).all()  # For a task of 8-bit images.
    assert (decoded(saved(Image.fromarray(COLOUR)), way) == COLOUR).all()


@pytest.mark.parametrize(
    "write",
    [
        lambda dark: tiff(deepened(dark, 12), bits=12),
        lambda dark: tiff(deepened(dark, 12), tags={281: [4095]}),
        lambda dark: tiff(deepened(dark, 12), tags={281: [4095]}, deflate=True),
        lambda dark: netpbm(deepened(dark, 12), 4095),
        lambda dark: png(deepened(dark, 12) << 4, sBIT=b"\x0c"),
        lambda dark: png(deepened(dark, 12), sBIT=b"\x0c"),
    ],
)
@pytest.mark.parametrize("bits", [None, 8, 16])
def test_a_declared_depth_comes_before_the_task_s(write, bits):
    assert (decoded(write(GREY // 20), replace(NEW, bits=bits)) == GREY // 20).all()


def test_a_dark_image_that_was_stretched_to_16_bits_stays_dark():
    assert (decoded(png((GREY // 20).astype(np.uint16) * 257)) == GREY // 20).all()


def test_an_alpha_channel_may_have_the_depth_of_the_colours():
    assert (decoded(png(np.dstack([COLOUR, np.full((32, 32), 255)]))) == COLOUR).all()


@pytest.mark.parametrize(
    "write",
    [
        lambda values: tiff(values, deflate=True, planar=True),
        lambda values: tiff(np.dstack([values, np.full((32, 32), 65535)]), tags={338: [1]}),
    ],
    ids=["compressed planes", "premultiplied"],
)
def test_colours_whose_low_bits_cannot_be_read_are_right_or_refused(write):
    assert (decoded(write(deepened(COLOUR, 16))) == COLOUR).all()
    with pytest.raises(UnreadableImageError, match="without its low bits"):
        decoded(write(deepened(COLOUR, 12)))


def test_values_above_the_task_s_depth_are_refused_but_for_a_hot_pixel():
    with pytest.raises(UnreadableImageError, match="had 10 bits, up to 1,023"):
        decoded(png(deepened(GREY, 12)), replace(NEW, bits=10))
    hot, clean = deepened(GREY, 10), GREY.copy()
    hot[3, 4], clean[3, 4] = 65535, 255
    assert (decoded(png(hot), task_of(train=[png(hot)])) == clean).all()


def test_one_deeper_file_does_not_blacken_the_others():
    with pytest.raises(PacklightError, match="at most 8 bits, and would be nearly black"):
        task_of(train=[png(deepened(GREY, 8))] * 20 + [png(deepened(GREY, 16))])


@pytest.mark.parametrize(
    "form",
    [lambda values: values, lambda values: values[..., 0], lambda v: Image.fromarray(v[..., 0].copy())],
)
def test_python_s_16_bit_images_keep_their_depth_and_their_identity(form):
    images = [form(deepened(GREY.repeat(3, 2) // darker, 8)) for darker in (1, 20)]
    items = read_objects({"train": (images, [0, 1])}, None, {}, Classes).splits["train"].items
    way = preprocess_for("t", {"train": items}, OLD)
    assert way.bits == 8
    assert (scaled_pixels(items[1], way) == GREY // 20).all()
    assert items[0].digest != items[1].digest


def test_of_a_million_8_bit_files_only_a_few_headers_are_read(monkeypatch):
    Image.fromarray(COLOUR).save("image.png")
    seen = []
    monkeypatch.setattr(survey, "opened", lambda item: seen.append(item) or decoding.opened(item))
    assert preprocess_for("t", {"train": np.full(10**6, "image.png", object)}, OLD) == NEW
    assert len(seen) == 500


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize("bits", [12, 16])
def test_white_is_zero(bits, deflate):
    assert (decoded(tiff(deepened(~GREY, bits), deflate=deflate, tags={262: [0]})) == GREY).all()


@pytest.mark.parametrize("mode", ["L", "P", "I;16", "RGBA", "CMYK", "RGB;16"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_turned_uncompressed_tiff(mode, orientation, turns):
    upright = GREY[:20, :, 0]
    stored = np.rot90(upright, turns).copy()
    content = (
        tiff(deepened(np.dstack([stored] * 3), 12), tags={274: [orientation]})
        if mode == "RGB;16"
        else saved(Image.fromarray(stored).convert(mode), "TIFF", tiffinfo={274: orientation})
    )
    assert (decoded(content) == decoded(saved(Image.fromarray(upright)))).all()


def profile(space, kind, **tags):
    def fixed(*numbers):
        return struct.pack(f">{len(numbers)}i", *(round(number * 65536) for number in numbers))

    white, table, body = (0.9642, 1, 0.8249), b"", b""
    for name, value in {"wtpt": white, **tags}.items():
        data = b"XYZ " + bytes(4) + fixed(*value) if isinstance(value, tuple) else value
        table += struct.pack(">4sII", name.encode(), 132 + 12 * (len(tags) + 1) + len(body), len(data))
        body += data
    header = struct.pack(">I4xI", 132 + len(table + body), 0x02100000) + kind + space
    header += bytes(12) + b"acsp" + bytes(28) + fixed(*white)
    return header.ljust(128, b"\0") + struct.pack(">I", len(tags) + 1) + table + body


LINEAR = b"curv" + bytes(4) + struct.pack(">IH2x", 1, 256)
P3 = np.array([[0.5151, 0.2412, -0.0011], [0.2920, 0.6922, 0.0419], [0.1571, 0.0666, 0.7841]])
SRGB = np.array([[0.4361, 0.2225, 0.0139], [0.3851, 0.7169, 0.0971], [0.1431, 0.0606, 0.7141]])
LINEAR_P3 = profile(
    b"RGB XYZ ",
    b"mntr",
    **{f"{band}XYZ": tuple(row) for band, row in zip("rgb", P3, strict=True)},
    **{f"{band}TRC": LINEAR for band in "rgb"},
)


def encoded(light):
    light = light.clip(0, 1)
    return 255 * np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


@pytest.mark.parametrize(("mode", "kind"), [("RGB", "PNG"), ("RGBA", "TIFF"), ("P", "PNG"), ("RGB", "JPEG")])
def test_a_wide_gamut_becomes_srgb(mode, kind):
    content = saved(Image.fromarray(COLOUR).convert(mode), kind, icc_profile=LINEAR_P3)
    stored = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
    assert abs(decoded(content) - encoded(stored / 255 @ P3 @ np.linalg.inv(SRGB))).max() < 2
    assert (decoded(content, OLD) == stored).all()


def test_grey_and_cmyk_profiles():
    grey = saved(Image.fromarray(GREY[..., 0]), icc_profile=profile(b"GRAYXYZ ", b"mntr", kTRC=LINEAR))
    assert abs(decoded(grey) - encoded(GREY / 255)).mean() < 1
    # A press whose cyan ink is a grey of lightness 50, which is 119 in sRGB.
    ramp, matrix = bytes(range(256)), struct.pack(">9i", *(65536 * np.eye(3, dtype=int).ravel()))
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + matrix + ramp * 4
    table += bytes([255, 128, 128, 0, 128, 128] * 4 + [128, 128, 128, 0, 128, 128] * 4) + ramp * 3
    press = profile(b"CMYKLab ", b"prtr", A2B0=table)
    cyan = saved(Image.new("CMYK", (32, 32), (255, 0, 0, 0)), "TIFF", icc_profile=press)
    assert abs(decoded(cyan) - 119).max() <= 2


@pytest.mark.parametrize(
    "own",
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        profile(b"GRAYXYZ ", b"mntr", kTRC=LINEAR),
        b"damaged",
    ],
    ids=["sRGB", "misfit", "damaged"],
)
def test_other_profiles_change_nothing(own):
    assert (decoded(saved(Image.fromarray(COLOUR), icc_profile=own)) == COLOUR).all()


def test_an_old_task_keeps_its_pixels_and_its_seal():
    assert set(OLD.to_dict()) == {"size", "resize", "keep_aspect", "mean", "std"}
    grey, colour = deepened(GREY, 12), deepened(COLOUR, 12)
    for content in (png(grey), tiff(grey, bits=12), tiff(grey, tags={262: [0]})):
        assert (decoded(content, OLD) == grey >> 8).all()
    assert (decoded(png(colour), OLD) == colour >> 8).all()


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (Image.fromarray(np.dstack([np.full_like(COLOUR, 255), GREY])), "laid over white"),
        (Image.fromarray(GREY[..., 0] // 128), "no value is above 1"),
        (Image.new("RGB", (8, 8), (9, 99, 9)), r"the colour \(9, 99, 9\)"),
    ],
)
def test_a_blank_task_is_refused_with_the_cause(image, cause):
    with pytest.raises(PacklightError, match=f"images are blank.*{cause}"):
        task_of(train=[saved(image), b"unreadable", saved(image)])
    assert task_of(train=[saved(image), saved(Image.new("RGB", (8, 8), "red"))]) == NEW


@pytest.mark.skipif(sys.platform == "win32", reason="It has no FIFOs.")
def test_a_pipe_or_a_device_is_not_waited_for():
    os.mkfifo("x.png")
    Path("y.png").symlink_to(os.devnull)
    for path in ("x.png", "y.png"):
        assert not has_image_header(Path(path))
        with pytest.raises(UnreadableImageError, match="a pipe or a device"):
            open_image(path)


@pytest.mark.parametrize("size", [(1, 100_001), (100_001, 1)])
def test_a_side_s_length_is_bounded(size):
    with pytest.raises(UnreadableImageError, match="limit of 100,000 pixels"):
        open_image(as_item(saved(Image.new("L", size))))


@pytest.mark.parametrize("mode", ["RGBA", "P", "I;16"])
def test_a_large_image_is_reduced_to_the_same_picture(mode, monkeypatch):
    image = Image.fromarray(COLOUR[:4, :4]).resize((1200, 1100)).convert("L" if mode == "I;16" else "RGB")
    item = as_item(saved(image.convert(mode), "TIFF"))
    whole = scaled_pixels(item, NEW).astype(int)
    monkeypatch.setattr(decoding, "_LARGE", 10**6)
    monkeypatch.setattr(decoding, "_REDUCED", 10**5)
    assert open_image(item, 32).size == (400, 367)
    assert abs(scaled_pixels(item, NEW) - whole).max() <= 2


def test_a_large_image_is_converted_a_strip_at_a_time(monkeypatch):
    Image.new("RGBA", (5100, 5100), (9, 99, 9, 128)).save("large.png", compress_level=1)
    converted, convert = [], Image.Image.convert
    monkeypatch.setattr(
        Image.Image, "convert", lambda image, *how: converted.append(image.size) or convert(image, *how)
    )
    assert open_image("large.png", 224).getcolors() == [(2550**2, (132, 177, 132))]
    assert max(width * height for width, height in converted) <= 2**20

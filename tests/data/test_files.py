"""Each form that people's files take gives the result of the clean form, or a message with the cause."""

import os
import shutil
import struct
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import ROOT, fit, fit_args, pack_bytes, refusal, results, write_images

from packlight.data import store
from packlight.data.tasks import TaskSpec, select_tasks
from packlight.errors import PacklightError
from packlight.images.decoding import UnreadableImageError, open_image
from packlight.networks.classifier import Preprocess

COLOURS = np.random.default_rng(0).integers(0, 256, (2, 3, 3), np.uint8).repeat(16, 0).repeat(16, 1)
RGB, GREY = Image.fromarray(COLOURS), Image.fromarray(COLOURS[..., 0])
SIDEWAYS = Image.Exif()
SIDEWAYS[0x0112] = 6


@pytest.mark.parametrize(
    ("image", "options", "clean"),
    [
        *[(RGB, {"format": kind}, RGB) for kind in ("PNG", "BMP", "GIF", "TIFF", "JPEG2000", "TGA", "QOI")],
        (RGB, {"format": "WEBP", "lossless": True}, RGB),
        (RGB, {"format": "JPEG", "quality": 100, "subsampling": 0}, RGB),
        (GREY, {"format": "PNG"}, GREY),
        (GREY.convert("LA"), {"format": "PNG"}, GREY),
        (RGB.quantize(), {"format": "PNG"}, RGB),
        (RGB.convert("RGBA"), {"format": "PNG"}, RGB),
        (Image.new("RGBA", RGB.size, (9, 99, 9, 0)), {"format": "PNG"}, Image.new("RGB", RGB.size, "white")),
        (RGB.convert("CMYK"), {"format": "TIFF"}, RGB),
        (RGB.convert("CMYK"), {"format": "JPEG", "quality": 100}, RGB),
        *[
            (Image.fromarray(COLOURS[..., 0].astype(np.uint16) * 257), {"format": k}, GREY)
            for k in ("PNG", "TIFF")
        ],
        (Image.fromarray((COLOURS[..., 0].astype(np.uint16) * 257).astype(">u2")), {"format": "TIFF"}, GREY),
        *[(RGB.rotate(90, expand=True), {"format": k, "exif": SIDEWAYS}, RGB) for k in ("PNG", "TIFF")],
        (
            RGB.rotate(90, expand=True),
            {"format": "JPEG", "exif": SIDEWAYS, "quality": 100, "subsampling": 0},
            RGB,
        ),
    ],
)
def test_every_format_and_mode_under_a_wrong_extension(image, options, clean):
    image.save("image.GIF", **options)
    difference = np.asarray(open_image("image.GIF")).astype(int) - np.asarray(clean.convert("RGB"))
    assert abs(difference).max() <= (2 if options["format"] == "JPEG" else 0)


def test_phone_formats():
    RGB.save("image.avif", quality=100, subsampling="4:4:4")
    for file in ("image.avif", str(ROOT / "tests/data/colours.heic")):
        assert abs(np.asarray(open_image(file)).astype(int) - COLOURS).mean() < 3


def test_no_other_program_is_started_to_decode():
    RGB.save("image.png", "EPS")
    with pytest.raises(UnreadableImageError, match="not a JPEG"):
        open_image("image.png")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    RGB.save("image.png")
    content = Path("image.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    Path("image.png").write_bytes(
        content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    )
    with pytest.raises(UnreadableImageError, match="limit of 120,000,000 pixels"):
        open_image("image.png")


CLASSES = ["café", "犬 and co"]


def clean_folder(root):
    write_images(f"{root}/train", CLASSES, 6)
    write_images(f"{root}/val", CLASSES, 2, size=(7, 20), seed=1)
    return Path(root)


def trained(root, **settings):
    tasks = [{"name": "t", "root": str(root)}]
    return pack_bytes(fit(f"run-{Path(root).name}", {"data.tasks": tasks, "model.epochs": 1, **settings}))


def test_an_untidy_folder_gives_the_pack_of_a_clean_one():
    root = clean_folder("untidy, née 2024")
    first, second = (root / "train" / name for name in CLASSES)
    for junk in (".ipynb_checkpoints/0-checkpoint.png", "__MACOSX/x/0.png", f"{CLASSES[0]}/@eaDir/0.png"):
        (root / "train" / junk).parent.mkdir(parents=True)
        shutil.copy(first / "0.png", root / "train" / junk)
    for junk in (".DS_Store", "._0.png", "Thumbs.db", "desktop.ini", "notes.txt", "Icon\r"):
        for folder in (root, root / "train", first):
            (folder / junk).write_bytes(b"\0\5\26\7junk")
    (first / "0.png").rename(first / "0 é.PNG")
    (first / "1.png").rename(first / "1.jpg")
    (first / "2.png").rename(first / "2")
    (first / "5/deeper").mkdir(parents=True)
    (first / "5.png").rename(first / "5/deeper/5.png")
    (first / "4.png").rename("elsewhere.png")
    (first / "4.png").symlink_to(Path("elsewhere.png").absolute())
    (first / "loop").symlink_to(first.absolute())
    second.rename("other disk")
    second.symlink_to(Path("other disk").absolute())
    (root / "val" / CLASSES[0]).rename(root / "val" / unicodedata.normalize("NFD", CLASSES[0]))
    (root / "val").rename(root / "Validation")
    assert trained(root) == trained(clean_folder("clean"))


def selected(root):
    (task,) = select_tasks([TaskSpec("t", root=str(root))], None)
    return task.classes, {
        name: (s.items.tolist(), s.labels.tolist()) for name, s in task.splits.images.items()
    }


def test_a_class_missing_from_val_shifts_no_label():
    write_images("images/train", "abc", 2)
    write_images("images/valid", "c", 2, seed=1)
    assert selected("images")[1]["val"][1] == [2, 2]


def test_classes_may_be_called_train_and_test():
    write_images("images", ["bus", "test", "train"])
    assert selected("images")[0] == ["bus", "test", "train"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda root: (root / "train/empty").mkdir(), "no images in .*empty"),
        (lambda root: write_images(root / "val", ["stranger"]), "no class for .*stranger"),
        (lambda root: write_images(root / "valid", CLASSES), "name the same split"),
        (lambda root: shutil.rmtree(root / "train"), "no train folder"),
        (lambda root: (root / "train/gone").symlink_to("nowhere"), "link to nothing"),
    ],
)
def test_a_faulty_folder_is_answered_with_its_cause(spoil, cause):
    spoil(clean_folder("images"))
    with pytest.raises(PacklightError, match=cause):
        selected("images")


@pytest.mark.parametrize(("memory_gb", "disk_gb"), [(0, 0), (0, 1), (1, 0)])
def test_unreadable_files_are_named_before_training_or_skipped(memory_gb, disk_gb, capsys):
    room = {"data.memory_gb": memory_gb, "data.disk_gb": disk_gb}
    root = clean_folder("images")
    (root / "train/café/3 cut.png").write_bytes((root / "train/café/3.png").read_bytes()[:150])
    (root / "val/café/photo.HEIC").write_bytes(b"not decodable")
    settings = {"data.tasks": [{"name": "t", "root": "images"}], **room}
    error = refusal(capsys, *fit_args("run", settings))
    assert all(part in error for part in ("3 cut.png", "truncated", "photo.HEIC", "skip_unreadable"))
    assert not Path("run").exists()
    skipping = {"data.skip_unreadable": True, **room, "data.workers": 0}
    assert trained(root, **skipping) == trained(clean_folder("clean"))
    assert results("run-images")["tasks"]["t"]["samples"] == 4


def test_the_cache_of_checked_files_notices_a_change(monkeypatch):
    (task,) = select_tasks([TaskSpec("t", root=str(clean_folder("images")))], None)
    samples, opened = task.splits["train"], []
    monkeypatch.setattr(store, "open_image", lambda path, _: opened.append(path) or open_image(path))
    for _ in range(2):
        store.open_store(samples, Preprocess(8, 8), False)
    assert len(opened) == 12
    victim = Path(samples.items[3])
    before = victim.stat()
    victim.write_bytes(bytes(before.st_size))
    os.utime(victim, ns=(before.st_atime_ns, before.st_mtime_ns))
    (fault,) = store.open_store(samples, Preprocess(8, 8), False)[1]
    assert str(victim) in fault


def table(root):
    return [
        (file.relative_to(root).as_posix(), file.parent.name, file.parts[-3]) for file in root.rglob("*.png")
    ]


@pytest.mark.parametrize(
    "text",
    [
        lambda rows: "path,label,split\n" + "".join(f"{p},{c},{s}\n" for p, c, s in rows),
        lambda rows: (
            "\ufeffsep=;\r\nMy photos;;\r\n\r\nSplit;Class;File name;\r\n"
            + "".join(f"{s.title()};{c} ;{p.replace('/', chr(92))};\r\n;;;\r\n" for p, c, s in rows[::-1])
        ),
        lambda rows: "id\timage\tlabel\tsplit\r" + "".join(f'1\t"{p}"\t"{c}"\t{s}\r' for p, c, s in rows * 2),
    ],
    ids=["plain", "excel", "tabs"],
)
def test_a_csv_gives_the_task_of_the_folder(text):
    root = clean_folder("images")
    (root / "labels.CSV").write_bytes(text(table(root)).encode())
    assert selected(root / "labels.CSV") == selected(root)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a.png\n", "no column of labels"),
        (b"path,label\n", "no training images"),
        (b"path,label\na.png,cat\n,dog\n", "line 3: the path is empty"),
        (b"path,label\na.png,cat, tabby\n", "line 2: more cells"),
        (b"path,label\na.png,cat\na.png,dog\n", "line 3: line 2 has this image"),
        (b"path,label\na.png,cat\nb.png,Cat\n", "'Cat' and 'cat'"),
        (b"path,label\na.png,cat\nb.png,cat.\n", "'cat' and 'cat.'"),
        (b"path,label,split\na.png,cat,2\n", "line 2: the split is '2'"),
        (
            b"path,label,split\na.png,cat,train\nc.png,ox,train\nb.png,dog,val\n",
            "no training images of 'dog'",
        ),
        (b"file,image,label\na.png,b.png,cat\n", "could each be the path"),
        ("path,label\na.png,café\n".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_an_ambiguous_csv_is_answered_with_its_cause(content, cause):
    Path("labels.csv").write_bytes(content)
    with pytest.raises(PacklightError, match=cause):
        selected("labels.csv")

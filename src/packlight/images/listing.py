"""The image files in a folder, without hidden and system files."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from packlight.images.decoding import FORMATS, has_image_header

# JPEG XL cannot be decoded. It is listed so that such photos are named, not passed over.
IMAGE_SUFFIXES = (
    *(end for end, kind in Image.registered_extensions().items() if kind in (*FORMATS, "MPO")),
    ".jxl",
)
_SYSTEM_NAMES = {
    "__macosx",
    "__pycache__",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "lost+found",
}


def images_in(folder: Path) -> list[str]:
    """The image files in a folder and below it, through symlinks, in an order that every system shares."""
    return list(_walk(folder, frozenset()))


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[str]:
    real = folder.resolve()
    if real in ancestors:  # A symlink back up the tree.
        return
    for entry in visible_entries(folder):
        if entry.is_dir():
            yield from _walk(Path(entry.path), ancestors | {real})
        elif is_image(entry):
            yield entry.path


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_image(entry: os.DirEntry[str]) -> bool:
    if has_image_suffix(entry.name):
        return not entry.is_dir()
    return entry.is_file() and has_image_header(Path(entry.path))


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _SYSTEM_NAMES]
    return sorted(kept, key=lambda entry: composed(entry.name))


def composed(name: str) -> str:
    """One spelling for accents: macOS stores them as separate characters."""
    return unicodedata.normalize("NFC", name)

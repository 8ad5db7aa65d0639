"""The image files in a folder, without hidden and system files."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from packlight.images.decoding import has_image_header

# Some of these cannot be decoded. They are listed so that such photos are named, not passed over.
_IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".heic",
    ".heif",
    ".avif",
)
_SYSTEM_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}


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


def is_image(entry: os.DirEntry[str]) -> bool:
    if entry.name.lower().endswith(_IMAGE_SUFFIXES):
        return not entry.is_dir()
    return entry.is_file() and has_image_header(Path(entry.path))


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _SYSTEM_NAMES]
    return sorted(kept, key=lambda entry: composed(entry.name))


def composed(name: str) -> str:
    """One spelling for accents: macOS stores them as separate characters."""
    return unicodedata.normalize("NFC", name)

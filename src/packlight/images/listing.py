"""The image files in a folder, without hidden and system files."""

import heapq
import os
import unicodedata
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from packlight.errors import require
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
_DEEPEST = 100
_MOST_VISITS = 20  # How often links may lead through each folder and link, on average.


class Entry(NamedTuple):
    """A file, or a folder with the entries `inside` it."""

    path: str
    is_image: bool = False
    inside: list["Entry"] | None = None


class _Name(NamedTuple):
    """A name in a folder. `target` is the real path of the folder that it stands for."""

    name: str
    is_image: bool
    target: Path | None


def images_in(folder: Path) -> list[str]:
    """The image files in a folder and below it, through symlinks, in an order that every system shares."""

    def images(entries: list[Entry]) -> Iterator[str]:
        for entry in entries:
            yield from [entry.path] if entry.is_image else images(entry.inside or [])

    return list(images(entries_below(folder)))


def entries_below(folder: Path) -> list[Entry]:
    """List a folder and all below it. Symlinks are followed, unless they lead up the tree or in a circle."""
    root = folder.resolve()
    names, visits = _real_folders(root), count(1)
    most = _MOST_VISITS * (1 + sum(one.target is not None for own in names.values() for one in own))

    def entries(path: str, real: Path, depth: int) -> list[Entry]:
        require(depth <= _DEEPEST, f"{folder} has folders more than {_DEEPEST} levels deep.")
        require(next(visits) <= most, f"the links in {folder} lead to the same folders over and over.")
        paths = (os.path.join(path, one.name) for one in names[real])  # noqa: PTH118  A Path is slow to make.
        return [
            Entry(own, one.is_image, entries(own, one.target, depth + 1) if one.target else None)
            for own, one in zip(paths, names[real], strict=True)
        ]

    return entries(str(folder), root, 0)


def _real_folders(root: Path) -> dict[Path, list[_Name]]:
    """List each folder once. Within a circle of links, only the way with the fewest links is kept."""
    names, detours = dict[Path, list[_Name]](), set[tuple[Path, str]]()
    waiting = [(0, 0, root, "", root)]
    while waiting:
        links, depth, parent, name, real = heapq.heappop(waiting)
        if real in names:
            detours.add((parent, name))
            continue
        names[real] = []
        for entry in visible_entries(real):
            target = Path(entry.path) if entry.is_dir() else None
            if target and entry.is_symlink():
                target = target.resolve()
                if real.is_relative_to(target) or root.is_relative_to(target):
                    continue
            if target:
                heapq.heappush(waiting, (links + entry.is_symlink(), depth + 1, real, entry.name, target))
            names[real].append(_Name(entry.name, is_image(entry), target))
    if not detours:
        return names
    circle = _circles(names)
    return {
        real: [
            one
            for one in own
            if not (one.target and (real, one.name) in detours and circle[real] == circle[one.target])
        ]
        for real, own in names.items()
    }


def _circles(names: dict[Path, list[_Name]]) -> dict[Path, int]:
    """Give the same number to folders that can be reached from each other."""
    from scipy.sparse import coo_array, csgraph

    index = {real: number for number, real in enumerate(names)}
    ways = [(index[real], index[one.target]) for real, own in names.items() for one in own if one.target]
    graph = coo_array(([1] * len(ways), tuple(zip(*ways, strict=True))), shape=(len(index), len(index)))
    return dict(zip(index, csgraph.connected_components(graph, connection="strong")[1], strict=True))


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_image(entry: os.DirEntry[str]) -> bool:
    """A pipe or a device is no image, since opening it could block. A broken link is one, to be named."""
    if has_image_suffix(entry.name):
        return entry.is_file() or not Path(entry.path).exists()
    return entry.is_file() and has_image_header(Path(entry.path))


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _SYSTEM_NAMES]
    return sorted(kept, key=lambda entry: composed(entry.name))


def composed(name: str) -> str:
    """One spelling for accents: macOS stores them as separate characters."""
    return unicodedata.normalize("NFC", name)

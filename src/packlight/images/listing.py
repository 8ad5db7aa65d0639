"""The image files in a folder, without hidden and system files."""

import heapq
import os
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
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


@dataclass(frozen=True, eq=False)
class Folder:
    """A folder and all below it, listed once."""

    path: str
    own: list[str]  # Its images, without those of its folders.
    folders: list["Folder"]
    others: list[str]  # Its files that are no images.

    @cached_property
    def name(self) -> str:
        return composed(Path(self.path).name)

    @cached_property
    def count(self) -> int:
        return len(self.own) + sum(folder.count for folder in self.folders)

    @cached_property
    def filled(self) -> list["Folder"]:
        """Its folders that have images."""
        return [folder for folder in self.folders if folder.count]

    @property
    def holds_folders(self) -> bool:
        """Whether most of its images are in those."""
        return self.count > 2 * len(self.own)

    def walk(self) -> Iterator["Folder"]:
        yield self
        for folder in self.folders:
            yield from folder.walk()

    def images(self) -> Iterator[str]:
        return (image for folder in self.walk() for image in folder.own)

    def relative(self, path: str) -> str:
        """A path below it as a message or a setting gives it."""
        return path.removeprefix(self.path.rstrip(os.sep) + os.sep).replace(os.sep, "/")

    def without(self, is_unwanted: Callable[[str], bool]) -> "Folder":
        """Return it without the folders, at any depth, whose names are unwanted."""
        return replace(
            self, folders=[one.without(is_unwanted) for one in self.folders if not is_unwanted(one.name)]
        )

    def only(self, pattern: str) -> "Folder":
        """With just the images that match a shell pattern, or lie in a folder that does."""
        wanted = composed(pattern).replace("\\", "/").removeprefix("./").rstrip("/")

        def matches(path: str) -> bool:
            own = composed(self.relative(path))
            return own.startswith(f"{wanted}/") or fnmatchcase(own, wanted) or fnmatchcase(own, f"{wanted}/*")

        def pruned(folder: Folder) -> Folder:
            inner = [kept for one in folder.folders if (kept := pruned(one)).count or not one.count]
            return replace(folder, own=list(filter(matches, folder.own)), folders=inner)

        kept = pruned(self)
        require(kept.count, f"`images: {pattern}` matches no image in {self.path}.")
        return kept


class _Name(NamedTuple):
    """A name in a folder. `target` is the real path of the folder that it stands for."""

    name: str
    is_image: bool
    target: Path | None


def images_in(folder: Path) -> list[str]:
    """The image files in a folder and below it, through symlinks, in an order that every system shares."""
    return sorted(scan(folder).images(), key=path_order)


def path_order(path: str) -> str:
    """A key that sorts paths as if they were compared part by part."""
    return composed(path).replace(os.sep, "\0")


def scan(folder: Path) -> Folder:
    """List a folder and all below it. Symlinks are followed, unless they lead up the tree or in a circle."""
    root = folder.resolve()
    names, visits = _real_folders(root), count(1)
    most = _MOST_VISITS * (1 + sum(one.target is not None for own in names.values() for one in own))

    def listed(path: str, real: Path, depth: int) -> Folder:
        require(depth <= _DEEPEST, f"{folder} has folders more than {_DEEPEST} levels deep.")
        require(next(visits) <= most, f"the links in {folder} lead to the same folders over and over.")
        entries = {os.path.join(path, one.name): one for one in names[real]}  # noqa: PTH118  Path is slow.
        return Folder(
            path,
            [own for own, one in entries.items() if one.is_image],
            [listed(own, one.target, depth + 1) for own, one in entries.items() if one.target],
            [own for own, one in entries.items() if not (one.is_image or one.target)],
        )

    return listed(str(folder), root, 0)


def _real_folders(root: Path) -> dict[Path, list[_Name]]:
    """List each folder once. Within a circle of links, only the way with the fewest links is kept."""
    names, detours = dict[Path, list[_Name]](), list[tuple[Path, str, Path]]()
    waiting = [(0, 0, root, "", root)]
    while waiting:
        links, depth, parent, name, real = heapq.heappop(waiting)
        if real in names:
            detours.append((parent, name, real))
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
    circle = _circles(names) if detours else {}
    for parent, detour, real in detours:
        if circle[parent] == circle[real]:
            names[parent] = [one for one in names[parent] if one.name != detour]
    return names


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

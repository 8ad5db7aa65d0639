"""A folder and all below it, listed once."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from packlight.errors import require
from packlight.images.listing import Entry, composed, entries_below


@dataclass(frozen=True, eq=False)
class Folder:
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


def scan(path: Path) -> Folder:
    return _folder(str(path), entries_below(path))


def _folder(path: str, entries: list[Entry]) -> Folder:
    return Folder(
        path,
        [one.path for one in entries if one.is_image],
        [_folder(one.path, one.inside) for one in entries if one.inside is not None],
        [one.path for one in entries if one.inside is None and not one.is_image],
    )


def tidy(path: Path) -> Path:
    """One spelling for one file: absolute, and without `..` unless a symlink makes that matter."""
    short = Path(os.path.normpath(path.absolute()))
    return short if ".." not in path.parts or short.resolve() == path.resolve() else path.absolute()

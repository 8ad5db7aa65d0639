"""Labelled images for a trained task: one split of a folder or a table, matched to its classes."""

from collections.abc import Callable, Collection, Container, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from packlight.data.folders import class_folders, split_folders
from packlight.data.tables import listed_images
from packlight.errors import PacklightError, listing, require
from packlight.images.decoding import has_image_header
from packlight.images.listing import composed, images_in, is_image, visible_entries

_PREFERRED_SPLITS = ("test", "val", "train")
_EXPECTED = "Give a folder with a folder for each class, or a table with the columns path and label."

_Files = dict[str, list[str]]  # By class.
_Choice = Callable[[Path, Collection[str]], str | None]  # Of one of the splits that a path has.


class Labelled(NamedTuple):
    """The class of each image file, and the split that they are, if their source has splits."""

    labels: dict[str, str]
    split: str | None


def read_labelled(path: Path, classes: Sequence[str], split: str | None = None) -> Labelled:
    """The images at `path` in the order of `classes`, as in training. Without `split`: test, else val."""
    require(path.exists(), f"there is no folder or table {path}. {_EXPECTED}")
    known, choose = {composed(name): name for name in classes}, partial(_chosen, wanted=split)
    files, split = _in_folder(path, known, choose) if path.is_dir() else _in_table(path, choose)
    _refuse_unknown(path, files, known)
    labels = {file: name for spelling, name in known.items() for file in files.get(spelling, [])}
    require(labels, f"{path} has no labelled {f'{split} ' if split else ''}images. {_EXPECTED}")
    return Labelled(labels, split)


def read_training_images(path: Path, classes: Sequence[str] | None = None) -> _Files:
    """The images at `path` by class, from its train split if it has splits. `classes` limits the names."""
    require(path.exists(), f"there is no folder or table {path}. {_EXPECTED}")
    if not path.is_dir():
        read = partial(_in_table, path)
    else:
        folders = [path.absolute().name, *(entry.name for entry in visible_entries(path) if entry.is_dir())]
        read = partial(_in_folder, path, set(map(composed, folders if classes is None else classes)))
    files = {name: own for name, own in read(_training_split)[0].items() if own}
    require(files, f"{path} has no labelled images. {_EXPECTED}")
    known = {composed(name): name for name in (sorted(files) if classes is None else classes)}
    _refuse_unknown(path, files, known)
    return {name: files[spelling] for spelling, name in known.items() if spelling in files}


def _refuse_unknown(path: Path, files: _Files, known: dict[str, str]) -> None:
    if unknown := [name for name, found in files.items() if found and name not in known]:
        raise PacklightError(
            f"{path} has images of {listing(unknown)}, and the task has no such class. "
            f"Its classes are {listing(known.values(), 20)}."
        )


def _in_folder(root: Path, classes: Container[str], choose: _Choice) -> tuple[_Files, str | None]:
    if name := _own_class(root, classes):
        return {name: images_in(root)}, choose(root, [])
    splits = {split: f for split, f in split_folders(root, classes).items() if visible_entries(f)}
    split = choose(root, splits)
    folder = splits[split] if split else root
    others = [other for other in splits if other != split]
    require(
        any(entry.is_dir() for entry in visible_entries(folder)),
        f"{folder} holds no class folders, and is not named after a class of the task. "
        + (f"Choose {listing(others)} with --split." if others else _EXPECTED),
    )
    return {name: images_in(own) for name, own in class_folders(folder).items()}, split


def _own_class(folder: Path, classes: Container[str]) -> str | None:
    """The folder's name, if it is itself one class's folder."""
    name, entries = composed(folder.absolute().name), visible_entries(folder)
    holds_classes = any(entry.is_dir() and composed(entry.name) in classes for entry in entries)
    if name in classes and not holds_classes and any(map(is_image, entries)):
        return None if split_folders(folder, classes) else name
    return None


def _in_table(file: Path, choose: _Choice) -> tuple[_Files, str | None]:
    require(not has_image_header(file), f"{file} is an image without a label. {_EXPECTED}")
    listed, home = listed_images(file), file.parent.absolute()
    split = choose(file, {row.split for row in listed.values() if row.split})
    files: _Files = {}
    for path, row in listed.items():
        if row.split == split:  # Paths start as the table's own does, as those of a folder do.
            given = file.parent / path.relative_to(home) if path.is_relative_to(home) else path
            files.setdefault(row.label, []).append(str(given))
    return files, split


def _training_split(path: Path, splits: Collection[str]) -> str | None:
    require(not splits or "train" in splits, f"{path} has no train split, and only training images will do.")
    return "train" if splits else None


def _chosen(path: Path, splits: Collection[str], wanted: str | None) -> str | None:
    present = [split for split in _PREFERRED_SPLITS if split in splits]
    require(
        wanted is None or wanted in present,
        f"{path} has no {wanted} split. "
        + (f"It has {listing(present)}." if present else "Leave out --split to score all of it."),
    )
    return wanted or next(iter(present), None)

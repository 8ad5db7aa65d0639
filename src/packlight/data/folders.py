"""Image folders: `ROOT/train/CLASS/*` with `val` or `test` beside it, or `ROOT/CLASS/*`."""

import logging
from collections.abc import Container
from pathlib import Path

from packlight.data.samples import Samples, Source
from packlight.errors import listing, require
from packlight.images.listing import composed, images_in, is_image, visible_entries

log = logging.getLogger(__name__)

LAYOUT = "Expected ROOT/CLASS/image, or ROOT/train/CLASS/image with val/ or test/ beside train/."
SPLIT_NAMES = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def read_folder(root: Path) -> Source:
    """The classes and files under `root`. Classes are those of the training split, sorted by name."""
    require(root.is_dir(), f"there is no folder {root}. {LAYOUT}")
    found = split_folders(root) or {"train": root}
    require("train" in found, f"{root} has {listing(found)} but no train folder. {LAYOUT}")
    splits = {split: class_folders(f) for split, f in found.items() if split == "train" or visible_entries(f)}
    classes = sorted(splits["train"])
    samples = {}
    for split, folders in splits.items():
        strangers = [folder for name, folder in folders.items() if name not in classes and images_in(folder)]
        require(not strangers, f"the training images have no class for {listing(strangers)}.")
        files = [images_in(folders[name]) if name in folders else [] for name in classes]
        empty = [
            folders[name]
            for name, found in zip(classes, files, strict=True)
            if split == "train" and not found
        ]
        require(not empty, f"no images in {listing(empty)}. Add some, or remove the empty class.")
        labels = [label for label, found in enumerate(files) for _ in found]
        samples[split] = Samples.of_files([path for found in files for path in found], labels)
    return Source(classes, samples)


def split_folders(root: Path, classes: Container[str] = ()) -> dict[str, Path]:
    """The folder of each split, or none if `root` holds class folders. `classes` are names known to be so."""
    folders = [Path(entry.path) for entry in visible_entries(root) if entry.is_dir()]
    # A class may be called "train" or "test" too, but a class holds images and a split holds folders.
    named = [folder for folder in folders if folder.name.lower() in SPLIT_NAMES]
    if not any(entry.is_dir() for folder in named for entry in visible_entries(folder)):
        require(
            len(named) < len(folders) or all(folder.name in classes for folder in named),
            f"{listing(named)} hold no class folders. {LAYOUT}",
        )
        return {}
    found: dict[str, Path] = {}
    for folder in named:
        other = found.setdefault(SPLIT_NAMES[folder.name.lower()], folder)
        require(other == folder, f"{other} and {folder} name the same split. Keep one of them.")
    return found


def class_folders(folder: Path) -> dict[str, Path]:
    """The folder of each class in one split."""
    entries = visible_entries(folder)
    broken = [e.path for e in entries if e.is_symlink() and not Path(e.path).exists()]
    require(not broken, f"{listing(broken)} link to nothing. Mend or remove them.")
    classes = {composed(entry.name): Path(entry.path) for entry in entries if entry.is_dir()}
    require(classes, f"{folder} holds no class folders. {LAYOUT}")
    require(
        len(classes) == sum(entry.is_dir() for entry in entries),
        f"two class folders in {folder} differ only in how their accents are stored. Merge them.",
    )
    if loose := [entry.name for entry in entries if is_image(entry)]:
        log.warning("%s in %s belong to no class folder and are left out.", listing(loose, 3), folder)
    return classes

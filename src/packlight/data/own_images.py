"""A user's folder, table or archive as a source."""

from collections import Counter
from pathlib import Path

from packlight.data.layouts.archives import is_archive, unpacked
from packlight.data.layouts.finding import read_images
from packlight.data.layouts.folders import EXPECTED, FolderReader
from packlight.data.layouts.reading import Choices, Reading, ambiguous
from packlight.data.samples import Samples, Source, numbered
from packlight.errors import listing, require
from packlight.images.listing import images_in, scan
from packlight.targets import TARGETS, USUAL, target_named


def read_own(root: Path, choices: Choices = Choices()) -> Source:  # noqa: B008  It is frozen.
    """In whichever layout it has. Its `classes` are the labels as they were read, sorted by name."""
    return _source(root, read_images(root, choices), mirrorable=None)


def read_folder(root: Path) -> Source:
    """Class folders, as a published data set has them, whatever lies beside them."""
    require(root.is_dir(), f"there is no folder {root}. {EXPECTED}")
    return _source(root, FolderReader(scan(root), None, ()).read(), mirrorable=True)


def read_unlabelled(root: Path) -> Samples:
    """All the images in a folder or archive. Their labels mean nothing."""
    folder = unpacked(root) if is_archive(root) else root
    paths = images_in(folder) if folder.is_dir() else []
    require(paths, f"`unlabelled` takes a folder or archive of images, and there are none in {root}.")
    return Samples.without_labels(paths)


def _source(root: Path, reading: Reading, mirrorable: bool | None) -> Source:
    require(not reading.empty, f"no images in {listing(reading.empty)}. Add some, or remove the empty class.")
    files = {split or "train": reading.by_class(split) for split in reading.splits}
    found = f"has {listing(sorted(files))} but no train folder or rows" if files else "has no training images"
    require("train" in files, " ".join([f"{root} {found}.", *reading.notes, EXPECTED]))
    if reading.target is None and mirrorable is None:
        _refuse_to_guess(Counter({name: len(own) for name, own in files["train"].items()}), reading.column)
    kind = target_named(reading.target)
    named = [files["train"]] if kind.competes else [files["train"], *files.values()]
    classes = list(dict.fromkeys(name for own in named for name in own))
    pairs = {split: [(p, name) for name, own in files[split].items() for p in own] for split in sorted(files)}
    splits = numbered(classes, pairs)
    told = reading.layout, reading.notes, reading.left_out, reading.groups
    return Source(classes, splits, mirrorable, *told, kind.name)


def _refuse_to_guess(counts: Counter[str], column: str | None) -> None:
    for kind in TARGETS.values():
        if reason := kind.may_be_meant(counts, column):
            raise ambiguous(
                f"{reason}.", {f"target: {one.name}": one.meaning for one in (kind, TARGETS[USUAL])}
            )

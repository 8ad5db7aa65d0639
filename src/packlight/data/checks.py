"""What `check` and `fit` say of each task's images before any training."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from packlight.data.samples import Source
from packlight.data.store import open_store
from packlight.data.tasks import Selection
from packlight.errors import listing
from packlight.images.arrays import Held
from packlight.networks.classifier import Preprocess

SPLITS = ("train", "val", "test")
_TINY, _LOPSIDED = 5, 10


def describe(task: Selection) -> dict[str, Any]:
    """Its layout, classes, counts and notes. Counts are of the images found, before any are held out."""
    found = task.found
    assert found
    counts = {
        split: np.bincount(
            found.splits[split].labels if split in found.splits else [], minlength=len(found.classes)
        )
        for split in SPLITS
    }
    notes = [*found.notes, *_sizes(dict(zip(found.classes, counts["train"].tolist(), strict=True)))]
    if task.unlabelled:
        notes.append(f"{len(task.unlabelled):,} unlabelled image(s) are for a teacher to teach on.")
    if found.mirrorable is None:  # The published sets are large, and nobody would mend them.
        notes += _repeats(found)
    return {
        "layout": found.layout or task.spec.source,
        "classes": found.classes,
        "counts": {split: int(own.sum()) for split, own in counts.items()},
        "per_class": {
            name: {split: int(own[number]) for split, own in counts.items()}
            for number, name in enumerate(found.classes)
        },
        "notes": notes,
        "left_out": list(found.left_out),
    }


def unreadable(task: Selection) -> list[str]:
    """Decodes every image, unless an earlier check has and none has changed since."""
    assert task.found
    way = Preprocess(8, 8)
    return [fault for samples in task.found.splits.values() for fault in open_store(samples, way, False)[1]]


def _sizes(counts: dict[str, int]) -> Iterator[str]:
    if tiny := [name for name, count in counts.items() if count < _TINY]:
        yield (
            f"{len(tiny):,} class(es) are tiny, with fewer than {_TINY} training images: {listing(tiny, 5)}."
        )
    least, most = (pick(counts, key=counts.__getitem__) for pick in (min, max))
    if counts[most] >= _LOPSIDED * counts[least]:
        yield (
            f"The classes are lopsided: {most!r} has {counts[most]:,} training images, and {least!r} "
            f"{counts[least]:,}."
        )


def _repeats(found: Source) -> Iterator[str]:
    images = [
        (item, label, split)
        for split, samples in found.splits.items()
        for item, label in zip(samples.items, samples.labels.tolist(), strict=True)
    ]
    # Only files of one size are read.
    groups = [same for alike in _grouped(images, _size) for same in _grouped(alike, _content)]
    for column, cause in ((2, "in two splits, which flatters the scores"), (1, "under two labels")):
        if mixed := [group for group in groups if len({image[column] for image in group}) > 1]:
            pair = {image[column]: image[0] for image in mixed[0]}.values()
            yield f"{len(mixed):,} identical image(s) are {cause}, such as {listing(pair, 3)}."


def _grouped(images: Sequence[tuple[Any, int, str]], key: Any) -> list[list[tuple[Any, int, str]]]:
    groups = defaultdict(list)
    for image in images:
        with suppress(OSError):  # That is for `unreadable` to say.
            groups[image[0].digest if isinstance(image[0], Held) else key(Path(image[0]))].append(image)
    return [group for group in groups.values() if len(group) > 1]


def _size(file: Path) -> int:
    return file.stat().st_size


def _content(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).digest()

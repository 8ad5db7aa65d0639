"""What `check` and `fit` say of each task's images before any training."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from packlight.data.fingerprint import digests_of
from packlight.data.samples import Source
from packlight.data.splitting import UNLABELLED
from packlight.data.store import open_store
from packlight.data.tasks import Selection
from packlight.errors import listing
from packlight.networks.classifier import Preprocess
from packlight.networks.lopsided import LOPSIDED
from packlight.targets import TARGETS

_TINY = 5


def describe(task: Selection) -> dict[str, Any]:
    """Its layout, classes, counts and notes. Counts are of the images found, before any are held out."""
    found, splits, kind = task.found, task.splits, TARGETS[task.found.target]
    counts = {split: Counter[str]() for split in ("train", "val", "test")}
    for split, samples in found.splits.items():
        sizes = np.bincount(samples.labels) if kind.competes else samples.truth.sum(0) * kind.takes_lists
        counts[split].update(dict(zip(found.classes, map(int, sizes), strict=False)))
    per_class = {name: {split: own[name] for split, own in counts.items()} for name in found.classes}
    per_class = per_class if kind.competes or kind.takes_lists else {}
    notes = [*found.notes, *splits.notes, *_sizes({name: own["train"] for name, own in per_class.items()})]
    if UNLABELLED in splits.images:
        notes.append(f"{len(splits[UNLABELLED]):,} unlabelled image(s) are for a teacher to teach on.")
    for split, count in splits.copies.items():
        fate = "for training, and are not scored" if split != UNLABELLED else "scored, and are not taught on"
        notes.append(f"{count:,} {split} image(s) are copies of images that are {fate}.")
    if not found.is_published:  # Those are large, and nobody would mend them.
        notes += _conflicts(found)
    return {
        "layout": found.layout or task.spec.source,
        "target": found.target,
        "classes": found.classes,
        "counts": {split: len(found.splits.get(split, ())) for split in counts},
        "per_class": per_class,
        "notes": notes,
        "left_out": list(found.left_out),
    }


def unreadable(task: Selection) -> list[str]:
    """Decodes every image, unless an earlier check has and none has changed since."""
    way = Preprocess(8, 8)
    return [fault for samples in task.found.splits.values() for fault in open_store(samples, way, False)[1]]


def _sizes(counts: dict[str, int]) -> Iterator[str]:
    if tiny := [name for name, count in counts.items() if count < _TINY]:
        yield (
            f"{len(tiny):,} class(es) are tiny, with fewer than {_TINY} training images: {listing(tiny, 5)}."
        )
    least, most = (pick(counts, key=counts.__getitem__, default="") for pick in (min, max))
    if counts and counts[most] >= LOPSIDED * counts[least]:
        yield (
            f"The classes are lopsided: {most!r} has {counts[most]:,} training images, and {least!r} "
            f"{counts[least]:,}."
        )


def _conflicts(found: Source) -> Iterator[str]:
    labelled = defaultdict[bytes, dict[str, Any]](dict)
    for own in found.splits.values():
        for digest, label, item in zip(digests_of(own), map(str, own.truth.tolist()), own.items, strict=True):
            labelled[digest][label] = item
    if mixed := [copies.values() for copies in labelled.values() if len(copies) > 1]:
        yield f"{len(mixed):,} identical image(s) are under two labels, such as {listing(mixed[0], 3)}."

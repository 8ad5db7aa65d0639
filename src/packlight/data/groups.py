"""Which images belong together, and so must stay on one side of every split."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from packlight.data.cache import CacheEntry
from packlight.data.fingerprint import MANY, digests_of
from packlight.data.samples import Samples
from packlight.errors import PacklightError, listing
from packlight.files import write_atomically
from packlight.images.near_copies import THUMBNAIL_BYTES, joined, near_copies, thumbnail

_NAMED = b"\0named "  # Such a key goes before any hash, so a group keeps its side as its images change.
_SCENE = 20  # So many near copies, if they are most of a class, show one scene from a fixed camera.


def grouped(splits: Mapping[str, Samples], names: Mapping[str, str]) -> dict[str, Samples]:
    """The same with their `groups`: of images with one name in `names`, by file, and of near copies."""
    pool = pooled(splits)
    keys = [
        _NAMED + ascii(names[item]).encode() if names and item in names else digest
        for item, digest in zip(pool.items, digests_of(pool), strict=True)
    ]
    sets = copies_among(pool)
    sets = joined(sets, sets, sets[_first_alike(keys)])
    least: dict[int, bytes] = {}
    for number, key in zip(sets.tolist(), keys, strict=True):
        least[number] = min(key, least.get(number, key))
    groups = np.array([least[number] for number in sets.tolist()], object)
    parts = np.split(groups, np.cumsum([len(own) for own in splits.values()])[:-1])
    return {
        split: replace(own, groups=part) for (split, own), part in zip(splits.items(), parts, strict=True)
    }


def pooled(splits: Mapping[str, Samples]) -> Samples:
    """The images of all these splits, in order, with their hashes."""
    columns = ((own.items, own.labels, np.array(digests_of(own), object)) for own in splits.values())
    return Samples(*map(np.concatenate, zip(*columns, strict=True)))


def copies_among(samples: Samples) -> np.ndarray:
    """For each image, a number that it shares with its copies and near copies."""
    sets = _near_copies(samples)
    pairs, counts = np.unique(np.stack([sets, samples.labels]), axis=1, return_counts=True)
    scenes = pairs[0, (counts >= _SCENE) & (2 * counts > np.bincount(samples.labels)[pairs[1]])]
    sets = np.where(np.isin(sets, scenes), np.arange(len(sets)), _first_alike(sets.tolist()))
    return joined(sets, sets, sets[_first_alike(digests_of(samples))])


def _first_alike(values: list) -> np.ndarray:
    first: dict[object, int] = {}
    return np.array([first.setdefault(value, row) for row, value in enumerate(values)], np.int64)


def _near_copies(samples: Samples) -> np.ndarray:
    kept = CacheEntry(samples, "near copies").pixels.with_suffix(".copies") if len(samples) >= MANY else None
    with suppress(OSError):
        if kept and len(content := kept.read_bytes()) == 8 * len(samples):
            return np.frombuffer(content, np.int64)
    pixels = bytearray()
    with ThreadPoolExecutor(1 if samples.are_held else torch.get_num_threads()) as pool:
        for items in np.array_split(samples.items, len(samples) // MANY + 1):
            for chunk in pool.map(lambda own: b"".join(map(thumbnail, own)), np.array_split(items, 32)):
                pixels += chunk
    sets = near_copies(np.frombuffer(pixels, np.uint8).reshape(-1, THUMBNAIL_BYTES)).astype(np.int64)
    with suppress(PacklightError):  # Without a writable cache they are only found again.
        if kept:
            write_atomically(kept, sets.tobytes())
    return sets


def group_notes(splits: Mapping[str, Samples], names: Mapping[str, str]) -> Iterator[str]:
    """What `check` says of the near copies, and of groups that the given splits divide."""
    keys = {split: own.groups for split, own in splits.items() if own.groups is not None}
    if not keys:
        return
    unnamed = [
        (key, digest)
        for split, own in keys.items()
        for key, digest in zip(own, digests_of(splits[split]), strict=True)
        if not key.startswith(_NAMED)
    ]
    if copies := len({digest for _, digest in unnamed}) - len({key for key, _ in unnamed}):
        yield f"{copies:,} image(s) are near copies of others, and count as one group with them."
    trained = set(keys.pop("train"))
    for split, own in keys.items():
        items = zip(own, splits[split].items, strict=True)
        if both := {key: names.get(item, item) if names else item for key, item in items if key in trained}:
            yield (
                f"{len(both):,} group(s) have images in both train and {split}, which flatters the score: "
                f"{listing(both.values(), 3)}."
            )

"""Which of a task's images it trains on, and which it is scored on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from packlight.data.fingerprint import digests_of, with_digests
from packlight.data.groups import group_notes, grouped
from packlight.data.samples import Samples, Source
from packlight.errors import listing, require
from packlight.seeds import derive_seed
from packlight.targets import TARGETS

DEFAULT_HOLDOUT = 0.2
HELD_OUT = "held-out training images"
UNLABELLED = "unlabelled"
HELD_SPLIT = "held_out"  # The split that always has such images, where a run asks for it.
CALIBRATION = "calibration"  # Training images that a target holds back, to calibrate its answers on.
_MOST_HELD_BACK = 2000
Apart = tuple[bool, bool]  # A hold-out's `by_content` and `by_groups`.


class HoldOut(NamedTuple):
    """How training images are held out. Without a `fraction`, that happens only if there is no other split.

    With `by_content`, a hash of each image decides its side, so copies stay together, and an image keeps its
    side when others are added. Otherwise each class is shuffled and cut, which suits a published data set.
    With `by_groups` too, one hash decides for all images of a group, and near copies are a group.
    """

    fraction: float | None = None
    seed: int | None = 0
    by_content: bool = True
    by_groups: bool = True

    def chosen(self, samples: Samples, classes: list[str]) -> np.ndarray:
        """A boolean map of the images that are held out. Each class keeps an image to train on."""
        if samples.only_scored is None or not samples.only_scored.any():
            return self._drawn(samples, classes)
        held = samples.only_scored.copy()
        held[~held] = self._drawn(samples.take(~held), classes)
        return held

    def _drawn(self, samples: Samples, classes: list[str]) -> np.ndarray:
        fraction, labels = self.fraction or DEFAULT_HOLDOUT, samples.labels
        if not self.by_content:
            counts = np.bincount(labels)
            kept = np.maximum(counts - np.maximum(np.round(counts * fraction), 1), 1)
            return samples.shuffled_ranks(classes, self.seed) >= kept[labels]
        keys = samples.groups if self.by_groups and samples.groups is not None else digests_of(samples)
        draws = np.array([derive_seed(self.seed, key) / 2**63 for key in keys])
        lowest, highest = np.ones(len(classes)), np.zeros(len(classes))
        np.minimum.at(lowest, labels, draws)
        np.maximum.at(highest, labels, draws)
        # In a small class, all draws may fall on one side. One image then crosses, with all its group.
        needed = np.isin(draws, highest[(highest < fraction) | (highest == lowest)])
        return ((draws < fraction) | np.isin(draws, lowest[lowest < highest])) & ~needed

    def without_copies(self, samples: Samples, *others: Samples) -> Samples:
        """Those of `samples` that are in none of the others, if images are told apart by their content."""
        if not self.by_content:
            return samples
        samples, seen = with_digests(samples), {digest for own in others for digest in digests_of(own)}
        return samples.take(np.array([digest not in seen for digest in digests_of(samples)], bool))


@dataclass(frozen=True)
class Splits:
    """A task's `train`, `val` and `test` images, and perhaps those of this file's other splits."""

    images: dict[str, Samples]
    origins: dict[str, str]  # What really serves as each split that is scored.
    rule: HoldOut
    copies: dict[str, int] = field(default_factory=dict)  # By split, those left out as images of another.
    notes: Sequence[str] = ()

    def __getitem__(self, split: str) -> Samples:
        return self.images[split]

    @property
    def holds_out(self) -> bool:
        """Whether the task is validated on held-out training images."""
        return self.origins["val"] == HELD_OUT

    def with_held_split(self, classes: list[str]) -> "Splits":
        """The same with `HELD_SPLIT`, which is taken from the training images unless some are held out."""
        more = {HELD_SPLIT: self["val"]}
        if not self.holds_out:
            held = self.rule.chosen(self["train"], classes)
            require(held.any(), "`patience` needs two different images of a class, to hold one out.")
            more = {"train": self["train"].take(~held), HELD_SPLIT: self["train"].take(held)}
        return replace(self, images=self.images | more, origins=self.origins | {HELD_SPLIT: HELD_OUT})

    def relabelled(self, places: list[int], classes: int) -> "Splits":
        return replace(
            self, images={split: own.relabelled(places, classes) for split, own in self.images.items()}
        )


def split_images(found: Source, rule: HoldOut, per_class: int | None, unlabelled: Samples | None) -> Splits:
    """Divide the images as they are stored. By content, no image is both trained on and scored."""
    rule = rule._replace(by_content=rule.by_content and not found.is_published)
    has_groups = rule.by_content and rule.by_groups
    every = grouped(found.splits, found.groups) if has_groups else found.splits
    classes, train = found.classes, every["train"]
    counts = np.bincount(train.labels, minlength=len(classes))
    present = counts if train.values is None else np.ones(len(classes))
    empty = [name for name, count in zip(classes, present, strict=True) if not count]
    require(not empty, f"there are no training images of {listing(empty)}.")
    stored = {split: own for split, own in every.items() if split != "train"}
    scored = {split: rule.without_copies(own, train) for split, own in stored.items()}
    copies = {split: len(own) - len(scored[split]) for split, own in stored.items()}
    scored = {split: own for split, own in scored.items() if len(own)}
    held, notes = np.zeros(len(train), bool), [*group_notes({"train": train, **scored}, found.groups)]
    if train.only_scored is not None and train.only_scored.any():
        held = train.only_scored
        notes.append(
            f"Only {classes[0]!r} is trained on, and not the {held.sum():,} other training image(s)."
        )
    if rule.fraction is not None or not scored:
        held = rule.chosen(train, classes)
        unit = "group" if has_groups and found.groups else "image"
        require(held.any(), f"one {unit} a class leaves none to validate on. Add more, and not copies.")
        scored[HELD_OUT] = train.take(held)
    if per_class is not None:
        require(per_class >= 1, f"per_class must be 1 or more, not {per_class}.")
        # Held-out images go to the end of each class's shuffle.
        order = np.lexsort((train.shuffled_ranks(classes, rule.seed), held, train.labels))
        held = held | (order.argsort() - (counts.cumsum() - counts)[train.labels] >= per_class)
    origins = {
        "val": next(origin for origin in (HELD_OUT, "val", "test") if origin in scored),
        "test": next(origin for origin in ("test", "val", HELD_OUT) if origin in scored),
    }
    images = {"train": train.take(~held), **{split: scored[origin] for split, origin in origins.items()}}
    if share := TARGETS[found.target].holds_back:
        images |= _with_calibration(images["train"], rule, share, classes)
    if unlabelled:
        kept = rule.without_copies(unlabelled, *scored.values())
        require(len(kept), "all of its `unlabelled` images are validation or test images.")
        images[UNLABELLED], copies[UNLABELLED] = kept, len(unlabelled) - len(kept)
    return Splits(images, origins, rule, {split: count for split, count in copies.items() if count}, notes)


def _with_calibration(train: Samples, rule: HoldOut, share: float, classes: list[str]) -> dict[str, Samples]:
    """They are none of the scored images, or the scores of thresholds and intervals would flatter."""
    fraction, seed = min(share, _MOST_HELD_BACK / len(train)), derive_seed(rule.seed, CALIBRATION)
    held = rule._replace(fraction=fraction, seed=seed).chosen(train, classes)
    require(
        held.any(), "one image or group to train on leaves none to calibrate on. Add more, and not copies."
    )
    return {"train": train.take(~held), CALIBRATION: train.take(held)}

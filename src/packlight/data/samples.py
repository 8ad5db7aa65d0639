"""Labelled images before they are decoded."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from packlight.errors import listing, require
from packlight.images.arrays import Held
from packlight.seeds import derive_seed
from packlight.targets import USUAL, Target


@dataclass(frozen=True)
class Samples:
    """Images, as an array of paths or `Held` images, or of uint8 pixels, and the class index of each.

    Where a target's truth is no class, it is in `values`, and all `labels` are 0.
    """

    items: np.ndarray
    labels: np.ndarray
    digests: np.ndarray | None = None  # A hash of each file's content, once `with_digests` has read them.
    groups: np.ndarray | None = None  # Bytes that the images of one group share, once they are `grouped`.
    values: np.ndarray | None = None
    only_scored: np.ndarray | None = None  # Whether each is one that its target must not train on.

    @classmethod
    def of_files(cls, labels: Sequence[tuple[Any, int]]) -> "Samples":
        """From pairs of an image and its class index."""
        items = np.array([item for item, _ in labels], object)
        return cls(items, np.array([label for _, label in labels], np.int64))

    @classmethod
    def without_labels(cls, paths: Iterable[str]) -> "Samples":
        return cls.of_files([(path, 0) for path in paths])

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def are_files(self) -> bool:
        return self.items.dtype == object

    @property
    def are_held(self) -> bool:
        return any(isinstance(item, Held) for item in self.items[:1])

    @property
    def truth(self) -> np.ndarray:
        return self.labels if self.values is None else self.values

    def take(self, which: np.ndarray) -> "Samples":
        return Samples(**{name: own[which] for name, own in vars(self).items() if own is not None})

    def encoded(self, target: Target, texts: Sequence[str]) -> "Samples":
        """The same with a target's truth, where `labels` now number these texts."""
        present, places = np.unique(self.labels, return_inverse=True)
        truth = target.encode([texts[number] for number in present])[places]
        if truth.ndim == 1:
            return replace(self, labels=truth)
        return replace(
            self, labels=np.zeros_like(self.labels), values=truth, only_scored=target.only_scored(truth)
        )

    def relabelled(self, places: list[int], classes: int) -> "Samples":
        """The same images among so many classes, of which each n is now `places[n]`."""
        if self.values is None:
            return replace(self, labels=np.array(places)[self.labels])
        values = np.zeros((len(self), classes), self.values.dtype)
        values[:, places] = self.values
        return replace(self, values=values)

    @property
    def group_numbers(self) -> np.ndarray:
        """For each image, a number that it shares with its group alone."""
        if self.groups is None:
            return np.arange(len(self))
        numbers: dict[bytes, int] = {}
        return np.array([numbers.setdefault(key, len(numbers)) for key in self.groups], np.int64)

    def of_classes(self, classes: list[int]) -> "Samples":
        """The samples of these classes, labelled by their position in the list. With `values`, all stay."""
        if self.values is not None:
            return replace(self, values=self.values[:, classes])
        lookup = np.full(max(*classes, self.labels.max(initial=0)) + 1, -1)
        lookup[classes] = range(len(classes))
        return replace(self, labels=lookup[self.labels]).take(lookup[self.labels] >= 0)

    def shuffled_ranks(self, names: list[str], seed: int | None) -> np.ndarray:
        """Each sample's place in a shuffle of its class. Other classes have no effect on it."""
        ranks = np.empty(len(self), np.int64)
        counts = np.bincount(self.labels, minlength=len(names))
        members = np.split(np.argsort(self.labels, kind="stable"), counts.cumsum()[:-1])
        for name, indices in zip(names, members, strict=True):
            ranks[indices] = np.random.RandomState(derive_seed(seed, name) % 2**32).permutation(len(indices))
        return ranks


@dataclass(frozen=True)
class Source:
    """A data set as it is stored: class names, and `train` with any of `val` and `test`."""

    classes: list[str]
    splits: dict[str, Samples]
    mirrorable: bool | None = True  # Whether a mirrored image keeps its class. None if nobody knows.
    layout: str = ""  # In words, where it had to be found.
    notes: Sequence[str] = ()
    left_out: Sequence[str] = ()  # The images that have no label.
    groups: Mapping[str, str] = field(default_factory=dict)  # By file, the group that the user names.
    target: str = USUAL

    @property
    def is_published(self) -> bool:
        """Whether it is one of the named data sets, and not a user's own images."""
        return self.mirrorable is not None

    def with_target(self, kind: type[Target], wanted: Sequence[str] | None) -> "Source":
        """Its `classes`, which are the labels as they were read, become those of this target."""
        texts = [self.classes[number] for number in np.unique(self.splits["train"].labels)]
        target = kind(self.classes if kind.competes else kind.classes_in(texts, wanted))
        splits = {split: own.encoded(target, self.classes) for split, own in self.splits.items()}
        return replace(self, classes=list(target.classes), splits=splits, target=kind.name)

    def of_classes(self, chosen: list[int]) -> "Source":
        splits = {split: samples.of_classes(chosen) for split, samples in self.splits.items()}
        return replace(self, classes=[self.classes[index] for index in chosen], splits=splits)


def numbered(classes: list[str], splits: Mapping[str, list[tuple[Any, str]]]) -> dict[str, Samples]:
    """Return each split's samples, from pairs of an image and the name of its class."""
    index = {name: number for number, name in enumerate(classes)}
    strangers = {name: item for pairs in splits.values() for item, name in pairs if name not in index}
    require(
        not strangers,
        f"there are no training images of {listing(strangers)}, so there is no class for "
        f"{listing(strangers.values(), 1)}.",
    )
    return {split: Samples.of_files([(i, index[name]) for i, name in own]) for split, own in splits.items()}

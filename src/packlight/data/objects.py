"""A task whose splits are Python objects: torch datasets, Hugging Face data sets, or images and labels."""

import hashlib
import os
from collections.abc import Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Subset
from tqdm import tqdm

from packlight.data.layouts.label_text import SEVERAL
from packlight.data.samples import Source, numbered
from packlight.errors import PacklightError, listing, require
from packlight.images.arrays import Held
from packlight.images.decoding import as_pixels, opened
from packlight.images.listing import composed
from packlight.seeds import seeded_everywhere
from packlight.targets import Target

_KEYS = {
    "path": ("image", "img", "pixel_values", "path"),
    "label": ("label", "labels", "fine_label", "target"),
}
_TRIALS = 8  # The images that are read twice, to see that they stay the same.


@dataclass(frozen=True)
class _Reader:
    """The image and the label at an index of a split."""

    split: Any = field(repr=False)
    columns: Mapping[str, str | None]

    def __len__(self) -> int:
        return len(self.split[1] if isinstance(self.split, tuple) else self.split)

    def __call__(self, index: int) -> Any:
        return self.sample(index)[0]

    def sample(self, index: int) -> tuple[Any, Any]:
        if isinstance(self.split, tuple):
            return self.split[0][index], self.split[1][index]
        sample = self.split[index]
        if isinstance(sample, Mapping):
            return sample[self.key("path", sample)], sample[self.key("label", sample)]
        require(
            isinstance(sample, tuple | list) and len(sample) >= 2 and not any(self.columns.values()),
            f"a sample is an (image, label) pair, or a dict whose keys `path_column` and `label_column` may "
            f"name. This is {type(sample).__name__}.",
        )
        return sample[0], sample[1]

    def key(self, role: str, sample: Mapping[str, Any]) -> str:
        given = self.columns[role]
        found = next((key for key in ([given] if given else _KEYS[role]) if key in sample), None)
        if found is None:
            raise PacklightError(f"a sample has the keys {listing(sample)}. Name one with `{role}_column`.")
        return found

    def names(self) -> list[str] | None:
        """The data set's own names for its labels."""
        split = self.split
        while isinstance(split, Subset):
            split = split.dataset
        if isinstance(features := getattr(split, "features", None), Mapping):
            return getattr(features[self.key("label", features)], "names", None)
        return None if getattr(split, "target_transform", None) else getattr(split, "classes", None)


def read_objects(
    splits: Mapping[str, Any],
    classes: list[str] | None,
    columns: Mapping[str, str | None],
    kind: type[Target],
) -> Source:
    """Reads every sample once. `classes` names numbered labels, unless it picks from the data's own names."""
    readers = {name: _reader(name, split, columns) for name, split in splits.items()}
    usual = [composed(str(name)) for name in readers["train"].names() or ()]
    given = [composed(str(name)) for name in classes or ()]
    renames = bool(given) and not set(given) <= set(usual)
    found, notes = {}, []
    for split, reader in readers.items():
        own = [composed(str(name)) for name in reader.names() or usual]
        try:
            items, labels = _samples(reader)
            texts = [kind.text_of(label, given if renames else own) for label in labels]
            labels = [
                _plain(label if text is None else text) for label, text in zip(labels, texts, strict=True)
            ]
            if renames and usual and own != usual:  # Its numbers are not those of the training split.
                labels = [usual.index(own[label]) if isinstance(label, int) else label for label in labels]
            names = [_named(label, given if renames else own) for label in labels]
        except (PacklightError, ValueError) as error:
            raise PacklightError(f"its {split} split: {error}") from None
        found[split] = [(item, name) for item, name in zip(items, names, strict=True) if name is not None]
        if missing := names.count(None):
            notes.append(f"{missing:,} image(s) of the {split} split have no label, and are left out.")
    present = {name for _, name in found["train"]}
    first = given if renames and kind.competes else [name for name in usual if name in present]
    rest = sorted(present, key=lambda name: (len(name), name) if name.isdecimal() else (0, name))
    scored = [] if kind.competes else [name for own in found.values() for _, name in own]
    classes = list(dict.fromkeys([*first, *rest, *scored]))
    return Source(classes, numbered(classes, found), None, "Python objects", notes, target=kind.name)


def _reader(name: str, split: Any, columns: Mapping[str, str | None]) -> _Reader:
    if isinstance(split, tuple):
        is_pair = len(split) == 2 and all(isinstance(one, Sized) for one in split)
        require(
            is_pair and len(split[0]) == len(split[1]),
            f"its {name} split is a tuple, so it must be images and as many labels.",
        )
        # A pandas column would be indexed by its own row names.
        return _Reader(tuple(one.tolist() if hasattr(one, "iloc") else one for one in split), columns)
    require(
        isinstance(split, Sized)
        and hasattr(split, "__getitem__")
        and not isinstance(split, IterableDataset | str | Mapping),
        f"its {name} split must be a data set with a length and an index, or (images, labels), and not "
        f"{type(split).__name__}. A folder goes in `root`.",
    )
    return _Reader(split, columns)


def _samples(reader: _Reader) -> tuple[list[Any], list[Any]]:
    items, labels = list[Any](), []
    with seeded_everywhere("objects"):  # The caller's random streams stay as they are.
        for index in tqdm(range(len(reader)), desc="Reading samples", delay=2, leave=False, disable=None):
            image, label = reader.sample(index)
            is_path = isinstance(image, str | os.PathLike)
            items.append(os.fspath(image) if is_path else Held(reader, index, _digest(image)))
            labels.append(label)
        for item in items[:: max(len(items) // _TRIALS, 1)]:
            require(
                not isinstance(item, Held)
                or all(_digest(reader(item.index)) == item.digest for _ in range(3)),
                "an image changes each time that it is read. Take the random transform out of the data set, "
                "and give it as `augment`.",
            )
    return items, labels


def _digest(image: Any) -> bytes:
    """Hash the pixels as stored checkpoints do, and the low bytes too if the image lies in those."""
    pixels = as_pixels(image)
    digest = hashlib.sha256(ascii(pixels.shape).encode() + pixels.tobytes())
    with opened(image) as (decoded, deep):
        if deep and deep.apparent_bits < 16:
            digest.update(deep.samples((0, 0, *decoded.size)).tobytes())
    return digest.digest()


def _plain(label: Any) -> int | str | None:
    """None for a missing label, such as the -1 of Hugging Face's test splits."""
    if label is None or isinstance(label, str):
        return composed(str(label)) if label else None
    values = np.asarray(label).reshape(-1).tolist()
    if len(values) > 1 and sorted(values) == [0] * (len(values) - 1) + [1]:  # One-hot.
        return values.index(1)
    require(len(values) == 1, f"{label!r:.60} is no single label. {SEVERAL}.")
    (value,) = values
    if not isinstance(value, int | float):
        return _plain(str(value))
    require(
        np.isnan(value) or float(value).is_integer(),
        f"the label {value} is no class. To predict it, set `target: number`.",
    )
    return None if np.isnan(value) or value == -1 else int(float(value))


def _named(label: int | str | None, names: list[str]) -> str | None:
    if not isinstance(label, int):
        return label
    require(
        not names or 0 <= label < len(names), f"the label {label} is none of {len(names)} classes, from 0."
    )
    return names[label] if names else str(label)

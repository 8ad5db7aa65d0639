"""Labelled images for a trained task: one split of a folder, table or archive, matched to its classes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from packlight.data.fingerprint import with_digests
from packlight.data.groups import grouped
from packlight.data.layouts.finding import read_images
from packlight.data.layouts.folders import EXPECTED
from packlight.data.layouts.grouping import add_groups
from packlight.data.layouts.label_files import LabelFiles
from packlight.data.layouts.locating import tidy
from packlight.data.layouts.reading import Choices, Label, Reading
from packlight.data.layouts.splits import has_splits
from packlight.data.samples import Samples
from packlight.errors import PacklightError, naming, require
from packlight.images.listing import composed, is_image, scan, visible_entries
from packlight.targets import Target


class Labelled(NamedTuple):
    """The class of each image file, their split if the source has splits, and the reader's notes.

    `names` has the group that the user names for a file.
    """

    labels: dict[str, str]
    split: str | None
    notes: list[str]
    names: dict[str, str]

    def samples(self, target: Target) -> Samples:
        """Its images with this target's truth, in their groups. Those of other rival classes are left out."""
        texts = target.classes if target.competes else [*dict.fromkeys(self.labels.values())]
        places = {text: place for place, text in enumerate(texts)}
        own = Samples.of_files([(file, places[text]) for file, text in self.labels.items() if text in places])
        return grouped({"": with_digests(own.encoded(target, texts))}, self.names)[""]


def read_splits(
    path: Path, classes: Sequence[str], choices: Choices, as_trained: Mapping[str, str] | None = None
) -> tuple[dict[str | None, dict[str, str]], list[str], dict[str, str]]:
    """By split, the class of each image at `path`, with `classes` first. Then the notes and the groups.

    `as_trained` is the setting that named a task's groups. It applies if it fits, and `choices` name none.
    """
    if as_trained and not choices.grouping:
        with suppress(PacklightError):
            return read_splits(path, classes, Choices(**{**vars(choices), **as_trained}))
    known = {composed(name): name for name in classes}
    reading = _read(path, choices, known)
    require(reading.labels, f"{path} has no labelled images. {EXPECTED}")
    given = path if path.is_dir() else path.parent
    home = tidy(given)

    def as_given(file: Path) -> str:
        return str(given / file.relative_to(home) if file.is_relative_to(home) else file)

    def labels(files: dict[str, list[str]]) -> dict[str, str]:
        names = known | {name: name for name in files if name not in known}
        return {as_given(Path(file)): names[name] for name in names for file in files.get(name, [])}

    groups = {as_given(Path(file)): name for file, name in reading.groups.items()}
    return {split: labels(reading.by_class(split)) for split in reading.splits}, reading.notes, groups


def require_known(path: Path, texts: Iterable[str], target: Target) -> None:
    with naming(str(path)):
        target.encode([*dict.fromkeys(texts)])


def read_training_images(
    path: Path, target: Target, choices: Choices, as_trained: Mapping[str, str]
) -> Labelled:
    """The images at `path`, from its train split if it has splits. Without classes any names will do."""
    splits, notes, names = read_splits(path, target.classes, replace(choices, target=target.name), as_trained)
    split = None if splits.keys() == {None} else "train"
    require(split in splits, f"{path} has no train split, and only training images will do.")
    if target.classes:
        require_known(path, splits[split].values(), target)
    return Labelled(splits[split], split, notes, names)


def _read(path: Path, choices: Choices, known: Collection[str]) -> Reading:
    """Like `read_images`, which would not take the folder of a single class."""
    name = composed(tidy(path).name)
    if (
        replace(choices, group_pattern=None, target=None) == Choices()
        and path.is_dir()
        and (not known or name in known)
    ):
        entries = visible_entries(path)
        holds_classes = any(one.is_dir() and (not known or composed(one.name) in known) for one in entries)
        if any(map(is_image, entries)) and not holds_classes:
            folder = scan(tidy(path))
            if not (has_splits(folder) or (files := LabelFiles(folder, choices)).sure):
                files.refuse_unread([], dict.fromkeys(folder.images(), name), None)
                reading = Reading("one class's folder", dict.fromkeys(folder.images(), Label(name)))
                add_groups(reading, [], choices, tidy(path).parent)
                return reading
    return read_images(path, choices, known)

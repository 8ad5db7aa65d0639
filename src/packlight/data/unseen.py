"""Which of the labelled images that `evaluate` is given a task has not been trained on."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from packlight.data.fingerprint import digests_of
from packlight.data.labelled import Labelled, read_splits, require_known
from packlight.data.layouts.names import split_and_rest
from packlight.data.layouts.reading import Choices
from packlight.data.recognising import is_recognised, recorded_grouping, recorded_rule
from packlight.data.samples import Samples
from packlight.errors import PacklightError, listing, require
from packlight.images.listing import composed, images_in, visible_entries
from packlight.targets import Target

Trained = Sequence[tuple[Target, Mapping[str, Any]]]  # Each task's target and recorded results.
_PREFERRED = ("test", "val", "train", None)


def read_for_scoring(
    path: Path, whole: Target, tasks: Trained, split: str | None, choices: Choices
) -> Labelled:
    """One split of the images at `path`: `split`, or else test, or else val.

    A task's own unsplit folder is divided again as in training, and no copy of a training image is scored.
    `whole` has the classes of all these tasks.
    """
    classes, choices = whole.classes, replace(choices, target=whole.name)
    as_trained = next(filter(None, (recorded_grouping(results) for _, results in tasks)), None)
    splits, notes, names = read_splits(path, classes, choices, as_trained)
    unsplit = splits.get(None) or splits.get("train", {})
    if splits.keys() <= {None, "train"} and (held := _held_out(path, unsplit, tasks, choices)):
        sides = {"val": held.__contains__, "train": lambda file: file not in held}
        splits = {side: {file: unsplit[file] for file in filter(own, unsplit)} for side, own in sides.items()}
        notes = [*notes, "The task was trained on these images. Those that it held out are their val split."]
    elif None in splits and (named := _split_around(path, classes)):
        splits = {named[0]: unsplit, **({"train": named[1]} if named[0] != "train" else {})}
        split = split or named[0]
    present = [one for one in _PREFERRED if one in splits]
    require(
        split in (None, *present),
        f"{path} has no {split} split. "
        + ("Leave out --split to score all of it." if None in splits else f"It has {listing(present)}."),
    )
    split = split or present[0]
    labels = splits[split]
    require_known(path, labels.values(), whole)
    if split in ("val", "test"):
        trained = set(digests_of(Samples.without_labels(splits.get("train", {}))))
        digests = zip(labels, digests_of(Samples.without_labels(labels)), strict=True)
        labels = {file: labels[file] for file, digest in digests if digest not in trained}
        if copies := len(splits[split]) - len(labels):
            notes = [*notes, f"{copies:,} image(s) are copies of training images, and are not scored."]
    require(labels, f"all {split} images of {path} are training images. --split train scores those.")
    return Labelled(labels, split, notes, names)


def _held_out(path: Path, labels: dict[str, str], tasks: Trained, choices: Choices) -> set[str]:
    """The images that these tasks held out, of those tasks that recognise the images as their own."""
    held, every = set[str](), _with_other_classes(path, labels)
    whole, ungrouped = (
        path if every is labels else path.parent,
        replace(choices, group_column=None, group_pattern=None),
    )

    @cache
    def samples_of(classes: tuple[str, ...], **as_trained: str) -> Samples:
        names: dict[str, str] = {}
        with suppress(PacklightError):  # The folders beside a class's may be no data set.
            names = read_splits(whole, classes, ungrouped, as_trained)[2]
        return Labelled(every, None, [], names).samples(choices.kind(classes))

    for target, results in tasks:
        classes = target.classes
        if (rule := recorded_rule(results)) and not (
            target.competes and set(classes).isdisjoint(every.values())
        ):
            samples = samples_of(tuple(classes), **recorded_grouping(results))
            chosen = samples.take(rule.chosen(samples, list(classes)))
            held.update(chosen.items if is_recognised(chosen, results) else ())
    return held


def _with_other_classes(path: Path, labels: dict[str, str]) -> dict[str, str]:
    """For the folder of one class, also the images of the folders beside it."""
    if set(labels.values()) != {composed(path.name)}:
        return labels
    beside = (one for one in visible_entries(path.parent) if one.is_dir() and one.name != path.name)
    return labels | {file: composed(one.name) for one in beside for file in images_in(Path(one.path))}


def _split_around(path: Path, classes: Sequence[str]) -> tuple[str, dict[str, str]] | None:
    """The split that a folder, or one class's folder, is named as, and the training images beside that."""
    folder = path.absolute().parent if composed(path.name) in classes else path.absolute()
    split, rest = split_and_rest(folder.name)
    if not (split and folder.is_dir()) or rest:
        return None
    trains = (one for one in visible_entries(folder.parent) if split_and_rest(one.name) == ("train", ()))
    return split, {file: "" for one in trains if one.is_dir() for file in images_in(Path(one.path))}

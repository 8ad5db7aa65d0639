"""From the entries of `data.tasks` to tasks: which classes, and which images in which split."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from packlight.data.fingerprint import with_digests_of_all
from packlight.data.layouts.reading import GROUPING, Choices, Layout
from packlight.data.objects import read_objects
from packlight.data.own_images import read_own, read_unlabelled
from packlight.data.samples import Source
from packlight.data.sources import SOURCES
from packlight.data.splitting import HoldOut, Splits, split_images
from packlight.errors import PacklightError, listing, naming, nearest, refuse_empty, require
from packlight.files import user_path
from packlight.images.listing import composed
from packlight.targets import Target, target_named

Augmentation = Literal["crop", "shift", "flip", "resized_crop"]

_OWN = ("folder", "csv")
_SPLITS = ("train", "val", "test")
DEFAULT_ROOT = "data"


@dataclass
class TaskSpec:
    """One entry of `data.tasks`.

    Args:
        name: The task's name in results and in the pack. With `split`, the stem of the names.
        source: folder, csv, digits, mnist, fashion_mnist, cifar10, cifar100, imagenet, places365, cub200,
            stanford_cars or flowers102.
        root: The folder, table or archive, relative to `data.root`.
        classes: Keep only these classes, in this order: names, or indices from 0.
        per_class: Keep only this many training images of each class.
        split: Cut the classes, in order, into this many tasks, named NAME-1, NAME-2 and so on.
        augment: Replaces `data.augment` for this task.
        resize: Replaces `data.resize` for this task.
        keep_aspect: Replaces `data.keep_aspect` for this task.
        layout: Where the labels are, if the folders allow two readings. Tables are then ignored.
        images: Only the images in this folder of the root, or that match this pattern, like '*.jpg'.
        table: The table within the root that has the labels.
        path_column: The table's column of images, by its name or, without a header, its number from 1.
        label_column: Its column of labels.
        split_column: Its column that says train, val or test.
        group_column: Its column of groups, such as patients. Null is one that is named so.
        group_pattern: Or a regular expression, whose first brackets match it in a path within the root.
        unlabelled: A folder or archive of images without labels, on which the task's teacher teaches.
        target: What it predicts: class, labels (several an image), number, or normal (it learns from good
            images alone). Null is class, or labels where a table gives an image several.
    """

    name: str
    source: str = "folder"
    root: str | None = None
    classes: list[str] | None = None
    per_class: int | None = None
    split: int | None = None
    augment: list[Augmentation] | None = None
    resize: int | None = None
    keep_aspect: bool | None = None
    layout: Layout | None = None
    images: str | None = None
    table: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    unlabelled: str | None = None
    group_column: str | None = None
    group_pattern: str | None = None
    target: str | None = None

    def __post_init__(self) -> None:
        refuse_empty("data.tasks", TaskSpec, vars(self))


@dataclass
class GivenTask(TaskSpec):
    """An entry from Python, whose splits are data sets or (images, labels). `classes` names their labels."""

    train: Any = None
    val: Any = None
    test: Any = None

    @cached_property
    def given(self) -> Source:
        of_files = ("root", "layout", "images", "table", "split_column", *GROUPING)
        unused = [key for key in of_files if getattr(self, key)]
        require(
            not unused and self.source == "folder",
            f"its splits are given, so leave out {listing(unused or ['source'])}.",
        )
        require(self.train is not None, "it needs a `train` split.")
        splits = {split: own for split in _SPLITS if (own := getattr(self, split)) is not None}
        columns = {"path": self.path_column, "label": self.label_column}
        return with_digests_of_all(read_objects(splits, self.classes, columns, target_named(self.target)))


def as_spec(entry: TaskSpec | dict[str, Any]) -> TaskSpec:
    if not isinstance(entry, dict):
        return entry
    return (TaskSpec if entry.keys().isdisjoint(_SPLITS) else GivenTask)(**entry)


class Selection(NamedTuple):
    """The images of one task. `found` has them as they are stored, before any are held out."""

    name: str
    spec: TaskSpec
    found: Source
    splits: Splits

    @property
    def classes(self) -> list[str]:
        return self.found.classes


def select_tasks(
    specs: list[TaskSpec],
    root: str | None,
    rule: HoldOut = HoldOut(),  # noqa: B008
    targets: Mapping[str, str] | None = None,
) -> list[Selection]:
    """List the images of every task, reading each source once. `targets` are those of trained tasks."""
    require(specs, "data.tasks is empty: list at least one task.")
    read, tasks, home = cache(_read), [], user_path(root or ".")
    for spec in specs:
        require(spec.name.strip(), "a task's name is empty.")
        with naming(f"task {spec.name!r}"):
            target = spec.target or (targets or {}).get(spec.name if spec.split is None else f"{spec.name}-1")
            if isinstance(spec, GivenTask):
                source = spec.given
            else:
                kind, own = _source_name(spec.source), spec.root or (root and ".")
                require(own or kind not in _OWN, "it needs a root: its folder, table or archive.")
                source = read(
                    kind, user_path(own or DEFAULT_ROOT, home), replace(Choices.of(spec), target=target)
                )
            wanted = spec.classes and [composed(str(name)) for name in spec.classes]
            source = source.with_target(predicted := target_named(target or source.target), wanted)
            more = read_unlabelled(user_path(spec.unlabelled, home)) if spec.unlabelled else None
            for name, classes in _class_groups(spec, source, predicted):
                found = source.of_classes(classes)
                tasks.append(Selection(name, spec, found, split_images(found, rule, spec.per_class, more)))
    repeated = [name for name, count in Counter(task.name for task in tasks).items() if count > 1]
    require(not repeated, f"the task name {listing(repeated)} is repeated: give each task its own.")
    return tasks


def _read(kind: str, place: Path, choices: Choices) -> Source:
    if kind in _OWN:
        return with_digests_of_all(read_own(place, choices))
    given = [name for name, value in vars(choices).items() if value is not None and name != "target"]
    require(not given, f"the source {kind} has a layout of its own, so leave out {listing(given)}.")
    return SOURCES[kind](place)


def in_order(tasks: list[Selection], order: list[str] | None) -> list[Selection]:
    """The tasks that `data.order` names, or all of them."""
    if order is None:
        return tasks
    by_name = {task.name: task for task in tasks}
    require(order and len(set(order)) == len(order), "data.order must name one task or more, each once.")
    for name in order:
        if name not in by_name:
            raise PacklightError(f"data.order: no task is {name!r}. {nearest(name, by_name)}")
    return [by_name[name] for name in order]


def _source_name(given: str) -> str:
    names = {re.sub("[-_]", "", name): name for name in SOURCES}
    key = re.sub("[-_]", "", given.lower())
    require(key in names, f"unknown source {given!r}. Choose from {listing(SOURCES, 20)}.")
    return names[key]


def _class_groups(spec: TaskSpec, source: Source, kind: type[Target]) -> list[tuple[str, list[int]]]:
    names = source.classes if spec.classes is None else spec.classes
    chosen = [_class_index(composed(str(name)), source.classes) for name in names]
    require(len(set(chosen)) == len(chosen), "`classes` names a class twice.")
    parts = 1 if spec.split is None else spec.split
    require(parts >= 1, f"split must be 1 or more, not {parts}.")
    require(
        len(chosen) >= (1 + kind.competes) * parts,
        f"a task needs {'two classes' if kind.competes else 'one class'} or more, and there are "
        f"{len(chosen)} for {parts} task(s).",
    )
    if spec.split is None:
        return [(spec.name, chosen)]
    return [(f"{spec.name}-{n}", part.tolist()) for n, part in enumerate(np.array_split(chosen, parts), 1)]


def _class_index(name: str, classes: list[str]) -> int:
    if name in classes:
        return classes.index(name)
    # Where classes have numbers for names, a number that is none of them is a mistake, not an index.
    if name.isdecimal() and int(name) < len(classes) and not any(known.isdecimal() for known in classes):
        return int(name)
    raise PacklightError(f"there is no class {name!r}. {nearest(name, classes)}")

"""From the entries of `data.tasks` to tasks: which classes, and which images in which split."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from packlight.data.layouts.reading import Choices, Layout
from packlight.data.objects import read_objects
from packlight.data.own_images import read_own, read_unlabelled
from packlight.data.samples import Samples, Source
from packlight.data.sources import SOURCES
from packlight.errors import PacklightError, listing, nearest, refuse_empty, require
from packlight.files import user_path
from packlight.images.listing import composed

Augmentation = Literal["crop", "flip", "resized_crop"]

_OWN = ("folder", "csv")
DEFAULT_ROOT = "data"
DEFAULT_HOLDOUT = 0.2
HELD_OUT = "held-out training images"
UNLABELLED = "unlabelled"
HELD_SPLIT = "held_out"  # The split that always has such images, where a run asks for it.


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
        unlabelled: A folder or archive of images without labels, on which the task's teacher teaches.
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
        unused = [key for key in ("root", "layout", "images", "table", "split_column") if getattr(self, key)]
        require(
            not unused and self.source == "folder",
            f"its splits are given, so leave out {listing(unused or ['source'])}.",
        )
        require(self.train is not None, "it needs a `train` split.")
        splits = {
            split: own for split in ("train", "val", "test") if (own := getattr(self, split)) is not None
        }
        return read_objects(splits, self.classes, {"path": self.path_column, "label": self.label_column})


def as_spec(entry: TaskSpec | dict[str, Any]) -> TaskSpec:
    if not isinstance(entry, dict):
        return entry
    return (TaskSpec if entry.keys().isdisjoint(("train", "val", "test")) else GivenTask)(**entry)


@dataclass(frozen=True)
class Selection:
    """The images of one task. `origins` says what really serves as `val` and as `test`."""

    name: str
    spec: TaskSpec
    classes: list[str]
    splits: dict[str, Samples]
    origins: dict[str, str]
    mirrorable: bool | None
    found: Source | None = None  # Its classes' images as they are stored, before any are held out.
    unlabelled: Samples | None = None

    @property
    def holds_out(self) -> bool:
        """Whether it is validated on held-out training images."""
        return self.origins["val"] == HELD_OUT

    def with_held_split(self, seed: int | None) -> "Selection":
        """The same with `HELD_SPLIT`, which is taken from the training images unless some are held out."""
        if self.holds_out:
            splits = {HELD_SPLIT: self.splits["val"]} if self.splits else {}
        else:
            train = self.splits["train"]
            kept = train.shuffled_ranks(self.classes, seed) < _kept(np.bincount(train.labels))[train.labels]
            require(
                not kept.all(), f"task {self.name!r}: one image a class leaves none to hold out. Add more."
            )
            splits = {"train": train.take(kept), HELD_SPLIT: train.take(~kept)}
        return replace(self, splits=self.splits | splits, origins=self.origins | {HELD_SPLIT: HELD_OUT})

    def labelled_as(self, classes: list[str]) -> "Selection":
        """The same images, labelled by their class's place in a trained task's `classes`."""
        unknown = [name for name in self.classes if name not in classes]
        require(not unknown, f"task {self.name!r} was trained without the classes {listing(unknown)}.")
        places = np.array([classes.index(name) for name in self.classes])
        splits = {split: Samples(own.items, places[own.labels]) for split, own in self.splits.items()}
        return replace(self, classes=classes, splits=splits)


def select_tasks(
    specs: list[TaskSpec], root: str | None, holdout: float | None, seed: int | None
) -> list[Selection]:
    """List the images of every task, reading each source once. Nothing is decoded yet."""
    require(specs, "data.tasks is empty: list at least one task.")
    read, tasks = cache(_read), []
    for spec in specs:
        require(spec.name.strip(), "a task's name is empty.")
        try:
            if isinstance(spec, GivenTask):
                source = spec.given
            else:
                kind = _source_name(spec.source)
                require(
                    kind not in _OWN or spec.root or root, "it needs a root: its folder, table or archive."
                )
                place = user_path(spec.root or ("." if root else DEFAULT_ROOT), user_path(root or "."))
                source = read(kind, place, Choices.of(spec))
            more = (
                read_unlabelled(user_path(spec.unlabelled, user_path(root or ".")))
                if spec.unlabelled
                else None
            )
            for name, classes in _class_groups(spec, source):
                tasks.append(replace(_select(name, spec, source, classes, holdout, seed), unlabelled=more))
        except PacklightError as error:
            raise PacklightError(f"task {spec.name!r}: {error}") from None
    repeated = [name for name, count in Counter(task.name for task in tasks).items() if count > 1]
    require(not repeated, f"the task name {listing(repeated)} is repeated: give each task its own.")
    return tasks


def _read(kind: str, place: Path, choices: Choices) -> Source:
    if kind in _OWN:
        return read_own(place, choices)
    given = [name for name, value in vars(choices).items() if value is not None]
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


def _class_groups(spec: TaskSpec, source: Source) -> list[tuple[str, list[int]]]:
    names = source.classes if spec.classes is None else spec.classes
    chosen = [_class_index(composed(str(name)), source.classes) for name in names]
    require(len(set(chosen)) == len(chosen), "`classes` names a class twice.")
    parts = 1 if spec.split is None else spec.split
    require(parts >= 1, f"split must be 1 or more, not {parts}.")
    require(
        len(chosen) >= 2 * parts,
        f"a task needs two classes or more, and there are {len(chosen)} for {parts} task(s).",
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


def _kept(counts: np.ndarray, holdout: float = DEFAULT_HOLDOUT) -> np.ndarray:
    """How many images of each class are left to train on."""
    return np.maximum(counts - np.maximum(np.round(counts * holdout), 1), 1)


def _select(
    name: str, spec: TaskSpec, source: Source, chosen: list[int], holdout: float | None, seed: int | None
) -> Selection:
    classes = [source.classes[index] for index in chosen]
    stored = {split: samples.of_classes(chosen) for split, samples in source.splits.items()}
    found, train = replace(source, classes=classes, splits=dict(stored)), stored.pop("train")
    stored = {split: samples for split, samples in stored.items() if len(samples)}
    ranks = train.shuffled_ranks(classes, seed)
    counts = np.bincount(train.labels, minlength=len(classes))
    empty = [name for name, count in zip(classes, counts, strict=True) if not count]
    require(not empty, f"there are no training images of {listing(empty)}.")
    if holdout is not None or not stored:
        counts = _kept(counts, holdout or DEFAULT_HOLDOUT)
        stored[HELD_OUT] = train.take(ranks >= counts[train.labels])
        require(len(stored[HELD_OUT]), "one image a class leaves none to validate on. Add more.")
    if spec.per_class is not None:
        require(spec.per_class >= 1, f"per_class must be 1 or more, not {spec.per_class}.")
        counts = np.minimum(counts, spec.per_class)
    origins = {
        "val": next(origin for origin in (HELD_OUT, "val", "test") if origin in stored),
        "test": next(origin for origin in ("test", "val", HELD_OUT) if origin in stored),
    }
    splits = {split: stored[origin] for split, origin in origins.items()}
    splits["train"] = train.take(ranks < counts[train.labels])
    return Selection(name, spec, classes, splits, origins, source.mirrorable, found)

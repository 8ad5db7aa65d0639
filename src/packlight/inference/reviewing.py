"""Which of a task's training images may have a wrong label, and which are copies."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from packlight.data.groups import copies_among, grouped, pooled
from packlight.data.labelled import read_splits
from packlight.data.layouts.reading import Choices
from packlight.data.recognising import recorded_grouping
from packlight.data.samples import Samples, numbered
from packlight.data.store import open_store
from packlight.errors import listing, require
from packlight.images.augment import centre_crop
from packlight.inference.task_networks import Device, TaskNetworks
from packlight.networks.classifier import as_floats
from packlight.networks.leaving_out import groups_by_class
from packlight.targets.protocol import Examples, Target

_AT_ONCE, _BATCH = 10_000, 32  # More images are judged in parts, each by its own regression.


class Suspect(NamedTuple):
    """`score` is how likely `suggested` is against `label`, to a model that has not seen the image."""

    path: str
    label: str
    suggested: str
    score: float


@dataclass(frozen=True)
class Review:
    """`suspects` starts with the likeliest mistake."""

    task: str
    samples: int
    suspects: list[Suspect]
    duplicates: list[list[str]]
    unreadable: list[str]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "suspects": [one._asdict() for one in self.suspects]}


def review_images(pack: TaskNetworks, task: str, path: Path, choices: Choices, device: Device) -> Review:
    """Judge the training images at `path` by the pack's shared features, and not by the task's own."""
    target, as_trained = pack.task(task).as_target(), recorded_grouping(pack.task(task).results)
    found, notes, names = read_splits(path, target.classes, replace(choices, target=target.name), as_trained)
    require(found.keys() & {None, "train"}, f"{path} has no train split, and only training images will do.")
    classes = list(dict.fromkeys(name for own in found.values() for name in own.values()))
    splits = numbered(classes, {split or "train": [*own.items()] for split, own in found.items()})
    if target.learns:  # The images may have classes that the task has not learnt yet.
        target = replace(target, classes=target.classes_in(classes, None))
    splits = grouped({split: own.encoded(target, classes) for split, own in splits.items()}, names)
    if not pack.contents.base and pack.tasks[0] == task:
        notes = [
            *notes,
            "The pack has no base, and its features have learnt these labels. Fewer mistakes show.",
        ]
    predictor, way = pack.for_tasks(task).predictor(device), pack.preprocess(task)
    train, judged, suspects, unreadable = splits["train"], 0, list[Suspect](), list[str]()
    train = train if train.only_scored is None else train.take(~train.only_scored)
    require(len(train), f"{path} has no training images of {listing(target.classes)}.")
    parts = train.group_numbers % -(len(train) // -_AT_ONCE)
    for part in np.unique(parts):
        store, faults = open_store(train.take(parts == part), way, in_memory=True)
        unreadable, judged = unreadable + faults, judged + len(store)
        if len(store):
            batches = tqdm(torch.arange(len(store)).split(_BATCH), unit="batch", leave=False, disable=None)
            images = (as_floats(centre_crop(store.pixels(rows), way)) for rows in batches)
            features = torch.cat([predictor.unadapted(batch).cpu().float() for batch in images])
            suspects += _suspects(features, store.samples, target)
    require(judged, f"none of the {len(unreadable)} image(s) could be read: {listing(unreadable, 3)}")
    counts = groups_by_class(torch.tensor(train.labels), torch.tensor(train.group_numbers), len(classes))
    if lone := [name for name, count in zip(classes, counts, strict=True) if target.competes and count == 1]:
        notes = [*notes, f"A class of one image or group cannot be judged: {listing(lone)}."]
    suspects.sort(key=lambda one: -one.score)
    return Review(task, judged, suspects, _duplicates(pooled(splits)), unreadable, notes)


def _suspects(features: Tensor, samples: Samples, target: Target) -> Iterator[Suspect]:
    seen = Examples(features, torch.from_numpy(samples.truth), torch.from_numpy(samples.group_numbers))
    return (
        Suspect(samples.items[one.row], one.label, one.answer, one.score) for one in target.suspects(seen)
    )


def _duplicates(samples: Samples) -> list[list[str]]:
    sets = defaultdict(list)
    for number, item in zip(copies_among(samples).tolist(), samples.items, strict=True):
        sets[number].append(item)
    return [items for items in sets.values() if len(items) > 1]

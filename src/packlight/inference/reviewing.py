"""Which of a task's training images may have a wrong label, and which are copies."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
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
from packlight.networks.head_fitting import spreads
from packlight.networks.leaving_out import groups_by_class
from packlight.networks.lopsided import lopsided_counts
from packlight.networks.ridge_head import Ridge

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


def doubts(features: Tensor, labels: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """For each image, the best other class and its log odds against the label, from all other groups.

    The odds are 0 in a class of one group, which nothing is left to vouch for.
    """
    present, labels = labels.unique(return_inverse=True)
    if len(present) < 2:
        return present[labels], torch.full((len(labels),), -torch.inf)
    points = F.normalize((features - features.mean(0)) / spreads(features), dim=1)
    ridge = Ridge(points, labels, len(present), bool(lopsided_counts(labels.numpy())), groups)
    scale, shifts, penalty = ridge.calibration()
    logits = scale * ridge.left_out(penalty) + torch.tensor(shifts)
    best, others = logits.scatter(1, labels[:, None], -torch.inf).max(1)
    is_judged = groups_by_class(labels, groups, len(present))[labels] > 1
    return present[others], (best - logits.gather(1, labels[:, None])[:, 0]).where(is_judged, -torch.inf)


def review_images(pack: TaskNetworks, task: str, path: Path, choices: Choices, device: Device) -> Review:
    """Judge the training images at `path` by the pack's shared features, and not by the task's own."""
    found, notes, names = read_splits(
        path, pack.classes(task), choices, recorded_grouping(pack.task(task).results)
    )
    require(found.keys() & {None, "train"}, f"{path} has no train split, and only training images will do.")
    classes = list(dict.fromkeys(name for own in found.values() for name in own.values()))
    splits = grouped(numbered(classes, {s or "train": [*own.items()] for s, own in found.items()}), names)
    if not pack.contents.base and pack.tasks[0] == task:
        notes = [
            *notes,
            "The pack has no base, and its features have learnt these labels. Fewer mistakes show.",
        ]
    predictor, way = pack.for_tasks(task).predictor(device), pack.preprocess(task)
    train, judged, suspects, unreadable = splits["train"], 0, list[Suspect](), list[str]()
    parts = train.group_numbers % -(len(train) // -_AT_ONCE)
    for part in np.unique(parts):
        store, faults = open_store(train.take(parts == part), way, in_memory=True)
        unreadable, judged = unreadable + faults, judged + len(store)
        if len(store):
            batches = tqdm(torch.arange(len(store)).split(_BATCH), unit="batch", leave=False, disable=None)
            images = (as_floats(centre_crop(store.pixels(rows), way)) for rows in batches)
            features = torch.cat([predictor.unadapted(batch).cpu().float() for batch in images])
            suspects += _suspects(features, store.samples, classes)
    require(judged, f"none of the {len(unreadable)} image(s) could be read: {listing(unreadable, 3)}")
    counts = groups_by_class(torch.tensor(train.labels), torch.tensor(train.group_numbers), len(classes))
    if lone := [name for name, count in zip(classes, counts, strict=True) if count == 1]:
        notes = [*notes, f"A class of one image or group cannot be judged: {listing(lone)}."]
    suspects.sort(key=lambda one: -one.score)
    return Review(task, judged, suspects, _duplicates(pooled(splits)), unreadable, notes)


def _suspects(features: Tensor, samples: Samples, classes: Sequence[str]) -> Iterator[Suspect]:
    others, odds = doubts(features, torch.from_numpy(samples.labels), torch.from_numpy(samples.group_numbers))
    for row in (odds > 0).nonzero()[:, 0].tolist():
        label, other = classes[samples.labels[row]], classes[int(others[row])]
        yield Suspect(samples.items[row], label, other, float(odds[row].sigmoid()))


def _duplicates(samples: Samples) -> list[list[str]]:
    sets = defaultdict(list)
    for number, item in zip(copies_among(samples).tolist(), samples.items, strict=True):
        sets[number].append(item)
    return [items for items in sets.values() if len(items) > 1]

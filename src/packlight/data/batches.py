"""Batches for one rank. Their order and augmentation are a function of a key, never of what ran before."""

import io
import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from packlight.data.store import Store
from packlight.devices import sent
from packlight.images.augment import centre_crop, random_crop, random_flip, random_resized_crop
from packlight.images.decoding import UnreadableImageError, filter_of, open_image
from packlight.images.transforms import Transforms
from packlight.seeds import generator

Augment = Sequence[str | Transforms]
_PADDED_BY = {"crop": 8, "shift": 16}  # These parts of a side.
PADDING = -1  # The label of an image that only evens out the ranks' shards, and is not scored.


class Batch(NamedTuple):
    """uint8 pixels, N x H x W x 3, of one task. A mixed batch has `sizes` images of each, in turn.

    In training, `labels` are the truth of the task's target.
    For a teacher, the first of `views` has these images and then unlabelled ones. A second has them larger.
    """

    pixels: Tensor
    labels: Tensor
    task: str
    sizes: tuple[int, ...] = ()
    views: tuple[Tensor, ...] = ()
    rows: Tensor | None = None  # Each image's place in its split, if it is scored. They stay on the CPU.

    def to(self, device: torch.device) -> "Batch":
        views = tuple(sent(view, device) for view in self.views)
        pixels = views[0][: len(self.labels)] if views else sent(self.pixels, device)
        return Batch(pixels, sent(self.labels, device), self.task, self.sizes, views, self.rows)


class Shard(NamedTuple):
    """Which part of each split this process takes."""

    rank: int = 0
    world_size: int = 1


@dataclass(frozen=True)
class _Part:
    """The images that one task gives to a batch, and the key of their augmentation."""

    task: str
    store: Store
    indices: Tensor
    labels: Tensor
    augment: Augment = ()
    key: tuple[object, ...] = ()
    unlabelled: Store | None = None

    def views(self) -> tuple[Tensor, ...]:
        """As `Batch` has them. Each labelled image brings one that is drawn from the unlabelled."""
        parts = [self]
        if self.unlabelled:
            key, count = (*self.key, "unlabelled"), len(self.unlabelled)
            drawn = torch.randint(count, self.indices.shape, generator=generator(*key, "which"))
            parts.append(replace(self, store=self.unlabelled, indices=drawn, key=key))
        sizes = [False, True] if self.store.larger else [False]
        return tuple(torch.cat([part.pixels(larger) for part in parts]) for larger in sizes)

    def pixels(self, larger: bool = False) -> Tensor:
        """The key alone decides the windows and flips, so they are the same at both sizes."""
        store, drawn = (larger and self.store.larger) or self.store, self.store.preprocess
        way, random = store.preprocess, generator(*self.key)
        if "resized_crop" in self.augment:
            images = (open_image(one, 2 * way.size, way) for one in store.samples.items[self.indices.numpy()])
            windows = [random_resized_crop(one, way.input_shape, random, filter_of(way)) for one in images]
            pixels = torch.from_numpy(np.stack(windows))
        elif part := next((part for name, part in _PADDED_BY.items() if name in self.augment), None):
            pixels = random_crop(store.pixels(self.indices), way, random, drawn, part)
        else:
            pixels = store.pixels(self.indices)
        pixels = random_flip(pixels, random) if "flip" in self.augment else pixels
        own = next((step for step in self.augment if isinstance(step, Transforms)), None)
        return own(pixels, self.key) if own and len(pixels) else centre_crop(pixels, way)


Plan = list[_Part]


def _load(plan: Plan) -> Batch:
    if plan[0].key and (plan[0].unlabelled or plan[0].store.larger):
        (part,), views = plan, plan[0].views()
        return Batch(views[0][: len(part.labels)], part.labels, part.task, views=views)
    if len(plan) == 1:
        return Batch(
            plan[0].pixels(), plan[0].labels, plan[0].task, rows=None if plan[0].key else plan[0].indices
        )
    pixels = torch.cat([part.pixels() for part in plan if len(part.labels)])
    labels = [part.labels for part in plan]
    return Batch(pixels, torch.cat(labels), "", tuple(map(len, labels)))


class Batches(Dataset[Any]):
    """A sized iterable of batches. Workers start only when it is read, and only if files stream."""

    def __init__(self, plans: list[Plan], workers: int) -> None:
        self._plans = plans
        stores = (own for plan in plans for part in plan for own in (part.store, part.unlabelled) if own)
        self._workers = min(workers, len(plans) - 1) if any(own.streams for own in stores) else 0

    def __len__(self) -> int:
        return len(self._plans)

    def __iter__(self) -> Iterator[Batch]:
        if not self._workers:
            yield from map(_load, self._plans)
            return
        # Its own generator, or starting the workers would draw from the stream that dropout uses.
        for batch in DataLoader(self, None, num_workers=self._workers, generator=torch.Generator()):
            if isinstance(batch, UnreadableImageError):
                raise batch
            yield batch

    def __getstate__(self) -> bytes:
        """For workers that are spawned, as on macOS and Windows."""
        _ByValue(content := io.BytesIO()).dump(vars(self))
        return content.getvalue()

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))

    def __getitem__(self, index: int) -> Batch | UnreadableImageError:
        try:
            return _load(self._plans[index])
        except UnreadableImageError as error:
            return error  # Raised in a worker, its message would arrive wrapped in a traceback.


class _ByValue(cloudpickle.Pickler):
    """It takes a user's lambdas too. torch would send each batch's indices through a file descriptor."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.dtype == torch.int64:  # A view would bring all of its storage.
            return torch.from_numpy, (value.numpy(),)
        return super().reducer_override(value)


def plan_training(
    tasks: Mapping[str, tuple[Store, Augment]],
    batch_size: int,
    shard: Shard,
    key: tuple[object, ...],
    unlabelled: Store | None = None,
) -> list[Plan]:
    """One shuffled pass over these tasks' stores, each with its augmentation.

    Batches are of nearly equal size, so that BatchNorm never gets a tiny last one.
    """
    starts = [0, *accumulate(len(store) for store, _ in tasks.values())]
    order = torch.randperm(starts[-1], generator=generator(*key))
    mine = order[_positions(len(order), shard) % len(order)]
    batches = mine.tensor_split(math.ceil(len(mine) / batch_size))
    plans: list[Plan] = [[] for _ in batches]
    for (task, (store, augment)), (start, end) in zip(tasks.items(), pairwise(starts), strict=True):
        labels, apart = torch.from_numpy(store.samples.truth), [task] * (len(tasks) > 1)
        for number, (plan, batch) in enumerate(zip(plans, batches, strict=True)):
            own = batch[(batch >= start) & (batch < end)] - start if apart else batch
            own_key = (*key, shard.rank, number, *apart)
            plan.append(_Part(task, store, own, labels[own], augment, own_key, unlabelled))
    return plans


def batches_per_pass(images: int, batch_size: int, world_size: int) -> int:
    return math.ceil(math.ceil(images / world_size) / batch_size)


def plan_steps(plan_pass: Callable[[int], list[Plan]], per_pass: int, numbers: range) -> list[Plan]:
    """These batches of one pass after another, numbered through from the first."""
    passes = range(numbers.start // per_pass, math.ceil(numbers.stop / per_pass))
    plans = [plan for number in passes for plan in plan_pass(number)]
    return plans[numbers.start % per_pass :][: len(numbers)]


def plan_evaluation(task: str, store: Store, batch_size: int, shard: Shard) -> list[Plan]:
    """Each image once across the ranks. Padding gives all ranks the same number of batches."""
    positions = _positions(len(store), shard)
    indices = positions % len(store)
    labels = torch.from_numpy(store.samples.labels)[indices].masked_fill(positions >= len(store), PADDING)
    batches = zip(indices.split(batch_size), labels.split(batch_size), strict=True)
    return [[_Part(task, store, *batch)] for batch in batches]


def _positions(count: int, shard: Shard) -> Tensor:
    return torch.arange(math.ceil(count / shard.world_size)) * shard.world_size + shard.rank

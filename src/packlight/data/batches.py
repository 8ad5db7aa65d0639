"""Batches for one rank. Their order and augmentation are a function of a key, never of what ran before."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from packlight.data.augment import centre_crop, random_crop, random_flip, random_resized_crop
from packlight.data.images import UnreadableImageError, open_image
from packlight.data.store import Store
from packlight.seeds import generator

PADDING = -1  # The label of an image that only evens out the ranks' shards, and is not scored.


class Batch(NamedTuple):
    """uint8 pixels, N x size x size x 3, of one task."""

    pixels: Tensor
    labels: Tensor
    task: str


class Shard(NamedTuple):
    """Which part of each split this process takes."""

    rank: int = 0
    world_size: int = 1


@dataclass(frozen=True)
class _Plan:
    """The images of one batch, and the key of its augmentation."""

    task: str
    store: Store
    indices: Tensor
    labels: Tensor
    augment: Sequence[str] = ()
    key: tuple[object, ...] = ()

    def load(self) -> Batch:
        size, random = self.store.preprocess.size, generator(*self.key)
        if "resized_crop" in self.augment:
            images = map(open_image, self.store.samples.items[self.indices.numpy()])
            pixels = torch.from_numpy(
                np.stack([random_resized_crop(image, size, random) for image in images])
            )
        elif "crop" in self.augment:
            pixels = random_crop(self.store.pixels(self.indices), size, random)
        else:
            pixels = centre_crop(self.store.pixels(self.indices), size)
        return Batch(
            random_flip(pixels, random) if "flip" in self.augment else pixels, self.labels, self.task
        )


class Batches:
    """A sized iterable of batches. Workers start only when it is read, and only if files stream."""

    def __init__(self, plans: list[_Plan], workers: int) -> None:
        self._plans = plans
        streams = any(plan.store.decoded is None and plan.store.samples.are_files for plan in plans)
        self._workers = min(workers, len(plans) - 1) if streams else 0

    def __len__(self) -> int:
        return len(self._plans)

    def __iter__(self) -> Iterator[Batch]:
        if not self._workers:
            yield from (plan.load() for plan in self._plans)
            return
        # Its own generator, or starting the workers would draw from the stream that dropout uses.
        loader = DataLoader(
            _Loading(self._plans), None, num_workers=self._workers, generator=torch.Generator()
        )
        for batch in loader:
            if isinstance(batch, UnreadableImageError):
                raise batch
            yield batch


class _Loading(Dataset[Any]):
    def __init__(self, plans: list[_Plan]) -> None:
        self._plans = plans

    def __len__(self) -> int:
        return len(self._plans)

    def __getitem__(self, index: int) -> Batch | UnreadableImageError:
        try:
            return self._plans[index].load()
        except UnreadableImageError as error:
            return error  # Raised in a worker, its message would arrive wrapped in a traceback.


def plan_training(
    task: str, store: Store, augment: Sequence[str], batch_size: int, shard: Shard, key: tuple[object, ...]
) -> list[_Plan]:
    """One shuffled epoch in batches of nearly equal size, so that BatchNorm never gets a tiny last one."""
    order = torch.randperm(len(store), generator=generator(*key))
    mine = order[_positions(len(store), shard) % len(store)]
    count = math.ceil(len(mine) / batch_size)
    labels = torch.from_numpy(store.samples.labels)
    return [
        _Plan(task, store, indices, labels[indices], augment, (*key, shard.rank, number))
        for number, indices in enumerate(mine.tensor_split(count))
    ]


def plan_evaluation(task: str, store: Store, batch_size: int, shard: Shard) -> list[_Plan]:
    """Each image once across the ranks. Padding gives all ranks the same number of batches."""
    positions = _positions(len(store), shard)
    indices = positions % len(store)
    labels = torch.from_numpy(store.samples.labels)[indices].masked_fill(positions >= len(store), PADDING)
    batches = zip(indices.split(batch_size), labels.split(batch_size), strict=True)
    return [_Plan(task, store, *batch) for batch in batches]


def _positions(count: int, shard: Shard) -> Tensor:
    return torch.arange(math.ceil(count / shard.world_size)) * shard.world_size + shard.rank

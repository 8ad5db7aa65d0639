"""Batches in which every row may belong to another task."""

from collections.abc import Sequence, Sized
from functools import cached_property, lru_cache, partial
from threading import Lock
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packlight.errors import require
from packlight.images.decoding import Given, as_item
from packlight.inference.answers import Answerer, check_options
from packlight.inference.reference import Reference
from packlight.inference.routing import KNOWN_RATE
from packlight.networks.classifier import Pool, Standardise
from packlight.networks.state import State, call_with, places_of
from packlight.pack.records import Contents, TaskRecord

_CACHE_BYTES = 512 << 20  # For the weights of the tasks that ran last.
_BATCH = 64


class Predictor:
    """Every task of a pack on one backbone, whose weights never change. Get one from `Pack.predictor`."""

    def __init__(self, backbone: nn.Module, contents: Contents, device: torch.device | str) -> None:
        self._backbone, self._contents, self._device = backbone.eval().to(device), contents, device
        self._places = places_of(self._backbone)
        self._lock = Lock()  # A pass puts its task's tensors in the backbone's places while it runs.
        size = sum(tensor.nbytes for tensor in (contents.weights | contents.shared).values())

        @lru_cache(max(_CACHE_BYTES // max(size, 1), 2))
        def state_of(task: str | None) -> State:
            state = contents.reference() if task is None else contents.seen_by(task)
            return {key: tensor.to(device) for key, tensor in state.items()}

        self._state_of = state_of
        self._reference: Reference | None = None

    @cached_property
    def answerer(self) -> Answerer:
        return Answerer({task.name: task for task in self._contents.tasks}, self.features, self.logits)

    def predict(
        self,
        images: Sequence[Given],
        task: str | Sequence[str | None] | None = None,
        top_k: int = 5,
        known_rate: float = KNOWN_RATE,
    ) -> list[dict[str, Any]]:
        """For each image, what `packlight predict` prints, without the path.

        Args:
            images: Paths, the bytes of image files, or PIL images.
            task: One task for all, or one for each. None finds the task.
            top_k: How many labels to list.
            known_rate: The share of a task's own unseen images that count as known.
        """
        check_options(top_k, known_rate)
        require(
            isinstance(images, Sized) and not isinstance(images, str | bytes),
            "give a list of images, even for one.",
        )
        given = [task] * len(images) if task is None or isinstance(task, str) else list(task)
        require(len(given) == len(images), f"give one task, or one for each of the {len(images)} images.")
        settled = {
            one: self.answerer.settled(None if one is None else self._record(one).name) for one in given
        }
        lines = []
        for start in range(0, len(images), _BATCH):
            tasks, batch = (
                [settled[one] for one in given[start : start + _BATCH]],
                images[start : start + _BATCH],
            )
            views = [
                self.answerer.views(as_item(image), one) for image, one in zip(batch, tasks, strict=True)
            ]
            lines += self.answerer.answers(views, tasks, top_k, known_rate)
        return lines

    @torch.no_grad()
    def features(self, batch: Tensor, task: str | None = None) -> Tensor:
        """What a task's head gets for a float batch, N x F. Without a task, the reference features."""
        images = self._standardised(batch)
        with self._lock:
            if task is None:
                run = partial(self._features, self._state_of(None))
                self._reference = self._reference or Reference(self._backbone, run, images)
                return self._reference(images)
            return self._features(self._state_of(task), images)

    @torch.no_grad()
    def logits(self, batch: Tensor, tasks: Sequence[str]) -> list[Tensor]:
        """The logits of each row of a float batch in [0, 1], N x 3 x size x size, for that row's task."""
        require(
            not isinstance(tasks, str) and len(tasks) == len(batch),
            f"give a list with one task name for each of the {len(batch)} rows.",
        )
        records = [self._record(task) for task in tasks]
        if not records:
            return []
        images = self._standardised(batch)
        with self._lock:
            stacked = self._stacked(records) if len(set(tasks)) > 1 else None
            features = self._together(images, stacked) if stacked else self._by_task(images, tasks)
        return [F.linear(row, **self._moved(r.head)) for row, r in zip(features, records, strict=True)]

    def _record(self, task: str) -> TaskRecord:
        return self._contents.tasks[self._contents.number(task) - 1]

    def _standardised(self, batch: Tensor) -> Tensor:
        first = self._contents.tasks[0]  # The tasks of a pack share its mean and deviation.
        standardise = Standardise(first.preprocess.mean, first.preprocess.std)
        return standardise.to(self._device, first.head["weight"].dtype)(batch.to(self._device))

    def _stacked(self, records: list[TaskRecord]) -> State | None:
        """The tensors that differ by row, if the rows share all weights and every adapter can give them."""
        if not self._contents.base:
            return None
        state, stacked = self._contents.weights | self._contents.shared, State()
        for kind in dict.fromkeys(kind for record in records for kind, _ in record.adapters()):
            rows = kind.by_row(state, [record.parts.get(kind.part, {}) for record in records])
            if rows is None:
                return None
            stacked |= rows
        return self._moved(stacked)

    def _together(self, images: Tensor, stacked: State) -> list[Tensor]:
        return list(torch.vmap(self._features)(stacked, images[:, None])[:, 0])

    def _by_task(self, images: Tensor, tasks: Sequence[str]) -> list[Tensor]:
        features: dict[int, Tensor] = {}
        for task in dict.fromkeys(tasks):
            rows = [row for row, name in enumerate(tasks) if name == task]
            features |= zip(rows, self._features(self._state_of(task), images[rows]), strict=True)
        return [features[row] for row in range(len(tasks))]

    def _features(self, state: State, images: Tensor) -> Tensor:
        return Pool()(call_with(self._backbone, self._places, state, images))

    def _moved(self, state: State) -> State:
        return {key: tensor.to(self._device) for key, tensor in state.items()}

"""Batches in which every row may belong to another task."""

from collections.abc import Sequence
from threading import Lock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packlight.errors import require
from packlight.networks.classifier import Pool, Standardise
from packlight.networks.state import State, call_with, places_of
from packlight.pack.records import Contents, TaskRecord


class Predictor:
    """Every task of a pack on one backbone, whose weights never change. Get one from `Pack.predictor`."""

    def __init__(self, backbone: nn.Module, contents: Contents, device: torch.device | str) -> None:
        self._backbone, self._contents, self._device = backbone.eval().to(device), contents, device
        self._places = places_of(self._backbone)
        self._lock = Lock()  # A pass puts its task's tensors in the backbone's places while it runs.

    @torch.no_grad()
    def logits(self, batch: Tensor, tasks: Sequence[str]) -> list[Tensor]:
        """The logits of each row of a float batch in [0, 1], N x 3 x size x size, for that row's task."""
        require(
            not isinstance(tasks, str) and len(tasks) == len(batch),
            f"give a list with one task name for each of the {len(batch)} rows.",
        )
        records = [self._contents.tasks[self._contents.number(task) - 1] for task in tasks]
        if not records:
            return []
        # The tasks of a pack share its mean and deviation.
        standardise = Standardise(records[0].preprocess.mean, records[0].preprocess.std)
        images = standardise.to(self._device, records[0].head["weight"].dtype)(batch.to(self._device))
        with self._lock:
            stacked = self._stacked(records) if len(set(tasks)) > 1 else None
            features = self._together(images, stacked) if stacked else self._by_task(images, tasks)
        return [F.linear(row, **self._moved(r.head)) for row, r in zip(features, records, strict=True)]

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
            state = self._moved(self._contents.seen_by(task))
            features |= zip(rows, self._features(state, images[rows]), strict=True)
        return [features[row] for row in range(len(tasks))]

    def _features(self, state: State, images: Tensor) -> Tensor:
        return Pool()(call_with(self._backbone, self._places, state, images))

    def _moved(self, state: State) -> State:
        return {key: tensor.to(self._device) for key, tensor in state.items()}

"""From decoded images to the lines that `predict` prints."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packlight.errors import require
from packlight.images.augment import as_batch
from packlight.images.decoding import Item, OutOfRangeError, square_pixels
from packlight.inference.routing import Candidate, Router, joint_scores
from packlight.networks.classifier import Preprocess
from packlight.pack.records import TaskRecord

Views = dict[Preprocess, np.ndarray]  # One image, as each of the tasks that may get it takes it.


def check_options(top_k: int, known_rate: float) -> None:
    require(top_k >= 1, f"top-k must be 1 or more, not {top_k}.")
    require(0 < known_rate < 1, f"the known rate is a fraction between 0 and 1, like 0.95, not {known_rate}.")


class Answerer:
    """`reference` gives a float batch's reference features, and `logits` each row's logits for its task."""

    def __init__(
        self,
        tasks: Mapping[str, TaskRecord],
        reference: Callable[[Tensor], Tensor],
        logits: Callable[[Tensor, Sequence[str]], list[Tensor]],
    ) -> None:
        self._tasks, self._reference, self._logits = tasks, reference, logits
        self._router = Router(list(tasks.values()))

    @property
    def finds_tasks(self) -> bool:
        """Whether it can answer for an image that comes without a task."""
        return len(self._tasks) == 1 or not self._router.undescribed

    def settled(self, task: str | None) -> str | None:
        """The task, which may be the only one. None is left if the image must decide, and can."""
        if task is None and len(self._tasks) > 1:
            self._router.require_statistics()
            return None
        return next(iter(self._tasks)) if task is None else task

    def views(self, item: Item, task: str | None) -> Views:
        ways = self._router.preprocesses if task is None else [self._tasks[task].preprocess]
        views: Views = {}
        for way in ways:
            try:
                views[way] = square_pixels(item, way)
            except OutOfRangeError:  # The image may belong to a task of more bits.
                if not views and way == ways[-1]:
                    raise
        return views

    def answers(
        self, images: Sequence[Views], tasks: Sequence[str | None], top_k: int, known_rate: float
    ) -> list[dict[str, Any]]:
        """A line for each image, given its `settled` task."""
        judged = [row for row, task in enumerate(tasks) if task is None or self._router.describes(task)]
        features = self._features(images, judged)
        candidates = self._candidates(images, tasks, features)
        logits = self._calibrated_logits(images, candidates)
        lines = [self._line(*own, top_k) for own in zip(candidates, logits, tasks, strict=True)]
        for task, rows in _grouped({row: lines[row]["task"] for row in judged}).items():
            own = torch.stack([features[self._tasks[task].preprocess][row] for row in rows])
            for row, far in zip(rows, self._router.strangeness(task, own, known_rate).tolist(), strict=True):
                lines[row] |= {"known": far <= 1, "distance": far}
        return lines

    def _features(self, images: Sequence[Views], rows: list[int]) -> dict[Preprocess, dict[int, Tensor]]:
        features = {}
        for way in dict.fromkeys(way for row in rows for way in images[row]):
            own = [row for row in rows if way in images[row]]
            features[way] = dict(zip(own, self._reference(_batch(images, own, way)).cpu(), strict=True))
        return features

    def _candidates(
        self,
        images: Sequence[Views],
        tasks: Sequence[str | None],
        features: dict[Preprocess, dict[int, Tensor]],
    ) -> list[list[Candidate]]:
        found: dict[int, list[Candidate]] = {}
        for ways, rows in _grouped(
            {n: (*images[n],) for n, task in enumerate(tasks) if task is None}
        ).items():
            stacked = {way: torch.stack([features[way][row] for row in rows]) for way in ways}
            found |= zip(rows, self._router.candidates(stacked), strict=True)
        return [
            found[n] if task is None else [Candidate(task, torch.zeros(1))] for n, task in enumerate(tasks)
        ]

    def _calibrated_logits(
        self, images: Sequence[Views], candidates: list[list[Candidate]]
    ) -> list[list[Tensor]]:
        pairs = {
            (row, one.task): self._tasks[one.task].preprocess
            for row, own in enumerate(candidates)
            for one in own
        }
        found: dict[tuple[int, str], Tensor] = {}
        for way, own in _grouped(pairs).items():
            batch = _batch(images, [row for row, _ in own], way)
            found |= zip(own, self._logits(batch, [task for _, task in own]), strict=True)
        return [
            [found[row, one.task].cpu().double() / self._router.temperature(one.task) for one in own]
            for row, own in enumerate(candidates)
        ]

    def _line(
        self, candidates: list[Candidate], logits: list[Tensor], task: str | None, top_k: int
    ) -> dict[str, Any]:
        scores = logits[0] if len(candidates) == 1 else joint_scores(candidates, logits)
        classes = [(one.task, name) for one in candidates for name in self._tasks[one.task].classes]
        # By logit, because small scores round to equal ones. A tie goes to the first class, as in training.
        best = scores.argsort(descending=True, stable=True)[:top_k]
        top = [
            {
                "label": classes[index][1],
                "score": score,
                **({"task": classes[index][0]} if task is None else {}),
            }
            for index, score in zip(best.tolist(), scores.softmax(0)[best].tolist(), strict=True)
        ]
        found = self._tasks[classes[best[0]][0]]
        return {
            **top[0],
            "task": found.name,
            "known": None,
            "distance": None,
            "top_k": top,
            "seal": found.seal,
        }


def _batch(images: Sequence[Views], rows: Sequence[int], way: Preprocess) -> Tensor:
    return as_batch([images[row][way] for row in rows], way.size)


def _grouped(values: Mapping[Any, Any]) -> dict[Any, list[Any]]:
    """The keys that have each value."""
    groups = defaultdict(list)
    for key, value in values.items():
        groups[value].append(key)
    return groups

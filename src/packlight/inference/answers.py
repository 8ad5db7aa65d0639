"""From decoded images to the lines that `predict` prints."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packlight.errors import PacklightError, nearest, require
from packlight.images.augment import as_batch
from packlight.images.decoding import Item, OutOfRangeError, decoding_of, open_image, scaled
from packlight.inference.routing import KNOWN_RATE, Candidate, Router, joint_scores
from packlight.networks.classifier import Preprocess
from packlight.pack.records import FAMILIAR, TaskRecord
from packlight.targets.classes import answer_among

Views = dict[Preprocess, np.ndarray]  # One image, as each of the tasks that may get it takes it.
Pass = tuple[Tensor, Tensor]  # The features that a task's head gets, and its logits.


@dataclass(frozen=True)
class Asking:
    """How answers are given. The arguments are those of `Predictor.predict`."""

    top_k: int = 5
    known_rate: float = KNOWN_RATE
    thresholds: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(self.top_k >= 1, f"top-k must be 1 or more, not {self.top_k}.")
        require(
            0 < self.known_rate < 1,
            f"the known rate is a fraction between 0 and 1, like 0.95, not {self.known_rate}.",
        )
        for name, score in self.thresholds.items():
            require(0 < score <= 1, f"a threshold is a score above 0 and up to 1, and {name!r} has {score}.")

    def check_classes(self, tasks: Iterable[TaskRecord]) -> None:
        """Refuse a threshold for a class that none of these tasks has."""
        if self.thresholds:
            classes = dict.fromkeys(name for task in tasks for name in task.as_target().thresholded)
            for name in self.thresholds.keys() - classes:
                raise PacklightError(
                    f"no class is called {name!r}, for its threshold. {nearest(name, classes)}"
                )


class Answerer:
    """`reference` gives a float batch's reference features, and `run` each row's pass of its task."""

    def __init__(
        self,
        tasks: Mapping[str, TaskRecord],
        reference: Callable[[Tensor], Tensor],
        run: Callable[[Tensor, Sequence[str]], list[Pass]],
    ) -> None:
        self._tasks, self._reference, self._run = tasks, reference, run
        self.targets = {name: task.as_target() for name, task in tasks.items()}
        self._router = Router(list(tasks.values()))
        self._temperatures = {name: self._router.temperature(name) for name in tasks}
        described = filter(self._router.describes, tasks)
        self._judged_by_reference = {name for name in described if not tasks[name].holds(FAMILIAR)}
        self._ways = [*dict.fromkeys([*self._router.preprocesses, *(t.preprocess for t in tasks.values())])]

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

    def views(self, item: Item, *tasks: str | None) -> Views:
        """The image as these `settled` tasks take it. It is decoded once for all that decode it alike."""
        finds, views = None in tasks, Views()
        own = {task: self._tasks[task].preprocess for task in tasks if task is not None}
        squares = [way.square for task, way in own.items() if task in self._judged_by_reference]
        ways = self._ways if finds else [*squares, *own.values()]
        groups = [*_grouped({way: decoding_of(way) for way in ways}).values()]
        for alike in groups:
            try:
                image = open_image(item, alike[0].resize, alike[0])
            except OutOfRangeError:  # The image may belong to a task of more bits.
                if not finds or (not views and alike is groups[-1]):
                    raise
            else:
                views |= {way: scaled(image, way) for way in alike}
        return views

    def answers(
        self, images: Sequence[Views], tasks: Sequence[str | None], asking: Asking
    ) -> list[dict[str, Any]]:
        """A line for each image, given its `settled` task."""
        rows = [row for row, task in enumerate(tasks) if task is None or task in self._judged_by_reference]
        reference = self._features(images, rows)
        candidates = self._candidates(images, tasks, reference)
        passes = self._passes(images, candidates)
        lines = []
        for row, (own, task) in enumerate(zip(candidates, tasks, strict=True)):
            logits = [passes[row, one.task][1].cpu().double() / self._temperatures[one.task] for one in own]
            lines.append(self._line(own, logits, task, asking))
        for task, rows in _grouped({row: line["task"] for row, line in enumerate(lines)}).items():
            if task in self._judged_by_reference:
                features = [reference[self._tasks[task].preprocess.square][row] for row in rows]
            else:
                features = [passes[row, task][0] for row in rows]
            if self._router.describes(task):
                distances = self._router.strangeness(task, torch.stack(features), asking.known_rate).tolist()
                for row, far in zip(rows, distances, strict=True):
                    lines[row] |= {"known": far <= 1, "distance": far}
        return lines

    def _features(self, images: Sequence[Views], rows: list[int]) -> dict[Preprocess, dict[int, Tensor]]:
        features = {}
        for way in dict.fromkeys(way for row in rows for way in _squares(images[row])):
            own = [row for row in rows if way in images[row]]
            distinct = {id(images[row]): row for row in own}  # An image has a row for each task that it asks.
            found = self._reference(_batch(images, [*distinct.values()], way)).cpu()
            by_image = dict(zip(distinct, found, strict=True))
            features[way] = {row: by_image[id(images[row])] for row in own}
        return features

    def _candidates(
        self,
        images: Sequence[Views],
        tasks: Sequence[str | None],
        features: dict[Preprocess, dict[int, Tensor]],
    ) -> list[list[Candidate]]:
        found: dict[int, list[Candidate]] = {}
        for ways, rows in _grouped(
            {n: _squares(images[n]) for n, task in enumerate(tasks) if task is None}
        ).items():
            stacked = {way: torch.stack([features[way][row] for row in rows]) for way in ways}
            found |= zip(rows, map(self._rivals, self._router.candidates(stacked)), strict=True)
        return [
            found[n] if task is None else [Candidate(task, torch.zeros(1))] for n, task in enumerate(tasks)
        ]

    def _rivals(self, candidates: list[Candidate]) -> list[Candidate]:
        """Only classes can be weighed against each other. Any other task is asked if it is the likeliest."""
        rivals = [one for one in candidates if self.targets[one.task].competes]
        return rivals if rivals and rivals[0] is candidates[0] else candidates[:1]

    def _passes(
        self, images: Sequence[Views], candidates: list[list[Candidate]]
    ) -> dict[tuple[int, str], Pass]:
        pairs = {
            (row, one.task): self._tasks[one.task].preprocess
            for row, own in enumerate(candidates)
            for one in own
        }
        found: dict[tuple[int, str], Pass] = {}
        for way, own in _grouped(pairs).items():
            batch = _batch(images, [row for row, _ in own], way)
            found |= zip(own, self._run(batch, [task for _, task in own]), strict=True)
        return found

    def _line(
        self, candidates: list[Candidate], logits: list[Tensor], task: str | None, asking: Asking
    ) -> dict[str, Any]:
        name, given = candidates[0].task, (asking.top_k, asking.thresholds)
        if task is None and self.targets[name].competes:
            scores = logits[0] if len(candidates) == 1 else joint_scores(candidates, logits)
            classes = [(one.task, label) for one in candidates for label in self._tasks[one.task].classes]
            answer = answer_among(classes, scores, *given)
        else:
            answer = self.targets[name].answer(logits[0], *given)
        name, last = answer.pop("task", name), {key: answer.pop(key) for key in answer.keys() & {"top_k"}}
        return {
            **answer,
            "task": name,
            "known": None,
            "distance": None,
            **last,
            "seal": self._tasks[name].seal,
        }


def _squares(views: Views) -> tuple[Preprocess, ...]:
    return tuple(way for way in views if not way.shape)


def _batch(images: Sequence[Views], rows: Sequence[int], way: Preprocess) -> Tensor:
    return as_batch([images[row][way] for row in rows], way)


def _grouped(values: Mapping[Any, Any]) -> dict[Any, list[Any]]:
    """The keys that have each value."""
    groups = defaultdict(list)
    for key, value in values.items():
        groups[value].append(key)
    return groups

"""How well a task's predictions match the labels: accuracy, confusion, calibration and the mistakes."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate
from tqdm import tqdm

from packlight.data.layouts.reading import Choices
from packlight.data.unseen import read_for_scoring
from packlight.errors import listing, require
from packlight.images.decoding import UnreadableImageError
from packlight.inference.intervals import Comparison, compare, interval
from packlight.inference.labelling import Labeller
from packlight.inference.scores import TOP_K, Accuracy, ClassScore, OperatingPoint, operating_points, score
from packlight.inference.task_networks import TaskNetworks

CALIBRATION_BINS = 15
RANKED = 100  # The labels to ask for. A task of more classes gets no operating points.


class Mistake(NamedTuple):
    """An image that got another class than its label. `score` is the probability of that other class."""

    path: str
    label: str
    predicted: str
    score: float
    task: str


class Bin(NamedTuple):
    """The images whose top score lies in one interval: their number, mean score and top-1."""

    samples: int
    score: float
    top1: float


@dataclass(frozen=True)
class Evaluation:
    """One task on one set of labelled images. `wrong` starts with the most confident mistake."""

    accuracy: Accuracy
    hits: dict[str, bool]  # By path, whether it got its label.
    recall_intervals: dict[str, list[float]]  # For each class that has images.
    calibration: list[Bin]
    wrong: list[Mistake]
    unreadable: list[str]  # A message for each file that was left out.
    tasks: dict[str, int]  # How many images went to each task, the most first.
    known: float | None  # The share of the images that count as known, if the tasks can tell.
    operating_points: dict[str, list[OperatingPoint]]  # By class, if one task has answered.
    comparison: Comparison | None = None  # With another pack.

    @property
    def ece(self) -> float:
        """Expected calibration error: the gap between score and top-1 in each bin, weighted by its size."""
        return sum(one.samples * abs(one.score - one.top1) for one in self.calibration) / len(self.hits)

    def to_dict(self) -> dict[str, Any]:
        """Plain values. An undefined precision or recall is 0, as in scikit-learn."""
        confusion = self.accuracy.confusion
        per_class = {
            name: own._asdict()
            | {
                "precision": own.precision or 0.0,
                "recall": own.recall or 0.0,
                "recall_interval": self.recall_intervals.get(name),
            }
            for name, own in confusion.per_class().items()
        }
        return {
            **self.accuracy.to_dict(),
            **(self.comparison._asdict() if self.comparison else {}),
            "ece": self.ece,
            "classes": list(confusion.classes),
            "per_class": per_class,
            "operating_points": {
                name: [point._asdict() for point in points] for name, points in self.operating_points.items()
            },
            "confusion": confusion.matrix().tolist(),
            "tasks": self.tasks,
            "known": self.known,
            "wrong": [dict(zip(Mistake._fields[:4], mistake, strict=False)) for mistake in self.wrong],
            "unreadable": self.unreadable,
        }


class Scores(dict[str, Any]):
    """What `evaluate --json` prints. A notebook shows it as a table of the classes."""

    def _repr_html_(self) -> str:
        rows = [
            {"class": name, **{key: own[key] for key in ClassScore._fields}}
            for name, own in self["per_class"].items()
        ]
        table = tabulate(rows, "keys", "html", floatfmt=".1%", disable_numparse=[0])
        low, high = self["interval"]
        top1 = f"{self['top1']:.1%} ({low:.1%} to {high:.1%})"
        return f"<p>Top-1 is {top1} on {self['samples']:,} images.</p>{table}"


class Evaluator:
    """Finds the labelled images at a path, and scores a `Labeller` with `RANKED` on them."""

    def __init__(self, labeller: Labeller, path: str, split: str | None, choices: Choices) -> None:
        self._labeller, pack = labeller, labeller.pack
        tasks = [
            (one.classes, one.results) for one in pack.contents.tasks if labeller.task in (None, one.name)
        ]
        self._classes = list(dict.fromkeys(name for classes, _ in tasks for name in classes))
        found = read_for_scoring(Path(path), tasks, split, choices)
        self._labels, self.split, self.notes = found.labels, found.split, found.notes
        self._other: Evaluator | None = None
        samples = found.samples(self._classes)
        self._groups = dict(zip(samples.items, samples.group_numbers.tolist(), strict=True))

    def compare_with(self, other: "Evaluator") -> None:
        """Score another pack too, on the images that neither was trained on."""
        both = {path: label for path, label in self._labels.items() if path in other._labels}
        require(
            both, "each of these images was trained on by one of the two packs, so none can compare them."
        )
        if len(both) < len(self._labels):
            left_out = len(self._labels) - len(both)
            self.notes = [*self.notes, f"{left_out:,} image(s) trained the other pack, and are not scored."]
        self._labels, other._labels, self._other = both, both, other

    def _compared(self, evaluation: Evaluation, other: Evaluation) -> Comparison:
        paths = [path for path in evaluation.hits if path in other.hits]
        require(paths, "no image could be read for both packs.")
        return compare(
            *(np.array([own[path] for path in paths]) for own in (evaluation.hits, other.hits, self._groups))
        )

    def run(self, batch_size: int) -> Evaluation:
        results = self._labeller.run(list(self._labels), batch_size)
        with tqdm(results, total=len(self._labels), unit="image", leave=False, disable=None) as bar:
            found = score_predictions(bar, self._labels, self._classes, self._groups)
        return (
            replace(found, comparison=self._compared(found, self._other.run(batch_size)))
            if self._other
            else found
        )

    def scores(self, evaluation: Evaluation) -> Scores:
        return Scores(task=self._labeller.task, split=self.split, **evaluation.to_dict())


def score_predictions(
    predictions: Iterable[dict[str, Any] | UnreadableImageError],
    labels: Mapping[str, str],
    classes: Sequence[str],
    groups: Mapping[str, int],
) -> Evaluation:
    """Compare what a `Labeller` with `RANKED` gives with the label of each path, which is in a group."""
    index = {name: number for number, name in enumerate(classes)}
    answers, scores, wrong, unreadable, hits = [], [], [], [], {}
    tasks, known, every_score = Counter[str](), list[bool | None](), list[list[float]]()
    for result in predictions:
        if isinstance(result, UnreadableImageError):
            unreadable.append(str(result))
            continue
        path, predicted, certainty = result["path"], result["label"], result["score"]
        require(math.isfinite(certainty), f"the task's logits for {path!r} are NaN or infinite.")
        label = labels[path]
        in_top5 = any(guess["label"] == label for guess in result["top_k"][:TOP_K])
        answers.append((index[label], index[predicted], in_top5))
        tasks[result["task"]] += 1
        known.append(result["known"])
        scores.append(certainty)
        hits[path] = predicted == label
        if len(classes) <= RANKED:
            by_label = {guess["label"]: guess["score"] for guess in result["top_k"]}
            every_score.append([by_label.get(name, 0.0) for name in classes])
        if predicted != label:
            wrong.append(Mistake(path, label, predicted, certainty, result["task"]))
    require(scores, f"none of the {len(unreadable)} image(s) could be read: {listing(unreadable, 3)}")
    rows, together = np.array(answers), np.array([groups[path] for path in hits])
    by_class = np.split(rows[:, 0].argsort(), np.unique(rows[:, 0], return_counts=True)[1].cumsum()[:-1])
    columns = np.array(every_score if len(tasks) == 1 else []).T
    return Evaluation(
        score(rows, classes, together),
        hits,
        {classes[rows[own[0], 0]]: interval(rows[own, 0] == rows[own, 1], together[own]) for own in by_class},
        calibration=calibration_bins(np.array(scores), rows[:, 0] == rows[:, 1]),
        wrong=sorted(wrong, key=lambda mistake: -mistake.score),
        unreadable=unreadable,
        tasks=dict(tasks.most_common()),
        known=None if None in known else known.count(True) / len(known),
        operating_points={
            classes[n]: points
            for n, column in enumerate(columns)
            if (points := operating_points(column, rows[:, 0] == n))
        },
    )


def calibration_bins(scores: np.ndarray, hits: np.ndarray) -> list[Bin]:
    """Those of the equal intervals of (0, 1] that hold any top score."""
    numbers = np.ceil(scores * CALIBRATION_BINS)
    members = (numbers == number for number in np.unique(numbers))
    return [Bin(int(own.sum()), float(scores[own].mean()), float(hits[own].mean())) for own in members]


def counterpart(other: TaskNetworks, task: str | None) -> list[str]:
    """The task of another pack to compare `task` with, if any: the one of that name, or its only one."""
    return [] if task is None else other.tasks if len(other.tasks) == 1 else [task]

"""The scores of classes: top-1, top-5 and the confusion matrix, and what that says of each class."""

import decimal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from packlight.metrics.intervals import interval

TOP_K = 5
_RECALLS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99, 1.0)
_ROUNDING_DOWN = decimal.Context(3, decimal.ROUND_FLOOR)


class ClassScore(NamedTuple):
    """Precision is None for a class that was never predicted, and recall for one without images."""

    precision: float | None
    recall: float | None
    samples: int
    predictions: int


@dataclass(frozen=True)
class Confusion:
    """`counts` has the label's index, the prediction's index and the count of each cell that is not zero."""

    classes: Sequence[str]
    counts: Sequence[Sequence[int]]

    def per_class(self) -> dict[str, ClassScore]:
        """Every class, in logit order."""
        from sklearn.metrics import precision_recall_fscore_support  # It takes a second to import.

        (labels, predicted, counts), classes = np.array(self.counts).T, np.arange(len(self.classes))
        precision, recall, _, samples = precision_recall_fscore_support(
            labels, predicted, labels=classes, sample_weight=counts, zero_division=np.nan
        )
        predictions = np.bincount(predicted, counts, len(classes))
        return {
            name: ClassScore(
                _defined(precision[n]), _defined(recall[n]), int(samples[n]), int(predictions[n])
            )
            for n, name in enumerate(self.classes)
        }

    @property
    def mean_recall(self) -> float:
        """Top-1 if the classes that have images had equally many."""
        labels, predicted, counts = np.array(self.counts).T
        samples, hits = np.bincount(labels, counts), np.bincount(labels, counts * (labels == predicted))
        return float((hits[samples > 0] / samples[samples > 0]).mean())

    def matrix(self) -> np.ndarray:
        """Counts, with a row for each label and a column for each prediction."""
        matrix = np.zeros((len(self.classes), len(self.classes)), np.int64)
        for label, predicted, count in self.counts:
            matrix[label, predicted] = count
        return matrix

    def cells(self) -> list[tuple[str, str, int]]:
        """The label, the prediction and the count of each cell that is not zero, the largest first."""
        named = [(self.classes[row], self.classes[column], count) for row, column, count in self.counts]
        return sorted(named, key=lambda cell: -cell[2])


def _defined(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


class Accuracy(NamedTuple):
    """`top5` is None for five classes or fewer."""

    top1: float
    top5: float | None
    samples: int
    confusion: Confusion
    interval: list[float]

    def to_dict(self) -> dict[str, Any]:
        return {
            **main_score(self.top1, self.interval),
            "top5": self.top5,
            "balanced_top1": self.confusion.mean_recall,
            "samples": self.samples,
        }


def main_score(top1: float, within: list[float]) -> dict[str, Any]:
    """As results hold it."""
    return {"metric": "top1", "score": top1, "interval": within, "top1": top1}


def score(answers: np.ndarray, classes: Sequence[str], groups: np.ndarray) -> Accuracy:
    """Score a row for each image: its label, the prediction, and 1 if the label is in the best `TOP_K`."""
    labels, predicted, in_top5 = answers.T
    cells, counts = np.unique(answers[:, :2], axis=0, return_counts=True)
    confusion = Confusion(classes, np.column_stack([cells, counts]).tolist())
    top5 = float(in_top5.mean()) if len(classes) > TOP_K else None
    hits = labels == predicted
    return Accuracy(float(hits.mean()), top5, len(labels), confusion, interval(hits, groups))


class OperatingPoint(NamedTuple):
    """A class's threshold, and the shares of its own images and of all others that then get its label."""

    threshold: float
    recall: float
    false_alarms: float


def operating_points(scores: np.ndarray, is_own: np.ndarray) -> list[OperatingPoint]:
    """For a few recalls, the highest threshold of three digits that reaches each, given a class's scores."""
    if is_own.all() or not is_own.any():
        return []
    least = np.sort(scores[is_own])[::-1][np.ceil(np.array(_RECALLS) * is_own.sum() - 1e-9).astype(int) - 1]
    thresholds = dict.fromkeys(float(_ROUNDING_DOWN.create_decimal_from_float(one)) for one in least if one)
    return [
        OperatingPoint(one, float((scores[is_own] >= one).mean()), float((scores[~is_own] >= one).mean()))
        for one in thresholds
    ]


def recorded_confusions(
    tasks: Mapping[str, Mapping[str, Any]], classes: Mapping[str, Sequence[str]]
) -> dict[str, Confusion]:
    """The matrix of each task of a results file that has one. Tasks from an earlier pack have none."""
    return {
        name: Confusion(classes[name], task["confusion_counts"])
        for name, task in tasks.items()
        if task.get("confusion_counts") and name in classes
    }

"""A confusion matrix, and what it says of each class."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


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
        hits, samples, predictions = Counter[int](), Counter[int](), Counter[int]()
        for label, predicted, count in self.counts:
            hits[label] += count * (label == predicted)
            samples[label] += count
            predictions[predicted] += count
        return {
            name: ClassScore(
                precision=hits[index] / predictions[index] if predictions[index] else None,
                recall=hits[index] / samples[index] if samples[index] else None,
                samples=samples[index],
                predictions=predictions[index],
            )
            for index, name in enumerate(self.classes)
        }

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


def recorded_confusions(
    tasks: Mapping[str, Mapping[str, Any]], classes: Mapping[str, Sequence[str]]
) -> dict[str, Confusion]:
    """The matrix of each task of a results file that has one. Tasks from an earlier pack have none."""
    return {
        name: Confusion(classes[name], task["confusion_counts"])
        for name, task in tasks.items()
        if task.get("confusion_counts") and name in classes
    }

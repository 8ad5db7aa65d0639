"""What a task's answers for some labelled images show."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from packlight.metrics.accuracy import Confusion, OperatingPoint

CALIBRATION_BINS = 15


class Doubt(NamedTuple):
    """An image, by its `row`, whose answer is not its label. Both are in words.

    `score` says how sure that answer is, and `subject` is the class whose heat map explains it.
    """

    row: int
    label: str
    answer: str
    score: float
    subject: str


class Bin(NamedTuple):
    """The images whose top score lies in one interval: their number, mean score and top-1."""

    samples: int
    score: float
    top1: float


@dataclass(frozen=True)
class Findings:
    """`scores` are as `evaluate --json` has them. Only classes fill the fields after `wrong`."""

    scores: dict[str, Any]
    wrong: list[Doubt]
    confusion: Confusion | None = None
    calibration: list[Bin] = field(default_factory=list)
    recall_intervals: dict[str, list[float]] = field(default_factory=dict)
    operating_points: dict[str, list[OperatingPoint]] = field(default_factory=dict)


def calibration_bins(scores: np.ndarray, hits: np.ndarray) -> list[Bin]:
    """Those of the equal intervals of (0, 1] that hold any top score."""
    numbers = np.ceil(scores * CALIBRATION_BINS)
    members = (numbers == number for number in np.unique(numbers))
    return [Bin(int(own.sum()), float(scores[own].mean()), float(hits[own].mean())) for own in members]


def calibration_error(bins: list[Bin]) -> float:
    """The gap between score and top-1 in each bin, weighted by its size."""
    return sum(one.samples * abs(one.score - one.top1) for one in bins) / sum(one.samples for one in bins)

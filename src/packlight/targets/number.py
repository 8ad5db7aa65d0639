"""One number an image, with an interval."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packlight.errors import listing, require
from packlight.metrics.findings import Doubt
from packlight.metrics.intervals import Weighted, upper_limit
from packlight.metrics.names import in_digits
from packlight.networks.head_fitting import evenly
from packlight.networks.state import State
from packlight.targets.protocol import Examples, Line, defined
from packlight.targets.regressed import Regressed

COVERAGE = 0.9
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?")
_THOUSANDS = re.compile(r"[-+\N{MINUS SIGN}]?[1-9]\d{0,2},\d{3}")
_OF_CLASSES = re.compile(r"label|class|categor|target|species|type|(id|idx|index|code)s?$|^(y|\d+)$")
_OF_AMOUNTS = re.compile(r"(^|[\W_])(counts?|age|price|weight|mass|length|area|score|amount|n|num)($|[\W_])")
_FEW = 10  # Whole numbers of no more values are classes, unless their column's name says otherwise.
_AT_A_BOUND = 0.05  # If this share of the values is the least or the greatest, none is taken to lie beyond.
_MOST_POINTS = 1000


class _Scaled(nn.Linear):
    """Its tensors are in units of the values' deviation, so that one rate suits any task."""

    def __init__(self, features: int, centre: float, deviation: float) -> None:
        super().__init__(features, 1)
        self.centre, self.deviation = centre, deviation

    def forward(self, features: Tensor) -> Tensor:
        own = super().forward(features)
        return own.to(torch.promote_types(own.dtype, torch.float32)) * self.deviation + self.centre


class Number(Regressed):
    """It stores the interval's `margin`, and any `least` or `most` value. A row has a value and its interval.

    `moments` are the training values' mean and deviation, and then the bounds of all values.
    """

    name, meaning, metric, merit = "number", "the number itself is predicted", "mae", "r2"
    labels_repeat = False
    stretches = (1.0, 1.25, 1.5, 2.0)  # A regression aims at the mean, and the least MAE is at the median.

    @staticmethod
    def may_be_meant(counts: Counter[str], column: str | None) -> str | None:
        if column is None or len(counts) < 3 or not all(map(_NUMBER.fullmatch, counts)):
            return None
        values, name = sorted(set(map(_parsed, counts))), column.lower()
        are_numbered = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
        if not all(value.is_integer() for value in values):
            are_ids = False
        elif _OF_CLASSES.search(name):
            are_ids = are_numbered or len(values) <= max(_FEW, counts.total() / 2)
        else:
            are_common = are_numbered and min(counts.values()) > 2
            are_ids = not _OF_AMOUNTS.search(name) and (are_common or len(values) <= _FEW)
        span = f"from {values[0]:g} to {values[-1]:g}"
        return None if are_ids else f"the column {column!r} has {len(values):,} different numbers, {span}"

    @staticmethod
    def text_of(label: Any, names: Sequence[str]) -> str:
        values = np.asarray(label).reshape(-1).tolist()
        require(len(values) == 1, f"{label!r:.60} is no single number.")
        return "" if values[0] is None or values[0] != values[0] else str(values[0])

    @staticmethod
    def classes_in(texts: Sequence[str], wanted: Sequence[str] | None) -> list[str]:
        require(not wanted, "a number has no classes, so leave out `classes`.")
        return ["value"]

    def encode(self, texts: Sequence[str]) -> np.ndarray:
        wrong = [text for text in texts if not (_NUMBER.fullmatch(text) and abs(_parsed(text)) < 1e30)]
        require(
            not wrong, f"the task predicts a number, and {listing(wrong, 3)} is none. Leave out any unit."
        )
        commas = [text for text in texts if "," in text]
        require(
            not (commas and all(map(_THOUSANDS.fullmatch, commas))),
            f"the comma in {listing(commas, 3)} may mark thousands or decimals. Write them without it.",
        )
        return np.array([*map(_parsed, texts)], np.float32).reshape(-1, 1)

    def planned(self, truth: np.ndarray) -> dict[str, Any]:
        values = truth[:, 0].astype(float)
        require(values.min() < values.max(), f"every training image has the number {values[0]:g}.")
        ends = zip((values.min(), values.max()), (-1e30, 1e30), strict=True)
        bounds = [
            end if (values == end).sum() > max(_AT_A_BOUND * len(values), 2) else none for end, none in ends
        ]
        return {"moments": [*map(float, (values.mean(), values.std(), *bounds))]}

    @property
    def _units(self) -> tuple[float, float]:
        return (self.moments[0], self.moments[1]) if self.moments else (0.0, 1.0)

    def head(self, features: int) -> nn.Linear:
        return _Scaled(features, *self._units)

    def packed(self, live: State) -> State:
        centre, deviation = self._units
        return {key: own * deviation + centre * (key == "bias") for key, own in live.items()}

    def unpacked(self, head: State) -> State:
        centre, deviation = self._units
        return {key: (own - centre * (key == "bias")) / deviation for key, own in head.items()}

    def loss(self, outputs: Tensor, truth: Tensor, smoothing: float) -> Tensor:
        errors = (outputs - truth) / self._units[1]
        return F.smooth_l1_loss(errors, torch.zeros_like(errors), beta=0.5)

    def ideal(self, truth: Tensor) -> Tensor:
        return truth

    @property
    def _bounds(self) -> Sequence[float]:
        return self.moments[2:] if self.moments else self.stored["bounds"].tolist()

    def error(self, outputs: Tensor, ideal: Tensor) -> Tensor:
        return (self.scores(outputs) - ideal).abs().sum()

    def calibrated(self, head: State, unseen: Tensor, truth: Tensor) -> tuple[State, State]:
        errors = (self.scores(unseen) - truth).abs().flatten().sort().values
        stored = {"margin": [upper_limit(errors, COVERAGE)], "bounds": self._bounds}
        return head, {key: torch.tensor(own, dtype=torch.float32) for key, own in stored.items()}

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs.clamp(*self._bounds)

    def answer(self, outputs: Tensor, top_k: int, thresholds: Mapping[str, float]) -> Line:
        return dict(zip(self.columns, self.rows(outputs[None], outputs)[0].tolist(), strict=True))

    @property
    def thresholded(self) -> Sequence[str]:
        return ()

    def level(self, line: Line) -> float:
        return line["value"]

    @property
    def columns(self) -> Sequence[str]:
        return "value", "low", "high"

    def rows(self, outputs: Tensor, labels: Tensor) -> Tensor:
        margin = float(self.stored.get("margin", 0))
        return self.scores(self.scores(outputs) + outputs.new_tensor([0, -margin, margin]))

    def row(self, line: Line, truth: Any) -> Sequence[float]:
        return [line[column] for column in self.columns]

    def main(self, marks: np.ndarray, truth: np.ndarray) -> Weighted:
        errors = abs(marks[:, 0].astype(float) - truth[:, 0])
        return lambda weights: errors @ weights / weights.sum()

    def results(self, rows: np.ndarray, truth: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
        true, predicted = truth[:, 0].astype(float), rows[:, 0].astype(float)
        shown = evenly(len(true), _MOST_POINTS).numpy()
        return {
            **self.main_results(rows, truth, groups),
            "r2": defined(1 - np.square(predicted - true).mean() / (true.var() or np.nan)),
            "coverage": float(_is_within(rows, true).mean()),
            "points": np.column_stack([true, predicted])[shown].tolist(),
        }

    def mistakes(self, rows: np.ndarray, truth: np.ndarray) -> Iterator[Doubt]:
        """The values that lie outside their interval."""
        return self._doubts(rows[:, 0], truth[:, 0], ~_is_within(rows, truth[:, 0]))

    def suspects(self, seen: Examples) -> Iterator[Doubt]:
        unseen, true = self.scores(self.left_out(seen))[:, 0].numpy(), seen.truth[:, 0].numpy()
        errors = abs(unseen - true)
        return self._doubts(unseen, true, errors > -math.log(0.02) * errors.mean())

    def _doubts(self, predicted: np.ndarray, true: np.ndarray, chosen: np.ndarray) -> Iterator[Doubt]:
        """A score is the chance of a smaller error, if errors fall off exponentially."""
        errors = abs(predicted - true)
        usual = errors.mean()
        for row in np.flatnonzero(chosen).tolist():
            words = in_digits(true[row]), in_digits(predicted[row])
            yield Doubt(row, *words, -math.expm1(-errors[row] / usual), self.classes[0])


def _parsed(text: str) -> float:
    return float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def _is_within(rows: np.ndarray, true: np.ndarray) -> np.ndarray:
    return (rows[:, 1] <= true) & (true <= rows[:, 2])

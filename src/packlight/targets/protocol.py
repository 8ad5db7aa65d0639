"""All that the reader, the trainer, the pack and the predictor know of a target."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor, nn

from packlight.metrics.findings import Doubt, Findings
from packlight.metrics.intervals import Comparison, Weighted, resampled_comparison, resampled_interval
from packlight.networks.state import State

Line = dict[str, Any]  # As `predict` prints it.
LISTED = "\x1f"  # The reader gives each image one text. In a list of labels, this stands before each.


class Examples(NamedTuple):
    """Some images' features, what the head should make of them, and the number of each one's group."""

    features: Tensor
    truth: Tensor
    groups: Tensor


class Material(NamedTuple):
    """What a target may use when its task has been trained. Each function runs the network."""

    head: State
    refits: bool  # Whether the head was held still, and must be fitted anew.
    foreseen: Any  # What `foresee` gave.
    seen: Callable[[], Examples]  # Training images.
    held: Callable[[], Examples]  # Those that `holds_back` has kept from training.
    backbone: nn.Module
    images: Callable[
        [int], tuple[Iterable[Tensor], Tensor]
    ]  # At most so many, standardised, and their groups.


@dataclass(frozen=True)
class Target(ABC):
    """What one task predicts. `classes` name the head's outputs, and `stored` is what `finish` found.

    An image's truth is what `encode` makes of its label. `lopsided` and `moments` come from `planned`.
    """

    classes: Sequence[str]
    stored: State = field(default_factory=dict)
    lopsided: Sequence[int] = ()
    moments: Sequence[float] | None = None

    name: ClassVar[str]  # As the setting `target` has it.
    meaning: ClassVar[str]  # For a message that offers it.
    metric: ClassVar[str]  # The key of its main score, in `METRICS`.
    merit: ClassVar[str]  # That of a share which training raises, and pruning may cost.
    competes: ClassVar[bool] = False  # Whether its outputs are rivals, of which the highest is the answer.
    learns: ClassVar[bool] = True  # Whether it takes gradient steps. If not, it needs a base.
    takes_lists: ClassVar[bool] = False  # Whether a table may give an image several labels, or none.
    labels_repeat: ClassVar[bool] = True  # Whether that tells their column from the others of a table.
    bare_label: ClassVar[str | None] = None  # That of training images which lie in no class's folder.
    holds_back: ClassVar[float] = 0.0  # The share of the training images that only `finish` gets.
    pace: ClassVar[float] = 1.0  # Scales the default rates on a base with stages.
    least_side: ClassVar[int] = 0  # Of its input, in pixels, unless the user gives a shape.

    # Labels.

    @staticmethod
    def may_be_meant(counts: Counter[str], column: str | None) -> str | None:
        """Why labels that would be classes may be meant for it. `column` is a table's name for them."""
        return None

    @staticmethod
    def text_of(label: Any, names: Sequence[str]) -> str | None:
        """A label that was given in Python, as the reader's text. None leaves it to be read as a class."""
        return None

    @staticmethod
    @abstractmethod
    def classes_in(texts: Sequence[str], wanted: Sequence[str] | None) -> list[str]:
        """Its `classes`, from the distinct training labels and any classes that the user wants."""

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> np.ndarray:
        """Each label's truth: a class's number, by which splits are stratified, or else a row of floats."""

    def only_scored(self, truth: np.ndarray) -> np.ndarray | None:
        """Which of these images it must not train on, if any."""
        return None

    def planned(self, truth: np.ndarray) -> dict[str, Any]:
        """Its fields that follow from the training images. The plan holds them."""
        return {}

    # The head. Its state is always as the pack has it: `weight` and `bias` give the outputs.

    def head(self, features: int) -> nn.Linear:
        """The layer that trains."""
        return nn.Linear(features, len(self.classes))

    def packed(self, live: State) -> State:
        """From that layer's own tensors."""
        return live

    def unpacked(self, head: State) -> State:
        """Back to those."""
        return head

    def reader(self, backbone: nn.Module) -> Any:
        """A module around the base that gives the head its features and has a `heat` map, or else None."""
        return None

    def loss(self, outputs: Tensor, truth: Tensor, smoothing: float) -> Tensor:
        """The mean over a batch, if it `learns`."""
        raise NotImplementedError

    def first_head(self, seen: Examples) -> State:
        """The head that training starts from, if it `learns`."""
        raise NotImplementedError

    def foresee(self, seen: Examples) -> Any:
        """Plain values for `finish`, from features that have not yet learnt anything."""
        return None

    def has_collapsed(self, outputs: Tensor) -> bool:
        """Whether these unlike images all get one answer."""
        return bool(outputs.std(0, correction=0).max() <= 1e-4 * outputs.abs().max())

    @abstractmethod
    def finish(self, material: Material) -> tuple[State, State]:
        """The final head, and what to store beside it."""

    # Answers.

    @abstractmethod
    def scores(self, outputs: Tensor) -> Tensor:
        """What an answer says of each output, along the last axis."""

    @abstractmethod
    def answer(self, outputs: Tensor, top_k: int, thresholds: Mapping[str, float]) -> Line:
        """Its keys of an image's line."""

    @property
    def thresholded(self) -> Sequence[str]:
        """The names that a user's thresholds may have."""
        return self.classes

    def subject(self, line: Line) -> str:
        """The class whose heat map explains an answer."""
        return self.classes[0]

    def level(self, line: Line) -> float:
        """The number in an answer whose mean shows a drift."""
        return line["score"]

    def margin(self, line: Line) -> float:
        """How far an answer is from another, from 0 to 1."""
        return 0.0

    @property
    @abstractmethod
    def columns(self) -> Sequence[str]:
        """Those of its answers in a table."""

    def cells(self, line: Line) -> Line:
        return {column: line[column] for column in self.columns}

    def described(self) -> dict[str, Any]:
        """What the user of an export needs to know of it, as plain values."""
        return {"target": self.name, **{key: own.tolist() for key, own in self.stored.items()}}

    # Scores. Each image is judged by one row of numbers, from its outputs or from its line.

    @abstractmethod
    def rows(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """For a batch. `labels` are the classes' numbers, if its truth is those."""

    @abstractmethod
    def row(self, line: Line, truth: Any) -> Sequence[float]:
        """For a line. It starts as one of `rows` does."""

    def marks(self, rows: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """All that `main` and `compare` need of the rows."""
        return rows

    @abstractmethod
    def main(self, marks: np.ndarray, truth: np.ndarray) -> Weighted:
        """The main score."""

    @abstractmethod
    def results(self, rows: np.ndarray, truth: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
        """Its scores, as results.json has them."""

    def main_results(self, rows: np.ndarray, truth: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
        main = self.main(self.marks(rows, truth), truth)
        score = defined(main(np.ones(len(rows))))
        found = {"metric": self.metric, "score": score, "interval": resampled_interval(main, groups)}
        return {**found, self.metric: score, "samples": len(rows)}

    def compare(
        self, marks: np.ndarray, others: np.ndarray, truth: np.ndarray, groups: np.ndarray
    ) -> Comparison | None:
        return resampled_comparison(self.main(marks, truth), self.main(others, truth), groups)

    @abstractmethod
    def mistakes(self, rows: np.ndarray, truth: np.ndarray) -> Iterator[Doubt]:
        """Among the rows of lines."""

    def findings(self, rows: np.ndarray, truth: np.ndarray, groups: np.ndarray) -> Findings:
        """All that `evaluate` says of the rows of lines."""
        return Findings(self.results(rows, truth, groups), [*self.mistakes(rows, truth)])

    def masks(self, paths: Sequence[str], truth: np.ndarray) -> dict[str, Path | None]:
        """The images whose heat maps can be scored, each with its mask's file, or None for no defect."""
        return {}

    @abstractmethod
    def suspects(self, seen: Examples) -> Iterator[Doubt]:
        """The training images that all other groups speak against."""


def defined(value: float) -> float | None:
    return None if np.isnan(value) else float(value)

"""The table that maps each epoch to a task and a phase. Data, learning rate and callbacks all read it."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal

PhaseName = Literal["train", "retrain"]
Decay = Literal["cosine", "linear", "constant", "step"]


@dataclass(frozen=True)
class Phase:
    """A run of epochs on one task with one optimiser. It prunes `prune` of the task's weights.

    A `head` phase leaves the backbone alone. With `together`, those tasks train at once under one label.
    """

    task: str
    name: PhaseName | Literal["head"]
    epochs: int
    lr: float
    schedule: Decay = "cosine"
    step_epochs: int = 30
    optimizer: str = "torch.optim.SGD"
    optimizer_args: dict[str, Any] = field(default_factory=dict)
    prune: float = 0.0
    together: tuple[str, ...] = ()

    @property
    def tasks(self) -> tuple[str, ...]:
        return self.together or (self.task,)

    def lr_at(self, epochs_in: float) -> float:
        """The learning rate after this many epochs of the phase, fractions included."""
        return self.lr * self.decay_at(epochs_in)

    def decay_at(self, epochs_in: float) -> float:
        """The share of its first value that a learning rate has by then."""
        done = epochs_in / self.epochs
        factors = {
            "cosine": (1 + math.cos(math.pi * done)) / 2,
            "linear": 1 - done,
            "constant": 1.0,
            "step": 0.1 ** (epochs_in // self.step_epochs),
        }
        return factors[self.schedule]


class Schedule:
    """Phases in order. A phase may have no epochs: its boundaries still happen."""

    def __init__(self, phases: Sequence[Phase]) -> None:
        self.phases = list(phases)
        self.ends = list(accumulate(phase.epochs for phase in phases))
        self.epochs = self.ends[-1]

    def locate(self, epoch: int) -> tuple[Phase, int]:
        """The phase of an epoch and the epoch's number in it. Past the end, those of the last epoch."""
        epoch = min(epoch, self.epochs - 1)
        index = bisect_right(self.ends, epoch)
        phase = self.phases[index]
        return phase, epoch - (self.ends[index] - phase.epochs)

    def opens_task(self, index: int) -> bool:
        return index == 0 or self.phases[index - 1].task != self.phases[index].task

    def closes_task(self, index: int) -> bool:
        return index == len(self.phases) - 1 or self.phases[index + 1].task != self.phases[index].task


@dataclass
class Position:
    """How far a run has come. Boundaries act when this lags the schedule, so each happens exactly once."""

    epochs: int = 0
    phases_entered: int = 0
    phases_left: int = 0
    mid_epoch: bool = False

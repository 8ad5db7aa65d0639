"""The table that maps each epoch to a task and a phase. Data, learning rate and callbacks all read it."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal

from packlight.errors import require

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


class Progress:
    """Where a run stands in its schedule."""

    def __init__(self, schedule: Schedule, seed: int) -> None:
        self.schedule, self.position, self._seed = schedule, Position(), seed
        self._last_phases = {task: n for n, phase in enumerate(schedule.phases) for task in phase.tasks}

    @property
    def phase(self) -> Phase:
        """The phase that was entered last."""
        return self.schedule.phases[max(self.position.phases_entered - 1, 0)]

    def locate(self) -> tuple[Phase, int]:
        """The phase of the first unfinished epoch, and that epoch's number in it."""
        # By its own count of epochs: the trainer's lags by one when a run is resumed.
        return self.schedule.locate(self.position.epochs)

    def next_epoch(self) -> tuple[tuple[str, ...], tuple[object, ...]]:
        """The tasks of that epoch, and a key for its randomness that ignores other tasks."""
        phase, epoch = self.locate()
        return phase.tasks, (self._seed, phase.task, phase.name, epoch)

    @property
    def is_over(self) -> bool:
        return self.position.phases_left == len(self.schedule.phases)

    def has_finished(self, task: str) -> bool:
        return self._last_phases.get(task, math.inf) < self.position.phases_left

    def finished_tasks(self) -> list[str]:
        return list(filter(self.has_finished, self._last_phases))

    def started_tasks(self) -> list[str]:
        """Those that can be scored. It is an error if there are none."""
        started = self.schedule.phases[: self.position.phases_entered]
        require(
            started, "no task has been trained yet: give the --ckpt_path of a run that has done an epoch."
        )
        return list(dict.fromkeys(task for phase in started for task in phase.tasks))

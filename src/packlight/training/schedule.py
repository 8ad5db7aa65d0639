"""The table that maps each epoch to a task and a phase. Data, learning rate and callbacks all read it."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal

from packlight.errors import require

PhaseName = Literal["train", "retrain"]
Decay = Literal["cosine", "linear", "constant", "step", "one_cycle"]

_WARM_UP = 0.15  # The share of a phase in which one_cycle rises.


@dataclass(frozen=True)
class Phase:
    """A run of epochs on one task with one optimiser. It prunes `prune` of the task's weights.

    A `head` phase leaves the backbone alone, and a `fit` phase trains nothing: its one step is empty.
    With `together`, those tasks train at once under one label.
    An epoch is one pass over the images, unless that has fewer than `epoch_steps` steps. Without
    `whole_passes` it has exactly those, and the next epoch goes on where it stopped.
    Adam trains the groups of parameters in `adam_rates`, and `optimizer` the rest, which `group` names.
    """

    task: str
    name: PhaseName | Literal["head", "fit"]
    epochs: int
    lr: float
    schedule: Decay = "cosine"
    step_epochs: int = 30
    optimizer: str = "torch.optim.SGD"
    optimizer_args: dict[str, Any] = field(default_factory=dict)
    prune: float = 0.0
    together: tuple[str, ...] = ()
    epoch_steps: int = 0
    whole_passes: bool = True
    group: str = "network"
    adam_rates: dict[str, float] = field(default_factory=dict)
    steps: int = 0  # What its length comes to. The plan fills this in.

    @property
    def tasks(self) -> tuple[str, ...]:
        return self.together or (self.task,)

    @property
    def uses_adam(self) -> bool:
        """Whether `lr` is a rate for Adam, like those in `adam_rates`."""
        return self.optimizer in ("torch.optim.Adam", "torch.optim.AdamW")

    def batches_per_epoch(self, per_pass: int, per_step: int) -> int:
        return max(self.epoch_steps * per_step, per_pass if self.whole_passes else 0)

    def decay_at(self, epochs_in: float) -> float:
        """The share of its nominal value that a learning rate has after this many epochs of the phase."""
        done = epochs_in / self.epochs
        cosine = (1 + math.cos(math.pi * done)) / 2
        factors = {
            "cosine": cosine,
            "one_cycle": cosine * min(0.05 + 0.95 * done / _WARM_UP, 1),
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

    def index_of(self, epoch: int) -> int:
        return bisect_right(self.ends, epoch)

    def locate(self, epoch: int) -> tuple[Phase, int]:
        """The phase of an epoch and the epoch's number in it. Past the end, those of the last epoch."""
        epoch = min(epoch, self.epochs - 1)
        index = self.index_of(epoch)
        return self.phases[index], epoch - self._start(index)

    def shorten(self, index: int, epochs: int) -> None:
        """End a phase after this many epochs. Its learning rate keeps the course that was planned."""
        spared = self.ends[index] - self._start(index) - epochs
        self.ends[index:] = [end - spared for end in self.ends[index:]]
        self.epochs = self.ends[-1]

    def _start(self, index: int) -> int:
        return self.ends[index - 1] if index else 0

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

    def __init__(self, schedule: Schedule, seed: int, position: Position | None = None) -> None:
        self.schedule, self.position, self._seed = schedule, position or Position(), seed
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

    def next_batches(self, per_pass: int, per_step: int) -> range:
        """The numbers, within their phase, of that epoch's batches, given how many make a pass and a step."""
        phase, epoch = self.locate()
        count = phase.batches_per_epoch(per_pass, per_step)
        return range(epoch * count, (epoch + 1) * count)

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

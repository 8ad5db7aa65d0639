"""From a module's settings to the phases of its schedule."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import nn

from packlight.errors import PacklightError, nearest, require
from packlight.training.defaults import SGD, SGD_ARGS, SGD_LR, Defaults
from packlight.training.optimizers import build_optimizer, declared_lr, full_name, optimizer_class
from packlight.training.schedule import Decay, Phase, PhaseName

IN_PASSES: dict[str, Any] = {"epoch_steps": 0, "whole_passes": True}


def in_steps(steps: int) -> dict[str, Any]:
    """The length of a phase of about this many steps. Its epochs set how often it is validated and saved."""
    most = max(min(math.ceil(steps / 25), 20), math.ceil(steps / 1000), 1)
    epochs = min(range(most, (most - 1) // 2, -1), key=lambda count: min(steps % count, -steps % count))
    return {"epochs": epochs if steps else 0, "epoch_steps": round(steps / epochs), "whole_passes": False}


@dataclass
class Override:
    """Other training settings for one task, one phase, or one phase of one task.

    Args:
        task: The task's name. Null is every task.
        phase: train or retrain. Null is both.
        epochs: The length of the phase, in passes over the images.
        lr: The learning rate at the start of the phase.
        schedule: How the learning rate falls.
        step_epochs: The epochs between the steps of the step schedule.
        optimizer: The optimiser's class. Another class does not inherit the model's lr and optimizer_args.
        optimizer_args: The optimiser's other arguments.
    """

    task: str | None = None
    phase: PhaseName | None = None
    epochs: int | None = None
    lr: float | None = None
    schedule: Decay | None = None
    step_epochs: int | None = None
    optimizer: str | None = None
    optimizer_args: dict[str, Any] | None = None

    @property
    def sets_only_epochs(self) -> bool:
        return self == Override(self.task, self.phase, self.epochs)


@dataclass(frozen=True)
class Recipe:
    """A module's training settings, and their overrides."""

    epochs: int
    lr: float | list[float] | None
    schedule: Decay
    step_epochs: int
    optimizer: str
    optimizer_args: dict[str, Any]
    overrides: list[Override]
    defaults: Defaults
    epoch_steps: int = 0
    whole_passes: bool = True

    def phase(
        self, tasks: list[str], task: str, name: PhaseName, lr_scale: float = 1.0, **changes: Any
    ) -> Phase:
        """One phase. `lr_scale` scales SGD's default rate; `changes` apply before overrides do."""
        own = replace(self, **(IN_PASSES | changes if "epochs" in changes else changes))
        require(
            not isinstance(own.lr, list) or len(own.lr) == len(tasks),
            f"a list of learning rates needs one for each of the {len(tasks)} tasks, not {own.lr}.",
        )
        settings = {key: value for key, value in vars(own).items() if key not in ("overrides", "defaults")}
        settings["lr"] = own.lr[tasks.index(task)] if isinstance(own.lr, list) else own.lr
        for override in self.overrides:
            if override.task is not None and override.task not in tasks:
                raise PacklightError(
                    f"overrides: no task is {override.task!r}. {nearest(override.task, tasks)}"
                )
            if override.task in (None, task) and override.phase in (None, name):
                if override.optimizer and full_name(override.optimizer) != full_name(settings["optimizer"]):
                    settings |= {"lr": None, "optimizer_args": {}}
                if override.epochs is not None:
                    settings |= IN_PASSES
                settings |= {k: v for k, v in asdict(override).items() if k in settings and v is not None}
        optimizer = settings["optimizer"] = full_name(settings["optimizer"])
        lr, arguments = self._usual(optimizer, lr_scale)
        settings["lr"] = lr if settings["lr"] is None else settings["lr"]
        settings["optimizer_args"] = arguments | settings["optimizer_args"]
        return _checked(Phase(task, name, **settings))

    def _usual(self, optimizer: str, lr_scale: float) -> tuple[float, dict[str, Any]]:
        """An optimiser's default rate and arguments. Any but SGD and the recipe's own keeps its class's."""
        if issubclass(optimizer_class(optimizer), torch.optim.SGD):
            return SGD_LR * lr_scale, SGD_ARGS if optimizer == SGD else {}
        if optimizer == self.defaults.optimizer:
            return self.defaults.lr, self.defaults.optimizer_args
        return declared_lr(optimizer), {}


def _checked(phase: Phase) -> Phase:
    require(phase.epochs >= 0, f"epochs cannot be negative: {phase.epochs} for the {phase.name} phase.")
    require(0 <= phase.lr < math.inf, f"a learning rate must be 0 or more, and finite, not {phase.lr}.")
    require(phase.step_epochs >= 1, f"step_epochs must be 1 or more, not {phase.step_epochs}.")
    require("lr" not in phase.optimizer_args, "set the learning rate with `lr`, not in optimizer_args.")
    build_optimizer(phase, [nn.Parameter(torch.zeros(2, 2))])
    return phase

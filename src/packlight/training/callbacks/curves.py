"""Training curves: a row for each epoch in the record, and the same by task for the loggers."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from packlight.errors import DivergedError

if TYPE_CHECKING:
    from packlight.training.module import TaskModule


class Curves(Callback):
    """Averages the terms of the loss, and stops the run when they are no longer finite.

    Sums stay on the device, and are read only every `log_every_n_steps` and at an epoch's end.
    """

    def on_train_epoch_start(self, *_: Any) -> None:
        self._sums: dict[str, Tensor] = {}
        self._steps = 0

    def on_train_batch_end(self, trainer: Trainer, module: TaskModule, outputs: Any, *_: Any) -> None:  # type: ignore[override]
        for name, value in outputs["terms"].items():
            self._sums[name] = self._sums.get(name, 0) + value.float()
        self._steps += 1
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and self._steps % every == 0:
            self._means(module)
            log_by_task(module, {"step_loss": float(outputs["terms"]["loss"])})

    def on_train_epoch_end(self, trainer: Trainer, module: TaskModule) -> None:  # type: ignore[override]
        values = {f"train_{name}": mean for name, mean in self._means(module).items()}
        values["lr"] = trainer.optimizers[0].param_groups[0]["lr"]
        # The last step of an epoch can overflow the weights without any loss having shown it.
        if not torch.stack([parameter.isfinite().all() for parameter in module.parameters()]).all():
            raise DivergedError(module.phase.task)
        values |= module.epoch_metrics()
        where = {"epoch": module.position.epochs, "step": trainer.global_step}
        module.record.epochs.append(
            {**where, "task": module.phase.task, "phase": module.phase.name, **values}
        )
        log_by_task(module, values)

    def _means(self, module: TaskModule) -> dict[str, float]:
        # Reduced across ranks, so that all of them stop together.
        means = module.trainer.strategy.reduce(torch.stack(list(self._sums.values())) / self._steps).tolist()
        if not all(map(math.isfinite, means)):
            raise DivergedError(module.phase.task)
        return dict(zip(self._sums, means, strict=True))


def log_by_task(module: TaskModule, values: dict[str, float], task: str | None = None) -> None:
    """Send values to the trainer's loggers as TASK/NAME."""
    named = {f"{task or module.phase.task}/{name}": value for name, value in values.items()}
    for logger in module.trainer.loggers:
        logger.log_metrics({**named, "epoch": module.trainer.current_epoch}, module.trainer.global_step)

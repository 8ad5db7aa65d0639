"""Training curves: a row for each epoch in the record, and the same by task for the loggers."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from packlight.errors import DivergedError
from packlight.results.record import Record
from packlight.training.schedule import Progress


class Curves(Callback):
    """Averages the terms of the loss, and stops the run when they are no longer finite.

    Sums stay on the device, and are read only every `log_every_n_steps` and at an epoch's end.
    """

    def __init__(
        self,
        progress: Progress,
        record: Record,
        parameters: Callable[[], Iterable[Tensor]],
        more_columns: Callable[[], dict[str, float]],
    ) -> None:
        self._progress, self._record = progress, record
        self._parameters, self._more_columns = parameters, more_columns

    def on_train_epoch_start(self, *_: Any) -> None:
        self._sums: dict[str, Tensor] = {}
        self._steps = 0

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any) -> None:
        for name, value in outputs["terms"].items():
            self._sums[name] = self._sums.get(name, 0) + value.float()
        self._steps += 1
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and self._steps % every == 0:
            self._means(trainer)
            log_by_task(trainer, self._progress.phase.task, {"step_loss": float(outputs["terms"]["loss"])})

    def on_train_epoch_end(self, trainer: Trainer, _: LightningModule) -> None:
        phase = self._progress.phase
        values = {f"train_{name}": mean for name, mean in self._means(trainer).items()}
        main, *others = trainer.optimizers[0].param_groups
        values |= {"lr": main["lr"], **{f"lr_{one['name']}": one["lr"] for one in others if "name" in one}}
        # The last step of an epoch can overflow the weights without any loss having shown it.
        if not torch.stack([parameter.isfinite().all() for parameter in self._parameters()]).all():
            raise DivergedError(phase.task)
        values |= self._more_columns()
        where = {"epoch": self._progress.position.epochs, "step": trainer.global_step}
        self._record.epochs.append({**where, "task": phase.task, "phase": phase.name, **values})
        log_by_task(trainer, phase.task, values)

    def _means(self, trainer: Trainer) -> dict[str, float]:
        # Reduced across ranks, so that all of them stop together.
        means = trainer.strategy.reduce(torch.stack(list(self._sums.values())) / self._steps).tolist()
        if not all(map(math.isfinite, means)):
            raise DivergedError(self._progress.phase.task)
        return dict(zip(self._sums, means, strict=True))


def log_by_task(trainer: Trainer, task: str, values: dict[str, float]) -> None:
    """Send values to the trainer's loggers as TASK/NAME."""
    named = {f"{task}/{name}": value for name, value in values.items()}
    for logger in trainer.loggers:
        logger.log_metrics({**named, "epoch": trainer.current_epoch}, trainer.global_step)

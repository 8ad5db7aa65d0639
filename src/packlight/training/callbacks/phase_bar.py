"""A progress bar for each phase, on standard error."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from packlight.report.text import printable

if TYPE_CHECKING:
    from packlight.training.module import TaskModule


class PhaseBar(ProgressBar):
    """Names the task and the phase, and shows the latest loss and validation accuracy."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: tqdm | None = None
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_batch_end(self, trainer: Trainer, module: TaskModule, *_: Any) -> None:  # type: ignore[override]
        if self._bar is None:
            phase, epoch = module.schedule.locate(module.position.epochs)
            names, steps = list(module.data.tasks), int(trainer.num_training_batches)
            number = names.index(phase.tasks[-1]) + 1
            self._bar = tqdm(
                desc=f"[{number}/{len(names)}] {printable(phase.task)} {phase.name}",
                total=phase.epochs * steps,
                initial=epoch * steps,
                unit="step",
                disable=not self._enabled,
                dynamic_ncols=True,
                mininterval=0.2 if sys.stderr.isatty() else 30,  # A log file needs few lines.
            )
        self._bar.update()

    def on_train_epoch_end(self, trainer: Trainer, module: TaskModule) -> None:  # type: ignore[override]
        phase, epoch = module.schedule.locate(module.position.epochs)
        if self._bar is not None and (top1 := module.validation.get("val_top1")) is not None:
            self._bar.set_postfix_str(f"epoch {epoch + 1}/{phase.epochs}, top-1 {top1:.1%}", refresh=False)
        if epoch + 1 == phase.epochs:
            self._close()

    def on_train_end(self, *_: Any) -> None:
        self._close()

    def on_exception(self, *_: Any) -> None:
        self._close()

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

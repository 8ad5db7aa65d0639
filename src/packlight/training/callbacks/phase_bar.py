"""A progress bar for each phase, on standard error."""

import sys
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from packlight.data.datamodule import data_of
from packlight.metrics.names import METRICS
from packlight.report.text import printable
from packlight.training.schedule import Phase, Progress
from packlight.training.scoring import Scorer


class PhaseBar(ProgressBar):
    """Names the task and the phase, and shows the latest loss and validation accuracy."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: tqdm | None = None
        self._phase: Phase | None = None
        self._enabled = True

    def follow(self, progress: Progress, scorer: Scorer) -> None:
        """The module calls this, because the bar is made with the trainer, before there is a schedule."""
        self._progress, self._scorer = progress, scorer

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        phase, epoch = self._progress.locate()
        if self._bar is None or phase is not self._phase:  # Patience may have ended the last one.
            self._close()
            self._phase = phase
            names, steps = list(data_of(trainer).tasks), int(trainer.num_training_batches)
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

    def on_train_epoch_end(self, *_: Any) -> None:
        phase, epoch = self._progress.locate()
        key = self._scorer.target_of(phase.tasks[-1]).metric
        if self._bar is not None and (score := self._scorer.means.get(f"val_{key}")) is not None:
            latest = f"{METRICS[key].title} {METRICS[key].text(score)}"
            self._bar.set_postfix_str(f"epoch {epoch + 1}/{phase.epochs}, {latest}", refresh=False)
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

"""Ends a phase early, once training has stopped helping on held-out training images."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from packlight.data.datamodule import TaskInfo
from packlight.data.splitting import HELD_SPLIT
from packlight.results.record import Record
from packlight.training.callbacks.curves import log_by_task
from packlight.training.part import Part
from packlight.training.schedule import Phase, Progress
from packlight.training.scoring import Scorer


@dataclass
class _Best:
    top1: float = -math.inf
    epoch: int = 0
    tensors: list[Tensor] = field(default_factory=list)


class Patience(Part):
    """Scores the phase after each epoch. After `limit` without a new best, it goes back to the best and ends.

    `tensors` gives all that a phase changes. Scores count once `is_settled` holds for the share of the phase
    that is done. It must come before `TaskSequence`, which then finds the phase over.
    """

    def __init__(
        self,
        limit: int,
        tasks: Mapping[str, TaskInfo],
        progress: Progress,
        record: Record,
        scorer: Scorer,
        tensors: Callable[[Phase], list[Tensor]],
        is_settled: Callable[[Phase, float], bool],
    ) -> None:
        self._limit, self._progress, self._record, self._scorer = limit, progress, record, scorer
        self._tasks, self._tensors, self._is_settled = tasks, tensors, is_settled
        self._best = _Best()
        self._ended: dict[int, int] = {}  # The epochs of the phases that ended early, by index.

    def on_fit_start(self, trainer: Trainer, _: LightningModule) -> None:
        self._limit_trainer()

    def on_phase_end(self, _: Any, phase: Phase) -> None:
        self._best = _Best()

    def on_train_epoch_end(self, trainer: Trainer, _: LightningModule) -> None:
        if not trainer.is_last_batch:
            return
        phase, epoch = self._progress.locate()
        if phase.name == "fit":
            return
        scores, key = (
            self._scorer.evaluate(phase.tasks, HELD_SPLIT),
            self._scorer.target_of(phase.tasks[0]).merit,
        )
        top1 = fmean(
            own["balanced_top1" if self._tasks[task].lopsided else key] or 0 for task, own in scores.items()
        )
        self._record.epochs[-1][f"held_out_{key}"] = top1
        log_by_task(trainer, phase.task, {f"held_out_{key}": top1})
        if not self._is_settled(phase, (epoch + 1) / phase.epochs):
            return
        if top1 > self._best.top1:
            self._best = _Best(top1, epoch, [t.detach().to("cpu", copy=True) for t in self._tensors(phase)])
        elif epoch - self._best.epoch >= self._limit:
            self._end(phase, epoch + 1)

    @torch.no_grad()
    def _end(self, phase: Phase, epochs: int) -> None:
        for tensor, best in zip(self._tensors(phase), self._best.tensors, strict=True):
            tensor.copy_(best)
        index = self._progress.schedule.index_of(self._progress.position.epochs)
        self._ended[index] = epochs
        self._progress.schedule.shorten(index, epochs)
        self._limit_trainer()
        for task in phase.tasks:
            spared = self._record.tasks.get(task, {}).get("epochs_spared", 0)
            self._record.note(task, epochs_spared=spared + phase.epochs - epochs)

    def _limit_trainer(self) -> None:
        loop = self.trainer.fit_loop
        assert loop.max_epochs is not None
        loop.max_epochs = min(loop.max_epochs, self._progress.schedule.epochs)

    def save(self) -> dict[str, Any]:
        return {"patience": {"best": vars(self._best), "ended": self._ended}}

    def load(self, saved: dict[str, Any]) -> None:
        self._best, self._ended = _Best(**saved["patience"]["best"]), dict(saved["patience"]["ended"])
        for index, epochs in self._ended.items():
            self._progress.schedule.shorten(index, epochs)

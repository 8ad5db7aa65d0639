"""Walks one `Trainer.fit` through the schedule, and tells the other callbacks about its boundaries."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from packlight.errors import require
from packlight.seeds import derive_seed
from packlight.training.launchers import share_buffers
from packlight.training.part import BoundaryCallback
from packlight.training.schedule import Phase, Progress


class TaskSequence(Callback):
    """Crosses boundaries, and gives each epoch its seed, each phase its optimiser, each step its rate."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def on_train_start(self, trainer: Trainer, _: LightningModule) -> None:
        require(
            trainer.global_step or not self._progress.position.epochs,
            "this module has been trained already. Give fit the run's last.ckpt as ckpt_path to continue it, "
            "or make a new module with pack=... to add tasks.",
        )

    def on_train_epoch_start(self, trainer: Trainer, _: LightningModule) -> None:
        position = self._progress.position
        position.mid_epoch, entered = True, position.phases_entered
        self._cross_boundaries(trainer, enter_next=True)
        if position.phases_entered != entered:
            share_buffers(trainer)
            # Momentum left over from another phase would move weights that this one must hold.
            trainer.strategy.setup_optimizers(trainer)
        torch.manual_seed(derive_seed(*self._progress.next_epoch(), trainer.global_rank))

    def on_train_batch_start(self, trainer: Trainer, _: LightningModule, batch: Any, index: int) -> None:
        phase, epoch = self._progress.locate()
        done = epoch + index / trainer.num_training_batches
        for group in trainer.optimizers[0].param_groups:
            group["lr"] = group.get("own_lr", phase.lr) * phase.decay_at(done) * group.get("lr_factor", 1)

    def on_validation_start(self, trainer: Trainer, _: LightningModule) -> None:
        share_buffers(trainer)

    def on_train_epoch_end(self, trainer: Trainer, _: LightningModule) -> None:
        if not trainer.is_last_batch:  # Something stopped the epoch early: it must be run again.
            return
        share_buffers(trainer)
        self._progress.position.epochs += 1
        self._cross_boundaries(trainer, enter_next=False)
        self._progress.position.mid_epoch = False

    def _cross_boundaries(self, trainer: Trainer, enter_next: bool) -> None:
        """Leave every phase whose epochs are over. With `enter_next`, also enter the one that trains next."""
        schedule, position = self._progress.schedule, self._progress.position
        for index in range(position.phases_left, len(schedule.phases)):
            phase, over = schedule.phases[index], schedule.ends[index] <= position.epochs
            if position.phases_entered == index and (over or enter_next):
                position.phases_entered += 1
                if schedule.opens_task(index):
                    _announce(trainer, "on_task_start", phase.task)
                _announce(trainer, "on_phase_start", phase)
            if not over:
                return
            position.phases_left += 1
            _announce(trainer, "on_phase_end", phase)
            if schedule.closes_task(index):
                _announce(trainer, "on_task_end", phase.task)


def _announce(trainer: Trainer, hook: str, subject: Phase | str) -> None:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, BoundaryCallback):
            getattr(callback, hook)(trainer.lightning_module, subject)

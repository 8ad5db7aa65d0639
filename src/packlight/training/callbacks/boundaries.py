"""Walks one `Trainer.fit` through the schedule, and tells the other callbacks about its boundaries."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback, Trainer

from packlight.seeds import derive_seed
from packlight.training.schedule import Phase

if TYPE_CHECKING:
    from packlight.training.module import TaskModule


class BoundaryCallback(Callback):
    """A callback with four more hooks. Each runs once for its boundary, however often a run is resumed."""

    def on_task_start(self, module: Any, task: str) -> None:
        """Before the task's first phase."""

    def on_phase_start(self, module: Any, phase: Phase) -> None:
        """Before the phase's first epoch."""

    def on_phase_end(self, module: Any, phase: Phase) -> None:
        """After the phase's last epoch."""

    def on_task_end(self, module: Any, task: str) -> None:
        """After the task's last phase, and before the checkpoint of that epoch."""


class TaskSequence(Callback):
    """Crosses boundaries, and gives each epoch its seed, each phase its optimiser, each step its rate."""

    def on_train_epoch_start(self, trainer: Trainer, module: TaskModule) -> None:  # type: ignore[override]
        module.position.mid_epoch = True
        entered = module.position.phases_entered
        _cross_boundaries(module, enter_next=True)
        if module.position.phases_entered != entered:
            # Momentum left over from another phase would move weights that this one must hold.
            module.zero_grad()
            trainer.strategy.setup_optimizers(trainer)
        module.select_trainable()
        torch.manual_seed(derive_seed(*module.next_epoch(), trainer.global_rank))

    def on_train_batch_start(self, trainer: Trainer, module: TaskModule, batch: Any, index: int) -> None:  # type: ignore[override]
        phase, epoch = module.schedule.locate(module.position.epochs)
        done = epoch + index / trainer.num_training_batches
        for group in trainer.optimizers[0].param_groups:
            lr = group["own_lr"] * phase.decay_at(done) if "own_lr" in group else phase.lr_at(done)
            group["lr"] = lr * group.get("lr_factor", 1)

    def on_validation_start(self, trainer: Trainer, module: TaskModule) -> None:  # type: ignore[override]
        share_statistics(module)

    def on_train_epoch_end(self, trainer: Trainer, module: TaskModule) -> None:  # type: ignore[override]
        if not trainer.is_last_batch:  # Something stopped the epoch early: it must be run again.
            return
        share_statistics(module)
        module.position.epochs += 1
        _cross_boundaries(module, enter_next=False)
        module.position.mid_epoch = False


def _cross_boundaries(module: TaskModule, enter_next: bool) -> None:
    """Leave every phase whose epochs are over. With `enter_next`, also enter the one that trains next."""
    schedule, position = module.schedule, module.position
    for index in range(position.phases_left, len(schedule.phases)):
        phase, over = schedule.phases[index], schedule.ends[index] <= position.epochs
        if position.phases_entered == index and (over or enter_next):
            position.phases_entered += 1
            if schedule.opens_task(index):
                _announce(module, "on_task_start", phase.task)
            _announce(module, "on_phase_start", phase)
        if not over:
            return
        position.phases_left += 1
        _announce(module, "on_phase_end", phase)
        if schedule.closes_task(index):
            _announce(module, "on_task_end", phase.task)


def _announce(module: TaskModule, hook: str, subject: Phase | str) -> None:
    for callback in module.trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, BoundaryCallback):
            getattr(callback, hook)(module, subject)


def share_statistics(module: TaskModule) -> None:
    """DDP sends rank 0's buffers before each step, so after the last step the ranks differ."""
    if module.trainer.world_size > 1:
        for buffer in module.buffers():
            torch.distributed.broadcast(buffer, src=0)

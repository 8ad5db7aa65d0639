"""What keeps finished tasks as they are: seals at boundaries, masks at every step, frozen normalisation."""

import logging
from collections.abc import Callable, Collection
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from packlight.norm import freeze_statistics
from packlight.pack.ledger import Ledger
from packlight.pack.records import TaskRecord
from packlight.packnet.masks import WeightMasks
from packlight.training.journal import Journal
from packlight.training.part import Part
from packlight.training.schedule import Phase, Progress

log = logging.getLogger(__name__)


class Ownership(Part):
    """Hands a task the free weights, and seals those that it keeps. Seals are checked at each boundary.

    The `sharing` tasks must leave all that is not a prunable weight as it is.
    """

    def __init__(
        self,
        ledger: Ledger,
        record_of: Callable[[str], TaskRecord],
        sharing: Collection[str],
        journal: Journal | None,
    ) -> None:
        self._ledger, self._record_of, self._sharing, self._journal = ledger, record_of, sharing, journal

    def on_task_start(self, _: Any, task: str) -> None:
        self._ledger.open_task(inherit_state=task not in self._sharing)

    def on_phase_end(self, _: Any, phase: Phase) -> None:
        self._ledger.verify(state_is_shared=phase.task in self._sharing)

    def on_task_end(self, _: Any, task: str) -> None:
        self._ledger.seal_task(self._record_of(task))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._ledger.verify_all()

    on_test_start = on_predict_start = on_fit_start

    def on_validation_start(self, trainer: Trainer, _: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._ledger.verify_all()

    def save(self) -> dict[str, Any]:
        return {"ledger": self._ledger.state_dict(with_tasks=not (self._journal and self._journal.entries))}

    def load(self, saved: dict[str, Any]) -> None:
        self._ledger.load_state_dict(saved["ledger"])


class GradientMasks(Part):
    """Lets a step change only the current task's weights. Only the `owning` tasks train any."""

    def __init__(self, ledger: Ledger, progress: Progress, owning: Collection[str]) -> None:
        self._ledger, self._progress, self._owning = ledger, progress, owning
        self._forget()

    def _forget(self) -> None:
        self._masks, self._prunings = WeightMasks(), -1

    def on_train_start(self, *_: Any) -> None:
        self._forget()

    def on_phase_end(self, _: Any, phase: Phase) -> None:
        self._forget()

    def on_task_start(self, _: Any, task: str) -> None:
        if task in self._owning and len(self._ledger.closed_layers()) == len(self._ledger.owners):
            log.warning("No weight is free for task %r. A larger accuracy_budget would leave some.", task)

    def on_after_backward(self, *_: Any) -> None:
        if self._progress.phase.task not in self._owning:
            return
        if self._prunings != self._ledger.prunings:  # Before the step, so the held values are still right.
            self._forget()
            self._masks, self._prunings = self._ledger.masks(), self._ledger.prunings
        self._masks.mask_gradients()

    def on_train_batch_end(self, *_: Any) -> None:
        self._masks.restore()


class NormFreezing(Part):
    """Under `norm: frozen`, keeps running statistics as the first task left them."""

    def __init__(self, backbone: nn.Module, progress: Progress, is_frozen: Callable[[str], bool]) -> None:
        self._backbone, self._progress, self._is_frozen = backbone, progress, is_frozen

    def on_train_epoch_start(self, *_: Any) -> None:
        # At every epoch, because a checkpoint does not hold a layer's mode.
        if self._is_frozen(self._progress.phase.task):
            freeze_statistics(self._backbone)

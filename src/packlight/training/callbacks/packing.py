"""What keeps finished tasks as they are: seals at boundaries, masks at every step, frozen normalisation."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, Trainer

from packlight.norm import freeze_statistics
from packlight.packnet.masks import WeightMasks
from packlight.training.callbacks.boundaries import BoundaryCallback
from packlight.training.schedule import Phase

if TYPE_CHECKING:
    from packlight.methods.packnet_task import PackNetTask

log = logging.getLogger(__name__)


class Ownership(BoundaryCallback):
    """Hands a task the free weights, and seals those that it keeps. Seals are checked at each boundary."""

    def on_task_start(self, module: PackNetTask, task: str) -> None:
        ledger = module.ledger
        ledger.open_task(inherit_state=module.norm == "per_task")
        if not (module.masks or ledger.base) and len(ledger.closed_layers()) == len(ledger.owners):
            log.warning("No weight is free for task %r. A larger accuracy_budget would leave some.", task)

    def on_phase_end(self, module: PackNetTask, phase: Phase) -> None:
        module.ledger.verify(state_is_shared=module.shares_state(phase.task))

    def on_task_end(self, module: PackNetTask, task: str) -> None:
        module.ledger.seal_task(module.packed_task(task))


class GradientMasks(BoundaryCallback):
    """Lets a step change only the current task's weights."""

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._masks, self._prunings = WeightMasks(), -1

    def on_after_backward(self, trainer: Trainer, module: PackNetTask) -> None:  # type: ignore[override]
        if not module.gets_weights(module.phase.task):  # Then the optimiser has none of them.
            return
        if self._prunings != module.ledger.prunings:  # Before the step, so the held values are still right.
            self._forget()
            self._masks, self._prunings = module.ledger.masks(), module.ledger.prunings
        self._masks.mask_gradients()

    def on_train_batch_end(self, *_: Any) -> None:
        self._masks.restore()

    def on_phase_end(self, module: PackNetTask, phase: Phase) -> None:
        self._forget()

    def on_train_start(self, *_: Any) -> None:
        self._forget()


class NormFreezing(Callback):
    """Under `norm: frozen`, keeps running statistics as the first task left them."""

    def on_train_epoch_start(self, trainer: Trainer, module: PackNetTask) -> None:  # type: ignore[override]
        # At every epoch, because a checkpoint does not hold a layer's mode.
        if module.norm_is_frozen(module.phase.task):
            freeze_statistics(module.backbone)

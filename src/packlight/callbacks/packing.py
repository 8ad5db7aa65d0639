"""PackNet's three duties: prune and seal at boundaries, mask at every step, freeze normalisation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, Trainer

from packlight.callbacks.sequence import BoundaryCallback
from packlight.norm import freeze_statistics
from packlight.packnet.masks import WeightMask
from packlight.packnet.schedule import Phase

if TYPE_CHECKING:
    from packlight.modules.packnet_task import PackNetTask


class Pruning(BoundaryCallback):
    """Hands a task the free weights, prunes them, and seals the rest. Seals are checked at each boundary."""

    def on_task_start(self, module: PackNetTask, task: str) -> None:
        module.ledger.open_task(inherit_state=module.norm == "per_task")

    def on_phase_start(self, module: PackNetTask, phase: Phase) -> None:
        if phase.prune:
            module.ledger.prune(phase.prune)

    def on_phase_end(self, module: PackNetTask, phase: Phase) -> None:
        module.ledger.verify(state_is_shared=module.norm_is_frozen(phase.task))

    def on_task_end(self, module: PackNetTask, task: str) -> None:
        module.ledger.seal_task(module.packed_task(task))


class GradientMasks(Callback):
    """Lets a step change only the current task's weights."""

    def __init__(self) -> None:
        self._masks: list[WeightMask] = []

    def on_train_epoch_start(self, trainer: Trainer, module: PackNetTask) -> None:  # type: ignore[override]
        self._masks = module.ledger.masks()

    def on_after_backward(self, *_: Any) -> None:
        for mask in self._masks:
            mask.mask_gradient()

    def on_train_batch_end(self, *_: Any) -> None:
        for mask in self._masks:
            mask.restore()

    def on_train_epoch_end(self, *_: Any) -> None:
        self._masks = []


class NormFreezing(Callback):
    """Under `norm: frozen`, keeps running statistics as the first task left them."""

    def on_train_epoch_start(self, trainer: Trainer, module: PackNetTask) -> None:  # type: ignore[override]
        # At every epoch, because a checkpoint does not hold a layer's mode.
        if module.norm_is_frozen(module.phase.task):
            freeze_statistics(module.backbone)

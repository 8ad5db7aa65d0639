"""When a task is pruned and how far: at once, in steps, or within an accuracy budget."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer

from packlight.networks.state import assign, snapshot, state_of
from packlight.packnet.pruning import furthest_ratio, ratio_at_step, steps_due
from packlight.training.callbacks.boundaries import BoundaryCallback
from packlight.training.callbacks.results import note_accuracy
from packlight.training.callbacks.statistics import recalibrate_on
from packlight.training.schedule import Phase

if TYPE_CHECKING:
    from packlight.methods.packnet_task import PackNetTask


class Pruning(BoundaryCallback):
    """Prunes at the start of retraining, and with `prune_steps` again during its first half.

    The steps are a function of the batch's number, so a resumed run needs no record of them.
    """

    def on_phase_end(self, module: PackNetTask, phase: Phase) -> None:
        if phase.name == "train" and module.gets_weights(phase.task):
            note_accuracy(module, phase.task, "before_pruning")

    def on_phase_start(self, module: PackNetTask, phase: Phase) -> None:
        if phase.name == "retrain":
            module.record.note(phase.task, prune_ratio=0.0)
            batches = phase.epochs * int(module.trainer.num_training_batches)
            _take_step(module, phase, steps_due(module.prune_steps, 0, batches))

    def on_train_batch_start(self, trainer: Trainer, module: PackNetTask, batch: Any, index: int) -> None:  # type: ignore[override]
        phase, epoch = module.schedule.locate(module.position.epochs)
        if module.prune_steps > 1 and phase.name == "retrain" and (epoch or index):
            each = int(trainer.num_training_batches)
            before, now = (
                steps_due(module.prune_steps, epoch * each + index - back, phase.epochs * each)
                for back in (1, 0)
            )
            if now > before:
                _take_step(module, phase, now)


def _take_step(module: PackNetTask, phase: Phase, step: int) -> None:
    if phase.prune and module.accuracy_budget is not None:
        _prune_within_budget(module, phase, module.accuracy_budget)
    elif phase.prune:
        ratio = ratio_at_step(phase.prune, step, module.prune_steps)
        module.ledger.prune(ratio)
        module.record.note(phase.task, prune_ratio=ratio)
    if step == module.prune_steps:
        note_accuracy(module, phase.task, "after_pruning")


def _prune_within_budget(module: PackNetTask, phase: Phase, budget: float) -> None:
    record, ledger = module.record.tasks[phase.task], module.ledger
    state, owners = snapshot(state_of(module.backbone)), snapshot(ledger.owners)

    def prune(ratio: float) -> None:
        assign(module.backbone, state)
        ledger.set_owners(owners)
        if ratio > record["prune_ratio"]:
            ledger.prune(ratio)
            if not module.norm_is_frozen(phase.task):  # Stale statistics would spend the budget.
                recalibrate_on(module, phase)

    def is_affordable(ratio: float) -> bool:
        prune(ratio)
        loss = record["before_pruning"] - module.evaluate([phase.task], "val")[phase.task]["top1"]
        return round(loss, 9) <= budget

    ratio = furthest_ratio(record["prune_ratio"], phase.prune, is_affordable)
    prune(ratio)
    record["prune_ratio"] = ratio

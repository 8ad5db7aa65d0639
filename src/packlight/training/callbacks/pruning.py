"""When a task is pruned and how far: at once, in steps, or within an accuracy budget."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from packlight.networks.state import assign, snapshot, state_of
from packlight.pack.ledger import Ledger
from packlight.packnet.criteria import ACTIVATION, MAGNITUDE, activation_scores, input_sizes, own_criterion
from packlight.packnet.pruning import furthest_ratio, ratio_at_step, steps_due
from packlight.results.record import Record
from packlight.seeds import seeded_everywhere
from packlight.training.callbacks.curves import log_by_task
from packlight.training.part import Part
from packlight.training.schedule import Phase, Progress


class Pruning(Part):
    """Prunes at the start of retraining, and with several `steps` again during its first half.

    The steps are a function of the batch's number, so a resumed run needs no record of them. `passes` runs
    the backbone on some of a task's images.
    """

    def __init__(
        self,
        ledger: Ledger,
        progress: Progress,
        record: Record,
        *,
        pruned: Collection[str],
        steps: int,
        budget: float | None,
        merit: Callable[[str], float],
        recalibrate: Callable[[Phase], None],
        criterion: str,
        passes: Callable[[str], Iterable[object]],
    ) -> None:
        self._ledger, self._progress, self._record, self._pruned = ledger, progress, record, pruned
        self._steps, self._budget, self._merit, self._recalibrate = steps, budget, merit, recalibrate
        self._criterion, self._passes = criterion, passes

    def _scores(self, task: str) -> Callable[[str, Tensor], Tensor] | None:
        """Rank 0's, because devices may round differently and all ranks must free the same weights."""
        if self._criterion == MAGNITUDE:
            return None
        own = None if self._criterion == ACTIVATION else own_criterion(self._criterion)
        sizes = {} if own else input_sizes(self._ledger.backbone, self._passes(task))

        def scores(key: str, weight: Tensor) -> Tensor:
            with seeded_everywhere(self._progress.next_epoch(), key):
                found = own(weight).cpu() if own else activation_scores(weight, sizes.get(key))
            return self.trainer.strategy.broadcast(found)

        return scores

    def on_phase_end(self, _: Any, phase: Phase) -> None:
        if phase.name == "train" and phase.task in self._pruned:
            self._note_merit(phase.task, "before_pruning")

    def on_phase_start(self, _: Any, phase: Phase) -> None:
        if phase.name == "retrain":
            self._record.note(phase.task, prune_ratio=0.0)
            batches = phase.epochs * int(self.trainer.num_training_batches)
            self._take_step(phase, steps_due(self._steps, 0, batches))

    def on_train_batch_start(self, trainer: Trainer, _: LightningModule, batch: Any, index: int) -> None:
        phase, epoch = self._progress.locate()
        if self._steps > 1 and phase.name == "retrain" and (epoch or index):
            each = int(trainer.num_training_batches)
            before, now = (
                steps_due(self._steps, epoch * each + index - back, phase.epochs * each) for back in (1, 0)
            )
            if now > before:
                self._take_step(phase, now)

    def _take_step(self, phase: Phase, step: int) -> None:
        if phase.prune and self._budget is not None:
            self._prune_within_budget(phase, self._budget)
        elif phase.prune:
            ratio = ratio_at_step(phase.prune, step, self._steps)
            self._ledger.prune(ratio, self._scores(phase.task))
            self._record.note(phase.task, prune_ratio=ratio)
        if phase.prune and step == self._steps:
            self._note_merit(phase.task, "after_pruning")

    def _prune_within_budget(self, phase: Phase, budget: float) -> None:
        results, ledger = self._record.tasks[phase.task], self._ledger
        state, owners = snapshot(state_of(ledger.backbone)), snapshot(ledger.owners)
        scores = self._scores(phase.task)

        def prune(ratio: float) -> None:
            assign(ledger.backbone, state)
            ledger.owners = snapshot(owners)
            if ratio > results["prune_ratio"]:
                ledger.prune(ratio, scores)
                self._recalibrate(phase)  # Stale statistics would spend the budget.

        def is_affordable(ratio: float) -> bool:
            prune(ratio)
            return round(results["before_pruning"] - self._merit(phase.task), 9) <= budget

        ratio = furthest_ratio(results["prune_ratio"], phase.prune, is_affordable)
        prune(ratio)
        results["prune_ratio"] = ratio

    def _note_merit(self, task: str, moment: str) -> None:
        measured = {moment: self._merit(task)}
        self._record.note(task, **measured)
        log_by_task(self.trainer, task, measured)

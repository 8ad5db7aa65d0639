"""Recomputes BatchNorm's running statistics where training has not had the steps to."""

from __future__ import annotations

from typing import TYPE_CHECKING

from packlight.norm import recalibrate
from packlight.training.callbacks.boundaries import BoundaryCallback, share_statistics
from packlight.training.schedule import Phase

if TYPE_CHECKING:
    from packlight.training.module import TaskModule

# At the usual momentum of 0.1, fewer steps leave more than 1.5% of the statistics from before the phase.
SETTLING_STEPS = 40


class Recalibration(BoundaryCallback):
    """Without it, a task with few images, or one pruned and not retrained, gets stale statistics."""

    def on_phase_end(self, module: TaskModule, phase: Phase) -> None:
        too_short = phase.epochs * module.trainer.num_training_batches < SETTLING_STEPS
        wanted = too_short if module.recalibrate is None else module.recalibrate
        if wanted and (phase.epochs or phase.prune) and not module.norm_is_frozen(phase.task):
            recalibrate_on(module, phase)


def recalibrate_on(module: TaskModule, phase: Phase) -> None:
    """Recompute the backbone's statistics from a sample of the phase's training images."""
    images = module.sample_images(phase.tasks, "train")
    recalibrate(module.running_backbone(), [module.standardise(batch) for batch in images])
    share_statistics(module)

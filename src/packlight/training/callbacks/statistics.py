"""Recomputes BatchNorm's running statistics where training has not had the steps to."""

from collections.abc import Callable
from typing import Any

from torch import nn

from packlight.data.datamodule import data_of
from packlight.norm import recalibrate
from packlight.training.launchers import share_buffers
from packlight.training.multihead import Multihead
from packlight.training.part import Part
from packlight.training.schedule import Phase

# At the usual momentum of 0.1, fewer steps leave more than 1.5% of the statistics from before the phase.
SETTLING_STEPS = 40


class Recalibration(Part):
    """Without it, a task with few images, or one pruned and not retrained, gets stale statistics."""

    def __init__(
        self, multihead: Multihead, running: nn.Module, wanted: bool | None, is_frozen: Callable[[str], bool]
    ) -> None:
        self._multihead, self._running, self._wanted, self._is_frozen = multihead, running, wanted, is_frozen

    def on_phase_end(self, _: Any, phase: Phase) -> None:
        too_short = phase.epochs * self.trainer.num_training_batches < SETTLING_STEPS
        if (too_short if self._wanted is None else self._wanted) and (phase.epochs or phase.prune):
            self.recalibrate(phase)

    def recalibrate(self, phase: Phase) -> None:
        """Recompute the statistics that are not frozen, from a sample of the phase's training images."""
        if self._is_frozen(phase.task):
            return
        images = data_of(self.trainer).sample_images(phase.tasks, "train", self._multihead.device)
        batches = [self._multihead.standardise(batch) for batch in images]
        recalibrate(self._running, batches, spare=self._multihead.frozen_norms())
        share_buffers(self.trainer)

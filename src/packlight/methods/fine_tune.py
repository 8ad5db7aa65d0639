"""Plain fine-tuning, which the other baselines build on."""

from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from packlight.errors import require
from packlight.methods.sequence import SequenceModule
from packlight.networks.state import evaluating
from packlight.packnet.ownership import MAX_TASKS, prunable_weights
from packlight.report.settings import PACKNET_ONLY
from packlight.training.schedule import Phase
from packlight.training.sequence_settings import SequenceSettings
from packlight.training.settings import Context

_RELATIVE_LR = 0.004  # Adam's rate over the typical size of a weight, which differs tenfold between bases.


class FineTune(SequenceModule):
    """Trains the whole backbone on each task in turn, with no protection for earlier tasks."""

    def resolve(self, context: Context) -> SequenceSettings:
        require(len(context.classes) <= MAX_TASKS, f"a baseline trains at most {MAX_TASKS} tasks.")
        return super().resolve(context)

    def plan(self) -> list[Phase]:
        lr_scale = 0.1 if self.settings.pretrained else 1.0
        return [self.settings.whole_phase(task, lr_scale) for task in self.tasks]

    def unused_settings(self) -> dict[str, str]:
        reason = f"it is for PackNetTask, and {type(self).__name__} is a baseline"
        return super().unused_settings() | dict.fromkeys(PACKNET_ONLY, reason)

    def norm_is_frozen(self, task: str) -> bool:
        return self.phase.name == "head" or super().norm_is_frozen(task)

    def trainable(self, phase: Phase) -> list[nn.Parameter]:
        return [*self.head(phase.task).parameters()] if phase.name == "head" else super().trainable(phase)

    def adam_groups(self) -> list[dict[str, Any]]:
        if not self.settings.defaults.tuned or self.settings.own_optimizer or self.phase.name == "head":
            return super().adam_groups()
        rate = _RELATIVE_LR * self.measured("weight_size") * self.measured("rate_factor")
        weights = list(prunable_weights(self.backbone).values())
        return [*super().adam_groups(), {"params": weights, "own_lr": rate}]

    def embed(self, images: Tensor) -> Tensor:
        with evaluating(self.backbone) if self.phase.name == "head" else nullcontext():
            return super().embed(images)

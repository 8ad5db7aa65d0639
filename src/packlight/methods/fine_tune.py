"""Plain fine-tuning, which the other baselines build on."""

from contextlib import nullcontext

from torch import Tensor, nn

from packlight.errors import require
from packlight.methods.sequence import SequenceModule
from packlight.networks.state import evaluating
from packlight.packnet.ownership import MAX_TASKS
from packlight.training.schedule import Phase
from packlight.training.sequence_settings import PACKNET_ONLY, SequenceSettings
from packlight.training.settings import Context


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

    def embed(self, images: Tensor) -> Tensor:
        with evaluating(self.backbone) if self.phase.name == "head" else nullcontext():
            return super().embed(images)

"""The baselines that only choose what to train: everything, or the heads."""

from contextlib import nullcontext
from dataclasses import replace

from torch import Tensor, nn

from packlight.methods.sequence import SequenceModule
from packlight.networks.state import evaluating
from packlight.training.schedule import Phase


class FineTune(SequenceModule):
    """Trains the whole backbone on each task in turn, with no protection for earlier tasks."""

    def plan(self) -> list[Phase]:
        return [self.whole_phase(task, 0.1 if self.pretrained else 1.0) for task in self.data.tasks]

    def norm_is_frozen(self, task: str) -> bool:
        return self.phase.name == "head" or super().norm_is_frozen(task)

    def trainable(self, phase: Phase) -> list[nn.Parameter]:
        return [*self.head(phase.task).parameters()] if phase.name == "head" else super().trainable(phase)

    def embed(self, images: Tensor) -> Tensor:
        with evaluating(self.backbone) if self.phase.name == "head" else nullcontext():
            return super().embed(images)


class ClassifierOnly(FineTune):
    """Trains a head a task on a frozen backbone: a pretrained one, or else the first task's."""

    seals_tasks = True

    def plan(self) -> list[Phase]:
        phases = [replace(self.whole_phase(task, 1.0), name="head") for task in self.data.tasks]
        if self.is_from_scratch():
            phases[0] = replace(phases[0], name="train")
        return phases

"""Plain fine-tuning, which the other baselines build on."""

from contextlib import nullcontext
from dataclasses import replace

from torch import Tensor, nn

from packlight.errors import require
from packlight.methods.sequence import SequenceModule
from packlight.networks.state import evaluating
from packlight.packnet.ownership import MAX_TASKS
from packlight.results.settings import PACKNET_ONLY
from packlight.training.defaults import PRETRAINED_SCALE, WHOLE_PACE
from packlight.training.plan import Plan
from packlight.training.schedule import Phase
from packlight.training.sequence_settings import SequenceSettings
from packlight.training.settings import Context


class FineTune(SequenceModule):
    """Trains the whole backbone on each task in turn, with no protection for earlier tasks."""

    def resolve(self, context: Context) -> SequenceSettings:
        require(len(context.classes) <= MAX_TASKS, f"a baseline trains at most {MAX_TASKS} tasks.")
        return super().resolve(context)

    def plan(self) -> list[Phase]:
        lr_scale = PRETRAINED_SCALE if self.settings.pretrained else 1.0
        return [self.settings.paced(WHOLE_PACE).whole_phase(task, lr_scale) for task in self.tasks]

    def complete_plan(self, plan: Plan, stored: Plan | None) -> Plan:
        settings, phases = self.settings, []
        for phase in plan.phases:
            weights = settings.defaults.adam_rates["weights"] if settings.has_relative_rate(phase) else None
            rates = {"gains": settings.gains_rate(phase), "weights": weights}
            phases.append(
                replace(phase, group="head")
                if phase.name == "head"
                else settings.with_adam_rates(phase, **rates)
            )
        return replace(
            super().complete_plan(plan, stored), phases=phases, sharing=f"It is the baseline {plan.method}."
        )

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

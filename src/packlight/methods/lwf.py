"""Learning without Forgetting (Li and Hoiem, ECCV 2016)."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import nn

from packlight.distill.losses import kd_loss
from packlight.errors import require
from packlight.methods.fine_tune import FineTune
from packlight.networks.classifier import Pool
from packlight.targets import Target
from packlight.training.multihead import Multihead
from packlight.training.part import AddedLoss, Part, Step
from packlight.training.recipe import IN_PASSES
from packlight.training.schedule import Phase, Progress
from packlight.training.sequence_settings import SequenceSettings
from packlight.training.settings import Context


@dataclass(frozen=True, kw_only=True)
class LwFSettings(SequenceSettings):
    temperature: float
    old_weight: float
    head_epochs: int | None


class LwF(FineTune):
    """Fine-tunes, while the old heads must give the new task's images the answers that they gave before."""

    settings: LwFSettings

    def __init__(
        self,
        *,
        temperature: float = 2.0,
        old_weight: float = 1.0,
        head_epochs: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Learning without Forgetting.

        Args:
            temperature: How much the old heads' logits are softened.
            old_weight: The weight of each old head's divergence in the loss.
            head_epochs: How many of a later task's epochs train its head alone. Null is a quarter.
        """
        super().__init__(**kwargs)
        self.arguments.add(LwF.__init__, locals())
        require(temperature > 0, f"temperature must be above 0, not {temperature}.")
        require(min(old_weight, head_epochs or 0) >= 0, "old_weight and head_epochs must be 0 or more.")

    def resolve(self, context: Context) -> LwFSettings:
        own = self.arguments.picked("temperature", "old_weight", "head_epochs")
        return LwFSettings(**vars(super().resolve(context)), **own)

    def check_target(self, task: str, target: Target) -> None:
        require(
            target.competes,
            f"LwF distils a softmax over classes, and the target of {task!r} is {target.name}.",
        )

    def plan(self) -> list[Phase]:
        first, *later = super().plan()
        phases = [first]
        for phase in later:
            alone = phase.epochs // 4 if self.settings.head_epochs is None else self.settings.head_epochs
            require(
                alone < phase.epochs,
                f"head_epochs must be below the {phase.epochs} epochs of {phase.task!r}.",
            )
            head = replace(phase, name="head", epochs=alone)
            if self.settings.head_epochs is not None:
                head = replace(head, **IN_PASSES)
            phases += [head, replace(phase, epochs=phase.epochs - alone)]
        return phases

    def method_callbacks(self) -> list[Callback]:
        old_heads = OldHeads(
            self.multihead, self.progress, self.settings.temperature, self.settings.old_weight
        )
        return [old_heads, *super().method_callbacks()]


class OldHeads(Part):
    """Distils the network as the last task left it into the earlier tasks' heads, which train on."""

    def __init__(self, multihead: Multihead, progress: Progress, temperature: float, weight: float) -> None:
        self._multihead, self._progress = multihead, progress
        self._temperature, self._weight = temperature, weight
        self._remember()

    def _remember(self) -> None:
        heads = nn.ModuleList(self._multihead.heads.values())
        live = nn.ModuleDict({"backbone": self._multihead.backbone, "heads": heads})
        self._before = copy.deepcopy(live).eval().requires_grad_(False)

    def on_task_start(self, _: Any, task: str) -> None:
        self._remember()

    def on_fit_start(self, *_: Any) -> None:
        self._before.to(self._multihead.device)

    def _earlier(self, phase: Phase) -> list[nn.Module]:
        heads = self._multihead.heads
        return list(heads.values())[: list(heads).index(phase.task)] if phase.name == "train" else []

    def trainable(self, phase: Phase) -> Iterable[nn.Parameter]:
        return nn.ModuleList(self._earlier(phase)).parameters()

    def adds_loss(self) -> bool:
        return bool(self._earlier(self._progress.phase))

    def added_loss(self, step: Step) -> AddedLoss:
        heads, temperature = self._earlier(self._progress.phase), self._temperature
        with torch.no_grad():
            features = Pool()(self._before["backbone"](self._multihead.standardise(step.images)))
            answers = [self._before.get_submodule(f"heads.{n}")(features) for n in range(len(heads))]
        divergences = [
            kd_loss(answer, head(step.features), temperature) / temperature**2  # LwF has no factor T^2.
            for answer, head in zip(answers, heads, strict=True)
        ]
        total = torch.stack(divergences).sum()
        return AddedLoss(self._weight * total, {"old_heads": total})

    def save(self) -> dict[str, Any]:
        return {"before": self._before.state_dict()}

    def load(self, saved: dict[str, Any]) -> None:
        self._before.load_state_dict(saved["before"])

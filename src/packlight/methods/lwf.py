"""Learning without Forgetting (Li and Hoiem, ECCV 2016)."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from packlight.data.batches import Batch
from packlight.distill.losses import kd_loss
from packlight.errors import require
from packlight.methods.fine_tune import FineTune
from packlight.networks.classifier import as_floats
from packlight.training.callbacks.boundaries import BoundaryCallback
from packlight.training.schedule import Phase


@dataclass
class _Before:
    """Backbone and heads as the last task left them. It is no `nn.Module`, so no module adopts it."""

    parts: nn.ModuleDict


class LwF(FineTune):
    """Fine-tunes, while the old heads must give the new task's images the answers that they gave before."""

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
        require(temperature > 0, f"temperature must be above 0, not {temperature}.")
        require(min(old_weight, head_epochs or 0) >= 0, "old_weight and head_epochs must be 0 or more.")
        self.temperature, self.old_weight, self.head_epochs = temperature, old_weight, head_epochs

    def plan(self) -> list[Phase]:
        first, *later = super().plan()
        phases = [first]
        for phase in later:
            alone = phase.epochs // 4 if self.head_epochs is None else self.head_epochs
            require(
                alone < phase.epochs,
                f"head_epochs must be below the {phase.epochs} epochs of {phase.task!r}.",
            )
            phases += [replace(phase, name="head", epochs=alone), replace(phase, epochs=phase.epochs - alone)]
        return phases

    def prepare_method(self, training: bool) -> None:
        super().prepare_method(training)
        self.remember()

    def remember(self) -> None:
        """Make the network as it is now the one whose answers are kept."""
        parts = copy.deepcopy(nn.ModuleDict({"backbone": self.backbone, "heads": self.heads}))
        self._before = _Before(parts.eval().requires_grad_(False))

    def method_callbacks(self) -> list[Callback]:
        return [_Remembering(), *super().method_callbacks()]

    def trainable(self, phase: Phase) -> list[nn.Parameter]:
        old = self._old_heads(self.heads, phase) if phase.name == "train" else nn.ModuleList()
        return [*super().trainable(phase), *old.parameters()]

    def _old_heads(self, heads: Any, phase: Phase) -> nn.ModuleList:
        return heads[: list(self.data.tasks).index(phase.task)]

    def on_fit_start(self) -> None:
        self._before.parts.to(self.device)

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        images, old_heads = as_floats(batch.pixels), self._old_heads(self.heads, self.phase)
        features = self.embed(images)
        task = self.task_loss(self.head(batch.task)(features), batch)
        if self.phase.name == "head" or not old_heads:
            return {"loss": task}
        with torch.no_grad():
            before = self.pool(self._before.parts["backbone"](self.standardise(images)))
            answers = [head(before) for head in self._old_heads(self._before.parts["heads"], self.phase)]
        divergences = [
            kd_loss(answer, head(features), self.temperature) / self.temperature**2  # LwF has no factor T^2.
            for answer, head in zip(answers, old_heads, strict=True)
        ]
        old = torch.stack(divergences).sum()
        return {"loss": task + self.old_weight * old, "task": task, "old_heads": old}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["packlight"]["before"] = self._before.parts.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._before.parts.load_state_dict(checkpoint["packlight"]["before"])


class _Remembering(BoundaryCallback):
    def on_task_start(self, module: LwF, task: str) -> None:
        module.remember()

"""All tasks at once, which needs all their data at once."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from packlight.data.batches import Batch
from packlight.errors import require
from packlight.methods.fine_tune import FineTune
from packlight.networks.classifier import as_floats
from packlight.networks.lopsided import class_loss
from packlight.targets import Target
from packlight.training.schedule import Phase
from packlight.training.sequence_settings import SequenceSettings
from packlight.training.settings import Context


class JointTraining(FineTune):
    """Trains one backbone on batches that mix all tasks, with the last task's epochs and learning rate."""

    def resolve(self, context: Context) -> SequenceSettings:
        return replace(super().resolve(context), one_shape=True)

    def check_target(self, task: str, target: Target) -> None:
        require(
            target.competes,
            f"JointTraining mixes classes in a batch, and the target of {task!r} is {target.name}.",
        )

    def plan(self) -> list[Phase]:
        return [replace(super().plan()[-1], task="all tasks", together=tuple(self.tasks))]

    def trainable(self, phase: Phase) -> list[nn.Parameter]:
        return [*self.backbone.parameters(), *self.heads.parameters()]

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        features, labels = self.embed(as_floats(batch.pixels)), batch.labels
        sizes, smoothing = batch.sizes or (len(labels),), self.run_plan.label_smoothing
        # Sums, because a task may have no image in this batch. Its head still gets a gradient, as DDP needs.
        parts = zip(self.tasks.values(), self.heads, features.split(sizes), labels.split(sizes), strict=True)
        losses = [
            class_loss(head(part).float(), own, task.lopsided, smoothing, "sum")
            for task, head, part, own in parts
        ]
        return {"loss": torch.stack(losses).sum() / len(labels)}

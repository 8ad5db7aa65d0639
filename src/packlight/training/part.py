"""The pieces that a method is composed from."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from packlight.data.batches import Batch
from packlight.training.schedule import Phase


class BoundaryCallback(Callback):
    """A callback with four more hooks. Each runs once for its boundary, however often a run is resumed."""

    def on_task_start(self, module: Any, task: str) -> None:
        """Before the task's first phase."""

    def on_phase_start(self, module: Any, phase: Phase) -> None:
        """Before the phase's first epoch."""

    def on_phase_end(self, module: Any, phase: Phase) -> None:
        """After the phase's last epoch."""

    def on_task_end(self, module: Any, task: str) -> None:
        """After the task's last phase, and before the checkpoint of that epoch."""


class Step(NamedTuple):
    """A training batch and what the network made of it. `images` are float RGB in [0, 1].

    Unlabelled images come after those that `labels` are for. `for_teacher` has the same ones as a teacher
    gets them, which may be with more pixels.
    """

    images: Tensor
    labels: Tensor
    features: Tensor
    logits: Tensor
    for_teacher: Tensor | None = None


class Shown(NamedTuple):
    """Float images, and the labels of the first ones: one set, or for mixed images two with their weights."""

    images: Tensor
    labels: list[tuple[Tensor, float]]
    for_teacher: Tensor | None = None


class AddedLoss(NamedTuple):
    """A summand of the loss, the values to log beside it, and a factor for the task's own loss."""

    value: Tensor
    logged: dict[str, Tensor]
    task_weight: float = 1.0


class Part(BoundaryCallback):
    """A callback that may also add to the loss, the optimiser, the checkpoint and the results.

    It is given what it works on when it is made, and leaves the `module` of its hooks alone.
    """

    trainer: Trainer

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.trainer = trainer

    def teacher_sizes(self) -> dict[str, int]:
        """The image size of each task's teacher."""
        return {}

    def shown(self, batch: Batch) -> Shown | None:
        """What the network sees of a batch, if the part decides that."""
        return None

    def adds_loss(self) -> bool:
        """Whether `added_loss` applies to the phase in training."""
        return False

    def added_loss(self, step: Step) -> AddedLoss:
        raise NotImplementedError

    def trainable(self, phase: Phase) -> Iterable[nn.Parameter]:
        """More parameters for this phase's optimiser. The module must hold them."""
        return ()

    def special_groups(self) -> list[dict[str, Any]]:
        """Optimiser groups for some of those. A group's `lr_factor` scales its learning rate."""
        return []

    def save(self) -> dict[str, Any]:
        """Its entries in a checkpoint: tensors and plain values."""
        return {}

    def load(self, saved: dict[str, Any]) -> None:
        """Take those entries back. Tensors arrive on the CPU."""

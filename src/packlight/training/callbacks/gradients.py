"""Keeps gradients from the parameters that a phase does not train."""

from collections.abc import Callable, Iterable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from packlight.networks.backbones import unused_parameters
from packlight.training.multihead import Multihead

Parameters = Callable[[], Iterable[nn.Parameter]]


class GradientSelection(Callback):
    """With one process it turns `requires_grad` off. DDP has fixed that, so there it drops the gradients."""

    def __init__(
        self, every: Parameters, wanted: Parameters, multihead: Multihead, running: nn.Module
    ) -> None:
        self._every, self._wanted, self._multihead, self._running = every, wanted, multihead, running
        self._never: set[int] = set()
        self._idle: list[nn.Parameter] = []

    def on_train_start(self, trainer: Trainer, _: LightningModule) -> None:
        size, under_ddp = self._multihead.image_size, trainer.world_size > 1
        unused = unused_parameters(self._running, size) if under_ddp else []
        self._never = set(map(id, [*self._multihead.frozen_tensors(), *unused]))

    def on_train_epoch_start(self, trainer: Trainer, _: LightningModule) -> None:
        active, self._idle = set(map(id, self._wanted())) - self._never, []
        for parameter in self._every():
            parameter.grad = None
            if trainer.world_size == 1:
                parameter.requires_grad_(id(parameter) in active)
            elif id(parameter) not in active:
                self._idle.append(parameter)

    def reaching_all(self, loss: Tensor) -> Tensor:
        """The same loss. An empty slice adds nothing, but gives a parameter the gradient that DDP awaits."""
        return sum((parameter.unsqueeze(0)[:0].sum() for parameter in self._idle), loss)

    def on_after_backward(self, *_: Any) -> None:
        for parameter in self._idle:
            parameter.grad = None

"""Keeps a step's cost from growing with the number of tasks."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from packlight.training.multihead import Multihead
from packlight.training.part import Part
from packlight.training.schedule import Progress


class OneLiveHead(Part):
    """Leaves only the head in training among the module's `registered` ones. Sealed tasks have their own.

    DDP fixes its parameters at the start, so under it all stay.
    """

    def __init__(self, registered: nn.ModuleList, multihead: Multihead, progress: Progress) -> None:
        self._registered, self._multihead, self._progress = registered, multihead, progress
        self._numbers = {task: str(number) for number, task in enumerate(multihead.heads)}
        self._alone = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._alone = trainer.world_size == 1
        self._register(self._progress.phase.task)

    def on_task_start(self, _: Any, task: str) -> None:
        self._register(task)

    def load(self, saved: dict[str, Any]) -> None:
        self._register(self._progress.phase.task)

    def _register(self, task: str) -> None:
        if self._alone:
            self._registered.zero_grad()
            self._registered._modules.clear()
            head = self._multihead.heads[task].to(self._multihead.standardise.mean)
            self._registered.add_module(self._numbers[task], head)

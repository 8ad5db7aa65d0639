"""Takes back an epoch in which the network collapsed.

Under frozen normalisation, a few large steps can switch off a whole layer's ReLUs. Every image then gets the
same class, and no gradient leads back. The rate that learns best does this now and then.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from packlight.data.datamodule import data_of
from packlight.networks.head_fitting import balanced
from packlight.networks.state import evaluating
from packlight.results.record import Record
from packlight.targets import Target
from packlight.training.part import Part
from packlight.training.schedule import Phase, Progress

log = logging.getLogger(__name__)

_IMAGES = 32


class CollapseGuard(Part):
    """Goes back to the start of that epoch, and on at half the `adapter`'s rate.

    `network_of` gives the network of the task in training, and `tensors` all that a phase changes.
    """

    def __init__(
        self,
        adapter: nn.Module,
        progress: Progress,
        record: Record,
        network_of: Callable[[str], Any],
        target_of: Callable[[str], Target],
        tensors: Callable[[Phase], list[Tensor]],
    ) -> None:
        self._adapter, self._progress, self._record = adapter, progress, record
        self._network_of, self._target_of, self._tensors = network_of, target_of, tensors

    def on_train_epoch_start(self, *_: Any) -> None:
        self._other = [tensor.detach().clone() for tensor in self._tensors(self._progress.phase)]

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if not trainer.is_last_batch or self._progress.phase.name == "fit" or not self._has_one_answer():
            return
        self._swap()
        if self._has_one_answer():  # It was no better before, so this epoch is not to blame.
            self._swap()
            return
        own, task = set(self._adapter.parameters()), self._progress.phase.task
        for group in trainer.optimizers[0].param_groups:
            if own.intersection(group["params"]):
                group["lr_factor"] = group.get("lr_factor", 1) / 2  # A checkpoint keeps it.
        self._record.note(task, epochs_undone=self._record.tasks[task].get("epochs_undone", 0) + 1)
        log.warning("Task %r collapsed to one answer. That epoch is undone, and the rate is halved.", task)

    def _has_one_answer(self) -> bool:
        task, data, strategy = self._progress.phase.task, data_of(self.trainer), self.trainer.strategy
        chosen = torch.from_numpy(balanced(data.tasks[task].stores["train"].samples.labels, _IMAGES, 1))
        network = self._network_of(task)
        with evaluating(network):
            batches = data.images_at(task, "train", chosen, strategy.root_device)
            outputs = torch.cat([network(batch) for batch in batches])
        return strategy.broadcast(self._target_of(task).has_collapsed(outputs))

    @torch.no_grad()
    def _swap(self) -> None:
        live = self._tensors(self._progress.phase)
        other, self._other = self._other, [tensor.detach().clone() for tensor in live]
        for tensor, value in zip(live, other, strict=True):
            tensor.copy_(value)

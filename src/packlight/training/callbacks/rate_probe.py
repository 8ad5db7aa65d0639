"""Measures a trained backbone before a task's first step, for rates that suit it."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from packlight.data.datamodule import data_of
from packlight.networks.sensitivity import step_factor
from packlight.packnet.ownership import other_parameters, prunable_weights
from packlight.results.record import Record
from packlight.training.multihead import Multihead
from packlight.training.part import Part
from packlight.training.schedule import Progress

_PROBE_IMAGES = 50


class RateProbe(Part):
    """Measures what the default rates are scaled by: how sensitive the base is, and how large its weights."""

    def __init__(
        self,
        multihead: Multihead,
        progress: Progress,
        record: Record,
        step: float,
        left_alone: Collection[Tensor],
    ) -> None:
        self._multihead, self._progress, self._record = multihead, progress, record
        self._step, self._left_alone = step, left_alone

    def on_task_start(self, _: Any, task: str) -> None:
        if self._progress.phase.name == "fit":
            return
        name, data, multihead = self._progress.phase.tasks[-1], data_of(self.trainer), self._multihead
        count, frozen = len(data.tasks[name].stores["train"]), set(map(id, multihead.frozen_tensors()))
        spread = torch.linspace(0, count - 1, min(count, _PROBE_IMAGES)).long()
        images = list(data.images_at(name, "train", spread, multihead.device))
        frozen.update(map(id, self._left_alone))
        gains = [one for one in other_parameters(multihead.backbone) if id(one) not in frozen]
        factor = step_factor(lambda: multihead.features(images), gains, self._step)
        sizes = [
            weight.detach().float().square().mean().sqrt()
            for weight in prunable_weights(multihead.backbone).values()
        ]
        size = float(f"{torch.stack(sizes).median() if sizes else 1:.2g}")  # Rounded, like the factor.
        factor, size = self.trainer.strategy.broadcast((factor, size))
        self._record.note(name, rate_factor=factor, weight_size=size)

"""Readies a task on a trained backbone before its first step: a fitted head, and rates that suit it."""

from collections.abc import Mapping
from typing import Any

import torch

from packlight.data.datamodule import data_of
from packlight.networks.head_fitting import balanced, fit_head
from packlight.networks.sensitivity import step_factor
from packlight.networks.state import assign
from packlight.packnet.ownership import other_parameters, prunable_weights
from packlight.results.record import Record
from packlight.training.multihead import Multihead
from packlight.training.part import Part
from packlight.training.plan import TaskPlan
from packlight.training.schedule import Progress

_IMAGES, _LEAST_A_CLASS, _PROBE_IMAGES = 1000, 10, 50


class HeadFitting(Part):
    """A random head would send noise into the backbone, in the very steps that have the highest rate."""

    def __init__(self, multihead: Multihead, progress: Progress, tasks: Mapping[str, TaskPlan]) -> None:
        self._multihead, self._progress, self._tasks = multihead, progress, tasks

    def on_task_start(self, _: Any, task: str) -> None:
        for name in self._progress.phase.tasks:
            if self._tasks[name].fits_head:
                self._fit(name)

    def _fit(self, task: str) -> None:
        data, device = data_of(self.trainer), self._multihead.device
        labels, classes = data.tasks[task].stores["train"].samples.labels, len(data.tasks[task].classes)
        chosen = balanced(labels, _IMAGES, _LEAST_A_CLASS)
        features = self._multihead.features(data.images_at(task, "train", torch.from_numpy(chosen), device))
        targets = torch.as_tensor(labels[chosen], device=device).long()
        head = fit_head(features, targets, classes, evened=bool(self._tasks[task].lopsided))
        if self.trainer.world_size > 1:  # Devices may round differently, and DDP never compares parameters.
            for tensor in head.values():
                torch.distributed.broadcast(tensor, src=0)
        assign(self._multihead.heads[task], head)


class RateProbe(Part):
    """Measures what the default rates are scaled by: how sensitive the base is, and how large its weights."""

    def __init__(self, multihead: Multihead, progress: Progress, record: Record, step: float) -> None:
        self._multihead, self._progress, self._record, self._step = multihead, progress, record, step

    def on_task_start(self, _: Any, task: str) -> None:
        name, data, multihead = self._progress.phase.tasks[-1], data_of(self.trainer), self._multihead
        count, frozen = len(data.tasks[name].stores["train"]), set(map(id, multihead.frozen_tensors()))
        spread = torch.linspace(0, count - 1, min(count, _PROBE_IMAGES)).long()
        images = list(data.images_at(name, "train", spread, multihead.device))
        gains = [
            parameter for parameter in other_parameters(multihead.backbone) if id(parameter) not in frozen
        ]
        factor = step_factor(lambda: multihead.features(images), gains, self._step)
        sizes = [
            weight.detach().float().square().mean().sqrt()
            for weight in prunable_weights(multihead.backbone).values()
        ]
        size = float(f"{torch.stack(sizes).median() if sizes else 1:.2g}")  # Rounded, like the factor.
        factor, size = self.trainer.strategy.broadcast((factor, size))
        self._record.note(name, rate_factor=factor, weight_size=size)

"""Readies a task on a trained backbone before its first step: a fitted head, and rates that suit it."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from packlight.data.datamodule import data_of
from packlight.errors import DivergedError
from packlight.networks.head_fitting import MOST_REGRESSED, balanced, fit_head, spreads
from packlight.networks.ridge_head import Calibration, Ridge
from packlight.networks.sensitivity import step_factor
from packlight.networks.state import State, assign
from packlight.packnet.ownership import other_parameters, prunable_weights
from packlight.results.record import Record
from packlight.training.multihead import Multihead
from packlight.training.part import Part
from packlight.training.plan import TaskPlan
from packlight.training.schedule import Phase, Progress

_IMAGES, _LEAST_A_CLASS, _PROBE_IMAGES = 1000, 10, 50
_REFIT_IMAGES, _REFIT_LEAST = 5000, 20


class HeadFitting(Part):
    """A random head would send noise into the backbone, in the very steps that have the highest rate."""

    def __init__(self, multihead: Multihead, progress: Progress, tasks: Mapping[str, TaskPlan]) -> None:
        self._multihead, self._progress, self._tasks = multihead, progress, tasks

    def on_task_start(self, _: Any, task: str) -> None:
        for name in self._fitted():
            self._assign(name, fit_head(*self._examples(name, _IMAGES, _LEAST_A_CLASS)))

    def _fitted(self) -> list[str]:
        return [name for name in self._progress.phase.tasks if self._tasks[name].fits_head]

    def _examples(self, task: str, total: int, least_a_class: int) -> tuple[Tensor, Tensor, int, bool]:
        """The arguments of `fit_head`."""
        data, device, own = data_of(self.trainer), self._multihead.device, self._tasks[task]
        labels = data.tasks[task].stores["train"].samples.labels
        chosen = balanced(labels, total, least_a_class)
        features = self._multihead.features(data.images_at(task, "train", torch.from_numpy(chosen), device))
        targets = torch.as_tensor(labels[chosen], device=device).long()
        return features, targets, len(own.classes), bool(own.lopsided)

    def _assign(self, task: str, head: State) -> None:
        head = {key: tensor.to(self._multihead.device) for key, tensor in head.items()}
        if self.trainer.world_size > 1:  # Devices may round differently, and DDP never compares parameters.
            for tensor in head.values():
                torch.distributed.broadcast(tensor, src=0)
        assign(self._multihead.heads[task], head)


class HeadRefitting(HeadFitting):
    """A head on several stages is fitted, held still while the rest trains, and fitted again.

    The first is a soft logistic regression, which leaves the backbone something to learn. The last is a ridge
    regression. It is calibrated before training, while a left-out image is still one that nothing has seen.
    `running` is the backbone with the adapters in training.
    """

    def __init__(
        self, multihead: Multihead, progress: Progress, tasks: Mapping[str, TaskPlan], running: nn.Module
    ) -> None:
        super().__init__(replace(multihead, backbone=running), progress, tasks)
        self._calibrations: dict[str, Calibration] = {}

    def on_task_start(self, _: Any, task: str) -> None:
        self._calibrations = {}
        for name in self._fitted():
            examples = self._examples(name, _REFIT_IMAGES, _REFIT_LEAST)
            if len(self._tasks[name].classes) <= MOST_REGRESSED:
                samples = data_of(self.trainer).tasks[name].stores["train"].samples
                groups = samples.group_numbers[balanced(samples.labels, _REFIT_IMAGES, _REFIT_LEAST)]
                self._calibrations[name] = Ridge(*examples, torch.from_numpy(groups)).calibration()
            self._assign(name, _standardised_head(*examples))

    def special_groups(self) -> list[dict[str, Any]]:
        held = [one for name in self._fitted() for one in self._multihead.heads[name].parameters()]
        return [{"name": "head", "params": held, "lr_factor": 0.0}] if held else []

    def on_phase_end(self, _: Any, phase: Phase) -> None:
        for name in self._fitted():
            examples = self._examples(name, _REFIT_IMAGES, _REFIT_LEAST)
            if not examples[0].isfinite().all():
                raise DivergedError(name)
            calibration = self._calibrations.get(name)
            self._assign(
                name, Ridge(*examples).head(calibration) if calibration else _standardised_head(*examples)
            )

    def save(self) -> dict[str, Any]:
        return {"head_calibrations": {name: list(own) for name, own in self._calibrations.items()}}

    def load(self, saved: dict[str, Any]) -> None:
        self._calibrations = {name: Calibration(*own) for name, own in saved["head_calibrations"].items()}


def _standardised_head(features: Tensor, labels: Tensor, classes: int, evened: bool) -> State:
    """The features of different stages differ in scale."""
    divisors = spreads(features.float())
    head = fit_head(features / divisors, labels, classes, evened)
    return {**head, "weight": head["weight"] / divisors}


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

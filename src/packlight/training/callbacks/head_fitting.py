"""Lets each task's target fit its head, before its first step and after its last."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from packlight.data.datamodule import data_of
from packlight.data.splitting import CALIBRATION
from packlight.errors import DivergedError
from packlight.networks.head_fitting import balanced
from packlight.networks.state import State, assign, snapshot, state_of
from packlight.targets.classes import evenly_scaled
from packlight.targets.protocol import Examples, Material
from packlight.training.multihead import Multihead
from packlight.training.part import Part
from packlight.training.plan import TaskPlan
from packlight.training.schedule import Phase, Progress

_FOR_A_START, _FOR_A_REFIT = (1000, 10), (5000, 20)  # The images in all, and the least of each class.


class HeadFitting(Part):
    """A random head would send noise into the backbone, in the very steps that have the highest rate.

    With `refits`, as on several stages, the first head is soft, so that the backbone has something to learn.
    It is held still while the rest trains, and then fitted again. `running` is the backbone with the adapters
    in training. `stored` gets what the latest task's target found, or with `keeps_all` every task's.
    """

    def __init__(
        self,
        multihead: Multihead,
        running: nn.Module,
        progress: Progress,
        tasks: Mapping[str, TaskPlan],
        refits: bool,
        stored: dict[str, State],
        keeps_all: bool,
    ) -> None:
        self._multihead, self._running, self._progress = (
            multihead,
            replace(multihead, backbone=running),
            progress,
        )
        self._tasks, self._refits, self._keeps_all = tasks, refits, keeps_all
        self._foreseen: dict[str, Any] = {}
        self._stored = stored

    def _fitted(self) -> list[str]:
        return [name for name in self._progress.phase.tasks if self._tasks[name].fits_head]

    def on_task_start(self, _: Any, task: str) -> None:
        self._foreseen = {}
        if not self._keeps_all:
            self._stored.clear()
        for name in self._fitted():
            target = self._tasks[name].as_target()
            if self._refits:
                seen = self._examples(self._running, name, "train", _FOR_A_REFIT)
                self._foreseen[name], head = target.foresee(seen), evenly_scaled(target, seen)
            else:
                head = target.first_head(self._examples(self._multihead, name, "train", _FOR_A_START))
            self._assign(name, *self._agreed(head))

    def special_groups(self) -> list[dict[str, Any]]:
        held = [one for name in self._fitted() for one in self._multihead.heads[name].parameters()]
        return [{"name": "head", "params": held, "lr_factor": 0.0}] if held and self._refits else []

    def on_phase_end(self, _: Any, phase: Phase) -> None:
        for name in filter(self._progress.has_finished, phase.tasks):
            target, examples = self._tasks[name].as_target(), partial(self._examples, self._running, name)
            material = Material(
                head=target.packed(snapshot(state_of(self._multihead.heads[name]))),
                refits=self._refits and self._tasks[name].fits_head,
                foreseen=self._foreseen.get(name),
                seen=partial(examples, "train", _FOR_A_REFIT),
                held=partial(examples, CALIBRATION, _FOR_A_REFIT),
                backbone=self._multihead.backbone,
                images=partial(self._standardised, name),
            )
            head, stored = self._agreed(*target.finish(material))
            self._assign(name, head)
            self._stored.update({name: stored} if stored else {})

    def _chosen(
        self, task: str, split: str, amounts: tuple[int, int]
    ) -> tuple[Iterable[Tensor], np.ndarray, Tensor]:
        """Batches of images, with their truth and their groups."""
        data = data_of(self.trainer)
        samples = data.tasks[task].stores[split].samples
        chosen = balanced(samples.labels, *amounts)
        images = data.images_at(task, split, torch.from_numpy(chosen), self._multihead.device)
        return images, samples.truth[chosen], torch.from_numpy(samples.group_numbers[chosen])

    def _examples(self, network: Multihead, task: str, split: str, amounts: tuple[int, int]) -> Examples:
        images, truth, groups = self._chosen(task, split, amounts)
        if not (features := network.features(images)).isfinite().all():
            raise DivergedError(task)
        return Examples(features, torch.as_tensor(truth, device=network.device), groups)

    def _standardised(self, task: str, most: int) -> tuple[Iterable[Tensor], Tensor]:
        images, _, groups = self._chosen(task, "train", (most, 1))
        return map(self._multihead.standardise, images), groups

    def _agreed(self, *states: State) -> tuple[State, ...]:
        """Rank 0's, because devices may round differently, and DDP never compares parameters."""
        return self.trainer.strategy.broadcast(tuple(map(snapshot, states)))

    def _assign(self, task: str, head: State) -> None:
        assign(self._multihead.heads[task], self._tasks[task].as_target().unpacked(head))

    def save(self) -> dict[str, Any]:
        return {"head_calibrations": self._foreseen, "fitted": self._stored}

    def load(self, saved: dict[str, Any]) -> None:
        self._foreseen = dict(saved.get("head_calibrations", {}))
        self._stored.update(saved.get("fitted", {}))

"""Batches in which every row may belong to another task."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from packlight.devices import sent
from packlight.errors import require
from packlight.images.augment import as_batch
from packlight.images.decoding import Given, Item, as_item, scaled_pixels
from packlight.inference.answers import Answerer, Asking, Pass
from packlight.inference.heat_maps import overlay, placed
from packlight.inference.routing import KNOWN_RATE
from packlight.inference.shared_backbone import SharedBackbone
from packlight.networks.classifier import Standardise
from packlight.networks.state import State
from packlight.pack.records import Contents, TaskRecord

_BATCH = 64


class Predictor:
    """Every task of a pack on one backbone, whose weights never change. Get one from `Pack.predictor`."""

    def __init__(self, backbone: nn.Module, contents: Contents, device: torch.device | str) -> None:
        self._backbone, self._device = SharedBackbone(backbone, contents, device), torch.device(device)
        self._heads: dict[str, State] = {}  # On the device, from their first use on.
        self.tasks = {task.name: task for task in self._backbone.contents.tasks}
        first = self._backbone.contents.tasks[0]  # The tasks of a pack share its mean and deviation.
        standardise = Standardise(first.preprocess.mean, first.preprocess.std)
        self._standardise = standardise.to(device, first.head["weight"].dtype)
        self.answerer = Answerer(self.tasks, self.features, self.passes)

    def predict(
        self,
        images: Sequence[Given],
        task: str | Sequence[str | None] | None = None,
        top_k: int = 5,
        known_rate: float = KNOWN_RATE,
        thresholds: Mapping[str, float] | None = None,
    ) -> list[dict[str, Any]]:
        """For each image, what `packlight predict` prints, without the path.

        Args:
            images: Paths, the bytes of image files, or PIL images.
            task: One task for all, or one for each. None finds the task.
            top_k: How many labels to list.
            known_rate: The share of a task's own unseen images that count as known.
            thresholds: By class, the score from which it is the label, whatever the others' are.
        """
        asking = Asking(top_k, known_rate, thresholds or {})
        _require_list(images)
        given = [task] * len(images) if task is None or isinstance(task, str) else list(task)
        require(len(given) == len(images), f"give one task, or one for each of the {len(images)} images.")
        settled = {one: self.answerer.settled(None if one is None else self.task(one).name) for one in given}
        asking.check_classes(own for name, own in self.tasks.items() if name in settled or None in settled)
        lines = []
        for start in range(0, len(images), _BATCH):
            tasks = [settled[one] for one in given[start : start + _BATCH]]
            views = list(map(self.answerer.views, map(as_item, images[start : start + _BATCH]), tasks))
            lines += self.answerer.answers(views, tasks, asking)
        return lines

    def embed(self, images: Sequence[Given], task: str | None = None) -> Tensor:
        """The `features` of images like those that `predict` takes, on the CPU."""
        _require_list(images)
        require(len(images), "give at least one image.")
        way = (
            next(iter(self.tasks.values())).preprocess.square if task is None else self.task(task).preprocess
        )
        batches = (images[start : start + _BATCH] for start in range(0, len(images), _BATCH))
        pixels = ([scaled_pixels(as_item(image), way) for image in batch] for batch in batches)
        return torch.cat([self.features(as_batch(own, way), task).cpu() for own in pixels])

    def features(self, batch: Tensor, task: str | None = None) -> Tensor:
        """What a task's head gets for a float batch, N x F. Without a task, the reference features."""
        images = self._standardise(sent(batch, self._device))
        if task is None:
            return self._backbone.reference(images)
        return torch.stack(self._backbone.features(images, [self.task(task).name] * len(images)))

    def unadapted(self, batch: Tensor) -> Tensor:
        """Features of a float batch that have learnt no task's labels, if the pack has a base."""
        return self._backbone.unadapted(self._standardise(sent(batch, self._device)))

    def heat_map(self, pixels: np.ndarray, task: str, label: str, size: tuple[int, int]) -> np.ndarray:
        """The evidence for a label against the others, from 0 to 1, over an image of this width and height.

        `pixels` are the image's `scaled_pixels` for the task.
        """
        record, weight = self.task(task), self._head(task)["weight"]
        images = self._standardise(sent(as_batch([pixels], record.preprocess), self._device))
        rivals = weight.mean(0) if self.answerer.targets[task].competes else 0
        heat = self._backbone.heat(images, task, weight[record.classes.index(label)] - rivals)
        return placed(heat[0].numpy(), record.preprocess, size)

    def heat_overlay(self, item: Item, task: str, label: str, size: tuple[int, int]) -> Image.Image:
        """That map in colour, to lay over the image."""
        return overlay(self.heat_map(scaled_pixels(item, self.task(task).preprocess), task, label, size))

    def logits(self, batch: Tensor, tasks: Sequence[str]) -> list[Tensor]:
        """The logits of each row of a float batch in [0, 1], N x 3 x height x width, for that row's task."""
        return [logits for _, logits in self.passes(batch, tasks)]

    @torch.no_grad()
    def passes(self, batch: Tensor, tasks: Sequence[str]) -> list[Pass]:
        """Like `logits`, each after the features that it comes from."""
        require(
            not isinstance(tasks, str) and len(tasks) == len(batch),
            f"give a list with one task name for each of the {len(batch)} rows.",
        )
        heads = list(map(self._head, tasks))
        if not heads:
            return []
        features = self._backbone.features(self._standardise(sent(batch, self._device)), tasks)
        return [(row, F.linear(row, **head)) for row, head in zip(features, heads, strict=True)]

    def _head(self, task: str) -> State:
        if task not in self._heads:
            self._heads[task] = {key: own.to(self._device) for key, own in self.task(task).head.items()}
        return self._heads[task]

    def task(self, name: str) -> TaskRecord:
        """The task's record, or an error that lists those there are."""
        return self.tasks.get(name) or self._backbone.contents.task(name)


def _require_list(images: object) -> None:
    is_list = isinstance(images, Sized) and not isinstance(images, str | bytes)
    require(is_list, "give a list of images, even for one.")

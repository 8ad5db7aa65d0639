"""Top-1 and top-5 by task, with every image counted once across the ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import SumMetric
from torchmetrics.classification import MulticlassAccuracy

from packlight.data.batches import PADDING, Batch
from packlight.data.datamodule import Task
from packlight.errors import DivergedError
from packlight.networks.classifier import as_floats

Network = Callable[[Tensor], Tensor]


class Scoring:
    """One pass over a split. Batches come task after task, and one task's network is held at a time."""

    def __init__(self, tasks: dict[str, Task], split: str, network_of: Callable[[str], Network]) -> None:
        self._tasks, self._split, self._network_of = tasks, split, network_of
        self._scores: dict[str, _TaskScore] = {}

    def update(self, batch: Batch) -> None:
        if batch.task not in self._scores:
            self._network = self._network_of(batch.task)
            self._scores[batch.task] = _TaskScore(len(self._tasks[batch.task].classes), batch.labels.device)
        # Without autocast, so that a reported accuracy is that of the network in the pack.
        with torch.autocast(batch.pixels.device.type, enabled=False):
            self._scores[batch.task].update(self._network(as_floats(batch.pixels)).float(), batch.labels)

    def compute(self) -> dict[str, dict[str, Any]]:
        return {
            name: {**score.compute(name), "evaluated_on": self._tasks[name].images.origins[self._split]}
            for name, score in self._scores.items()
        }


class _TaskScore:
    def __init__(self, classes: int, device: torch.device) -> None:
        self._accuracy = {
            k: MulticlassAccuracy(classes, k, "micro", ignore_index=PADDING, validate_args=False).to(device)
            for k in (1, 5)
            if k < classes
        }
        self._samples, self._broken = (SumMetric(nan_strategy="disable").to(device) for _ in range(2))

    def update(self, logits: Tensor, labels: Tensor) -> None:
        for metric in self._accuracy.values():
            metric.update(logits, labels)
        self._samples.update((labels != PADDING).sum())
        self._broken.update((~logits.isfinite()).sum())  # torchmetrics would score NaN without a word.

    def compute(self, task: str) -> dict[str, Any]:
        if self._broken.compute():
            raise DivergedError(task)
        samples = int(self._samples.compute())
        # Back through the count of hits, so that 81 of 100 reads 0.81 and not float32's nearest value.
        top = {k: round(float(metric.compute()) * samples) / samples for k, metric in self._accuracy.items()}
        return {"top1": top[1], "top5": top.get(5), "samples": samples}

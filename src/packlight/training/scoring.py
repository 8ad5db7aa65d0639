"""Top-1 and top-5 by task, with every image counted once across the ranks."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torchmetrics import CatMetric

from packlight.data.batches import PADDING, Batch
from packlight.data.datamodule import Task, data_of
from packlight.devices import sent
from packlight.errors import DivergedError
from packlight.inference.scores import TOP_K, score
from packlight.networks.classifier import as_floats
from packlight.networks.state import evaluating
from packlight.training.launchers import share_buffers
from packlight.training.part import Part

Network = Callable[[Tensor], Tensor]


class Scorer(Part):
    """Scores tasks on the trainer's data: in Lightning's loops, or when another callback asks.

    `layers` holds all that the networks share with training, and is in eval mode meanwhile.
    """

    def __init__(self, network_of: Callable[[str], Network], layers: nn.Module) -> None:
        self._network_of, self._layers = network_of, layers
        self.by_task: dict[str, dict[str, Any]] = {}  # The scores of the latest validation or test.
        self.means: dict[str, float] = {}  # Their means, until the next epoch starts.
        self.hits: dict[str, np.ndarray] = {}  # Whether each image was right, in the latest `evaluate`.

    def evaluate(self, tasks: Iterable[str], split: str) -> dict[str, dict[str, Any]]:
        """Score tasks on a whole split, outside Lightning's loops. Every rank must call it."""
        share_buffers(self.trainer)
        data = data_of(self.trainer)
        scoring = Scoring(data.tasks, split, self._network_of)
        with evaluating(self._layers):
            for batch in data.evaluation_batches(tasks, split):
                scoring.update(batch.to(self.trainer.strategy.root_device))
        self.hits = scoring.hits
        return scoring.compute()

    def top1(self, task: str) -> float:
        """A task's validation accuracy, as it is now."""
        return self.evaluate([task], "val")[task]["top1"]

    def on_train_epoch_start(self, *_: Any) -> None:
        self.means = {}

    def on_validation_epoch_start(self, trainer: Trainer, _: LightningModule) -> None:
        self._scoring = Scoring(data_of(trainer).tasks, "val", self._network_of)

    def on_test_epoch_start(self, trainer: Trainer, _: LightningModule) -> None:
        self._scoring = Scoring(data_of(trainer).tasks, "test", self._network_of)

    def update(self, batch: Batch) -> None:
        self._scoring.update(batch)

    def _finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        split, self.by_task, self.means = self._scoring.split, self._scoring.compute(), {}
        del self._scoring
        for top in ("top1", "top5"):
            if values := [task[top] for task in self.by_task.values() if task[top] is not None]:
                self.means[f"{split}_{top}"] = sum(values) / len(values)
        # In fit, curves go by task. Elsewhere None is True, without its warning when there is no logger.
        pl_module.log_dict(self.means, logger=False if trainer.state.fn == "fit" else None)

    on_validation_epoch_end = on_test_epoch_end = _finish


class Scoring:
    """One pass over a split. Batches come task after task, and one task's network is held at a time."""

    def __init__(self, tasks: dict[str, Task], split: str, network_of: Callable[[str], Network]) -> None:
        self._tasks, self.split, self._network_of = tasks, split, network_of
        self._scores: dict[str, _TaskScore] = {}
        self.hits: dict[str, np.ndarray] = {}  # By task, once they are computed.

    def update(self, batch: Batch) -> None:
        if batch.task not in self._scores:
            self._network = self._network_of(batch.task)
            self._scores[batch.task] = _TaskScore(self._tasks[batch.task].classes, batch.labels.device)
        # Without autocast, so that a reported accuracy is that of the network in the pack.
        with torch.autocast(batch.pixels.device.type, enabled=False):
            self._scores[batch.task].update(self._network(as_floats(batch.pixels)).float(), batch)

    def compute(self) -> dict[str, dict[str, Any]]:
        found = {}
        for name, own in self._scores.items():
            task, answers = self._tasks[name], own.answers(name)
            groups = task.stores[self.split].samples.group_numbers[answers[:, 3]]
            accuracy, self.hits[name] = (
                score(answers[:, :3], task.classes, groups),
                answers[:, 0] == answers[:, 1],
            )
            found[name] = {
                **accuracy.to_dict(),
                "confusion_counts": accuracy.confusion.counts,
                "evaluated_on": task.splits.origins[self.split],
            }
        return found


class _TaskScore:
    def __init__(self, classes: list[str], device: torch.device) -> None:
        self._classes, self._answers = classes, CatMetric(nan_strategy="disable").to(device)

    def update(self, logits: Tensor, batch: Batch) -> None:
        assert batch.rows is not None
        labels, rows = batch.labels, sent(batch.rows, logits.device)
        in_top5 = (logits.topk(min(TOP_K, len(self._classes))).indices == labels[:, None]).any(1)
        self._answers.update(
            torch.stack([labels, logits.argmax(1), in_top5, rows, logits.isfinite().all(1)], 1)
        )

    def answers(self, task: str) -> np.ndarray:
        """The rows that `score` takes, in the split's order, and each one's place in it."""
        answers = self._answers.compute().view(-1, 5).long().cpu().numpy()
        if not answers[:, 4].all():
            raise DivergedError(task)
        answers = answers[answers[:, 0] != PADDING]
        return answers[answers[:, 3].argsort(), :4]

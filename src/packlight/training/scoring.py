"""Each task's scores, with every image counted once across the ranks."""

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
from packlight.metrics.names import METRICS
from packlight.networks.classifier import as_floats
from packlight.networks.state import evaluating
from packlight.targets import Target
from packlight.training.launchers import share_buffers
from packlight.training.part import Part

Network = Callable[[Tensor], Tensor]
_LOGGED = [
    key for key in METRICS if key not in ("f1", "coverage")
]  # Those hold only once a task is finished.


class Scorer(Part):
    """Scores tasks on the trainer's data: in Lightning's loops, or when another callback asks.

    `layers` holds all that the networks share with training, and is in eval mode meanwhile.
    """

    def __init__(
        self, network_of: Callable[[str], Network], target_of: Callable[[str], Target], layers: nn.Module
    ) -> None:
        self._network_of, self.target_of, self._layers = network_of, target_of, layers
        self.by_task: dict[str, dict[str, Any]] = {}  # The scores of the latest validation or test.
        self.means: dict[str, float] = {}  # Their means, until the next epoch starts.
        self.marks: dict[str, np.ndarray] = {}  # Of each image, in the latest `evaluate`.

    def evaluate(self, tasks: Iterable[str], split: str) -> dict[str, dict[str, Any]]:
        """Score tasks on a whole split, outside Lightning's loops. Every rank must call it."""
        share_buffers(self.trainer)
        data = data_of(self.trainer)
        scoring = Scoring(data.tasks, split, self._network_of, self.target_of)
        with evaluating(self._layers):
            for batch in data.evaluation_batches(tasks, split):
                scoring.update(batch.to(self.trainer.strategy.root_device))
        self.marks = scoring.marks
        return scoring.compute()

    def merit(self, task: str) -> float:
        """A task's validation accuracy, or what its target has for that, as it is now."""
        return self.evaluate([task], "val")[task][self.target_of(task).merit] or 0.0

    def on_train_epoch_start(self, *_: Any) -> None:
        self.means = {}

    def on_validation_epoch_start(self, trainer: Trainer, _: LightningModule) -> None:
        self._scoring = Scoring(data_of(trainer).tasks, "val", self._network_of, self.target_of)

    def on_test_epoch_start(self, trainer: Trainer, _: LightningModule) -> None:
        self._scoring = Scoring(data_of(trainer).tasks, "test", self._network_of, self.target_of)

    def update(self, batch: Batch) -> None:
        if self.trainer.state.fn != "fit" or self.target_of(batch.task).learns:  # Or it is not fitted yet.
            self._scoring.update(batch)

    def _finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        split, self.by_task, self.means = self._scoring.split, self._scoring.compute(), {}
        del self._scoring
        for top in _LOGGED:
            if values := [task[top] for task in self.by_task.values() if task.get(top) is not None]:
                self.means[f"{split}_{top}"] = sum(values) / len(values)
        # In fit, curves go by task. Elsewhere None is True, without its warning when there is no logger.
        pl_module.log_dict(self.means, logger=False if trainer.state.fn == "fit" else None)

    on_validation_epoch_end = on_test_epoch_end = _finish


class Scoring:
    """One pass over a split. Batches come task after task, and one task's network is held at a time."""

    def __init__(
        self,
        tasks: dict[str, Task],
        split: str,
        network_of: Callable[[str], Network],
        target_of: Callable[[str], Target],
    ) -> None:
        self._tasks, self.split, self._network_of, self._target_of = tasks, split, network_of, target_of
        self._scores: dict[str, _TaskRows] = {}
        self.marks: dict[str, np.ndarray] = {}  # By task, once they are computed.

    def update(self, batch: Batch) -> None:
        if batch.task not in self._scores:
            self._network = self._network_of(batch.task)
            self._scores[batch.task] = _TaskRows(self._target_of(batch.task), batch.labels.device)
        # Without autocast, so that a reported accuracy is that of the network in the pack.
        with torch.autocast(batch.pixels.device.type, enabled=False):
            self._scores[batch.task].update(self._network(as_floats(batch.pixels)).float(), batch)

    def compute(self) -> dict[str, dict[str, Any]]:
        found = {}
        for name, own in self._scores.items():
            task, (places, rows) = self._tasks[name], own.gathered(name)
            samples = task.stores[self.split].samples
            truth, groups = samples.truth[places], samples.group_numbers[places]
            self.marks[name] = own.target.marks(rows, truth)
            found[name] = own.target.results(rows, truth, groups) | {
                "evaluated_on": task.splits.origins[self.split]
            }
        return found


class _TaskRows:
    def __init__(self, target: Target, device: torch.device) -> None:
        self.target = target
        # It would cast to the default dtype, in which `bf16-true` cannot even number the images.
        self._rows = CatMetric(nan_strategy="disable").to(device).set_dtype(torch.float32)

    def update(self, outputs: Tensor, batch: Batch) -> None:
        assert batch.rows is not None
        notes = [sent(batch.rows, outputs.device), batch.labels, outputs.isfinite().all(1)]
        rows = torch.cat([torch.stack(notes, 1), self.target.rows(outputs, batch.labels)], 1)
        self._width = rows.shape[1]
        self._rows.update(rows)

    def gathered(self, task: str) -> tuple[np.ndarray, np.ndarray]:
        """The scored images' places in their split, ascending, and the target's row for each."""
        rows = self._rows.compute().view(-1, self._width).cpu().numpy()
        if not rows[:, 2].all():
            raise DivergedError(task)
        rows = rows[rows[:, 1] != PADDING]
        rows = rows[rows[:, 0].argsort()]
        return rows[:, 0].astype(np.int64), rows[:, 3:]

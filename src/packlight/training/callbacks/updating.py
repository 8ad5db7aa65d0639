"""How well a task did before it is trained again."""

from typing import Any

import numpy as np
import torch

from packlight.data.batches import Batches, Shard, plan_evaluation
from packlight.data.datamodule import data_of
from packlight.data.recognising import is_unseen
from packlight.data.store import Store
from packlight.inference.pack import Pack
from packlight.networks.classifier import as_floats
from packlight.results.record import HITS_BEFORE, Record
from packlight.targets.protocol import defined
from packlight.training.part import Part


class ScoresBeforeUpdate(Part):
    """Scores each old task on the new validation images, if it knows their classes and never saw them."""

    def __init__(self, old: Pack, tasks: list[str], record: Record) -> None:
        self._old, self._tasks, self._record = old, tasks, record

    @torch.no_grad()
    def on_train_start(self, *_: Any) -> None:
        data, device = data_of(self.trainer), self.trainer.strategy.root_device
        while self._tasks:
            name = self._tasks.pop()
            task, old = data.tasks[name], self._old.task(name)
            target = old.as_target()
            knows = set(task.classes) <= set(old.classes) if target.competes else task.classes == old.classes
            if (
                task.target == old.target
                and knows
                and is_unseen(task.splits, data.choices(name), old.results)
            ):
                samples = task.stores["val"].samples.relabelled(
                    [*map(old.classes.index, task.classes)], len(old.classes)
                )
                network, store, rows = self._old.network(name).to(device), Store(samples, old.preprocess), []
                for batch in Batches(plan_evaluation(name, store, task.batch_size, Shard()), data.workers):
                    rows.append(
                        target.rows(network(as_floats(batch.pixels.to(device))).float().cpu(), batch.labels)
                    )
                marks = target.marks(torch.cat(rows).numpy(), samples.truth)
                before = defined(target.main(marks, samples.truth)(np.ones(len(marks))))
                self._record.note(name, before_update=before, **{HITS_BEFORE: marks.tolist()})
        vars(self).pop("_old", None)

"""How well a task did before it is trained again."""

from typing import Any

import numpy as np
import torch

from packlight.data.batches import Batches, Shard, plan_evaluation
from packlight.data.datamodule import data_of
from packlight.data.recognising import is_unseen
from packlight.data.samples import Samples
from packlight.data.store import Store
from packlight.inference.pack import Pack
from packlight.networks.classifier import as_floats
from packlight.results.record import HITS_BEFORE, Record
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
            task, known = data.tasks[name], self._old.classes(name)
            results = self._old.task(name).results
            if set(task.classes) <= set(known) and is_unseen(task.splits, data.choices(name), results):
                samples, places = task.stores["val"].samples, np.array([*map(known.index, task.classes)])
                store = Store(Samples(samples.items, places[samples.labels]), self._old.preprocess(name))
                network, hits = self._old.network(name).to(device), list[int]()
                for batch in Batches(plan_evaluation(name, store, task.batch_size, Shard()), data.workers):
                    labels = network(as_floats(batch.pixels.to(device))).argmax(1).cpu()
                    hits += (labels == batch.labels).int().tolist()
                self._record.note(name, before_update=sum(hits) / len(hits), **{HITS_BEFORE: hits})
        vars(self).pop("_old", None)

"""What lets a pack work without task names: each task's statistics, and the accuracy that they give."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packlight.data.datamodule import data_of
from packlight.data.samples import Samples
from packlight.data.splitting import CALIBRATION
from packlight.images.decoding import UnreadableImageError
from packlight.inference.amending import images_to_measure, measure
from packlight.inference.answers import Asking
from packlight.inference.labelling import Labeller
from packlight.inference.pack import Pack
from packlight.metrics.intervals import interval
from packlight.networks.head_fitting import evenly
from packlight.networks.state import State
from packlight.pack.records import FAMILIAR, STATISTICS, Contents
from packlight.results.record import WITHOUT_TASK, Record
from packlight.training.part import Part
from packlight.training.schedule import Progress

_IMAGES, _LEAST_A_TASK, _BATCH = 5000, 20, 64
_LEAST_HELD, _MOST_HELD = 20, 200
_PARTS = (STATISTICS, FAMILIAR)


class TaskStatistics(Part):
    """Measures a task when it ends. It must come before whatever seals the task.

    `unsealed` gives the pack if the task ended now.
    """

    def __init__(self, unsealed: Callable[[str], Contents]) -> None:
        self._unsealed = unsealed
        self._latest: dict[str, dict[str, State]] = {}

    def parts_of(self, task: str) -> dict[str, State]:
        return self._latest.get(task, {})

    def on_task_end(self, _: Any, task: str) -> None:
        data, device = data_of(self.trainer), self.trainer.strategy.root_device
        samples = data.tasks[task].stores["train"].samples
        chosen = images_to_measure(samples.labels)
        batches = partial(data.images_at, task, "train", torch.from_numpy(chosen), device)
        # This run has built the same backbone already, so importing it needs no further permission.
        pack = Pack(self._unsealed(task), allow_import=True)
        self._latest = {task: measure(pack, task, batches, samples.take(chosen), device, self._held(task))}

    def _held(self, task: str) -> Iterable[Tensor]:
        """Training images that the task has held out, if there are enough. A user's `val` is only scored."""
        data, device = data_of(self.trainer), self.trainer.strategy.root_device
        own = data.tasks[task]
        split = "val" if own.splits.holds_out else CALIBRATION
        count = len(own.stores.get(split, ()))
        return data.images_at(task, split, evenly(count, _MOST_HELD), device) if count >= _LEAST_HELD else ()

    def on_task_start(self, _: Any, task: str) -> None:
        self._latest = {}

    def save(self) -> dict[str, Any]:
        return {
            part: {task: own[part] for task, own in self._latest.items() if part in own} for part in _PARTS
        }

    def load(self, saved: dict[str, Any]) -> None:
        self._latest = {
            task: {part: saved[part][task] for part in _PARTS if task in saved.get(part, {})}
            for task in saved.get(STATISTICS, {})
        }


class ScoresWithoutTask(Part):
    """When the last task is sealed, scores every task of the run without telling the pack which it is."""

    def __init__(
        self, progress: Progress, record: Record, contents: Callable[[], Contents], changed: Collection[str]
    ) -> None:
        self._progress, self._record, self._contents, self._changed = progress, record, contents, changed

    def on_task_end(self, *_: Any) -> None:
        if self._progress.is_over:
            tasks = data_of(self.trainer).tasks.items()
            images = {name: task.stores["val"].samples for name, task in tasks if name not in self._changed}
            pack, device = Pack(self._contents(), allow_import=True), self.trainer.strategy.root_device
            for name, scores in scores_without_task(pack, images, device).items():
                self._record.note(name, **scores)


def scores_without_task(
    pack: Pack, images: Mapping[str, Samples], device: torch.device
) -> dict[str, dict[str, Any]]:
    """By task, the share of its images that get task and any class right, and the tasks that others get."""
    if len(pack.tasks) < 2 or not all(task.parts.get(STATISTICS) for task in pack.contents.tasks):
        return {}
    labeller, most, scores = (
        Labeller(pack, [], device, Asking(1)),
        max(_IMAGES // len(images), _LEAST_A_TASK),
        {},
    )
    for name, every in images.items():
        competes = labeller.targets[name].competes
        samples, classes = (
            every.take(np.linspace(0, len(every) - 1, min(most, len(every)), dtype=int)),
            pack.classes(name),
        )
        hits, groups, others = list[bool](), list[int](), Counter[str]()
        lines = labeller.run(list(samples.items), _BATCH)
        for line, label, group in zip(lines, samples.labels, samples.group_numbers, strict=True):
            if isinstance(line, UnreadableImageError):  # It was there when the run began.
                continue
            hits.append(line["task"] == name and (not competes or line["label"] == classes[label]))
            groups.append(group)
            others[line["task"]] += 1
        if hits:
            del others[name]
            found = sum(hits) / len(hits), interval(np.array(hits), np.array(groups)), len(hits)
            keys = WITHOUT_TASK[:4] if competes else (WITHOUT_TASK[4], *WITHOUT_TASK[1:4])
            scores[name] = dict(zip(keys, (*found, dict(others.most_common())), strict=True))
    return scores

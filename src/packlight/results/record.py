"""What a run has measured so far. It travels in the checkpoint, so a resumed run's files are whole."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from operator import or_
from statistics import fmean
from typing import Any

from packlight.metrics.intervals import mean_interval

RESULTS_VERSION = 2
AGREEMENT = "agreement with the dense network"  # What stands in for accuracy without labels.
_BY_TASK = ("tasks", "matrix", "confusion")
# A task's scores when the pack must find it. They depend on the other tasks, so they are not stored with it.
WITHOUT_TASK: tuple[str, ...] = (
    "top1_without_task",
    "interval_without_task",
    "samples_without_task",
    "mistaken_for",
)
WITHOUT_TASK += ("found_without_task",)  # In place of the first, for a task that has no classes to get right.
_DETAILS = ("per_class", "points")
HITS_BEFORE = "hits_before"  # The marks of each validation image, until the updated task is scored on them.
_OF_AN_UPDATE = ("before_update", "against_old", HITS_BEFORE)
LARGEST_MATRIX = 255  # With more tasks, the accuracy matrix holds only what was measured.


@dataclass
class Record:
    """Accuracies by task, the top-1s measured after each task, and one row for each epoch."""

    tasks: dict[str, dict[str, Any]] = field(default_factory=dict)
    matrix: dict[str, dict[str, float]] = field(default_factory=dict)
    epochs: list[dict[str, Any]] = field(default_factory=list)
    ownership: dict[str, dict[str, int]] = field(default_factory=dict)  # By finished task, then by layer.
    layer_sizes: dict[str, int] = field(default_factory=dict)
    best_top1: float = -1.0
    masked: dict[str, dict[str, int]] = field(default_factory=dict)  # Like ownership, where there are masks.
    base: bool = False
    # By task, [label, prediction, count] for each cell of the confusion matrix that is not zero.
    confusion: dict[str, list[list[int]]] = field(default_factory=dict)

    def note(self, task: str, **values: Any) -> None:
        self.tasks.setdefault(task, {}).update(values)

    def note_row(self, after: str, measured: Iterable[str]) -> None:
        """The accuracy matrix has only the tasks whose score is top-1."""
        if row := {name: self.tasks[name]["top1"] for name in measured if "top1" in self.tasks[name]}:
            self.matrix[after] = row

    def for_pack(self, task: str) -> dict[str, Any]:
        """The results that stay with a task, which say nothing of a task that it replaced."""
        own = self.tasks.get(task, {})
        return {
            key: value for key, value in own.items() if key not in (*_OF_AN_UPDATE, *WITHOUT_TASK, *_DETAILS)
        }

    def seconds_by_task(self) -> dict[str, float]:
        seconds: dict[str, float] = {}
        for row in self.epochs:
            seconds[row["task"]] = round(seconds.get(row["task"], 0) + row.get("seconds", 0), 3)
        return seconds

    def backward_transfer(self) -> float | None:
        """The mean change in top-1 of earlier tasks, from their own end to the end of the latest one."""
        earlier = [task for task, row in list(self.matrix.items())[:-1] if task in row]
        if not earlier:
            return None
        latest = {task: top1 for row in self.matrix.values() for task, top1 in row.items()}
        return fmean(latest[task] - self.matrix[task][task] for task in earlier)

    def accuracy_matrix(self) -> dict[str, dict[str, float]]:
        """Each task's top-1 after each task. A sealed one that was not measured again keeps its score."""
        if len(self.matrix) > LARGEST_MATRIX:
            return self.matrix
        return dict(zip(self.matrix, accumulate(self.matrix.values(), or_), strict=True))

    def part(self, tasks: list[str], first_epoch: int) -> dict[str, Any]:
        """What was measured of these tasks, and the rows from this epoch on. See `join_records`."""
        by_task = {
            key: {t: getattr(self, key)[t] for t in tasks if t in getattr(self, key)} for key in _BY_TASK
        }
        return {**by_task, "epochs": self.epochs[first_epoch:]}

    def results(self, pack_file: Callable[[str], str]) -> dict[str, Any]:
        """What results.json says of the finished tasks and of the weights."""
        seconds, masked = self.seconds_by_task(), [self.masked.get(task, {}) for task in self.ownership]
        tasks = {
            name: {
                **self.tasks[name],
                "weights_owned": sum(owned.values()),
                **({"weights_masked": sum(off.values())} if self.masked else {}),
                **({"confusion_counts": self.confusion[name]} if name in self.confusion else {}),
                "seconds": seconds.get(name),
                "pack": pack_file(name),
            }
            for (name, owned), off in zip(self.ownership.items(), masked, strict=True)
        }
        layers = {
            key: {
                "total": size,
                "owned": [owned[key] for owned in self.ownership.values()],
                **({"masked": [off.get(key, 0) for off in masked]} if self.masked else {}),
            }
            for key, size in self.layer_sizes.items()
        }
        owned = sum(task["weights_owned"] for task in tasks.values())
        unnamed = [task["top1_without_task"] for task in tasks.values() if "top1_without_task" in task]
        return {
            **accuracy_results(tasks),
            **({"mean_top1_without_task": fmean(unnamed)} if unnamed else {}),
            "accuracy_matrix": self.accuracy_matrix(),
            "backward_transfer": self.backward_transfer(),
            "weights": weight_totals(sum(self.layer_sizes.values()), owned, self.base),
            "layers": layers,
            "seconds": round(sum(seconds.values()), 3),
        }


def join_records(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """The fields of a record, from those of an earlier one and the parts that followed."""
    by_task = {key: {task: own for part in parts for task, own in part[key].items()} for key in _BY_TASK}
    return {**parts[0], **by_task, "epochs": [row for part in parts for row in part["epochs"]]}


def accuracy_results(tasks: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The part that the results of `fit`, `validate` and `test` share."""
    labelled = (task for task in tasks.values() if not task.get("evaluated_on", "").startswith(AGREEMENT))
    scored = [task for task in labelled if task.get("top1") is not None]
    scores, intervals = ([task.get(key, ()) for task in scored] for key in ("top1", "interval"))
    found = {
        "format_version": RESULTS_VERSION,
        "tasks": tasks,
        "mean_top1": fmean(scores) if scores else None,
    }
    return found | ({"mean_interval": mean_interval(scores, intervals)} if scores and all(intervals) else {})


def weight_totals(total: int, owned: int, base: bool) -> dict[str, int]:
    """The prunable weights, and those that no task owns: they are free, unless they are a base."""
    return {"total": total, **({"free": 0, "base": total - owned} if base else {"free": total - owned})}

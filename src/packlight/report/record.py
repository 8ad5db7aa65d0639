"""What a run has measured so far. It travels in the checkpoint, so a resumed run's files are whole."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

RESULTS_VERSION = 2


@dataclass
class Record:
    """Accuracies by task, every task's top-1 after every task, and one row for each epoch."""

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

    def seconds_by_task(self) -> dict[str, float]:
        seconds: dict[str, float] = {}
        for row in self.epochs:
            seconds[row["task"]] = round(seconds.get(row["task"], 0) + row.get("seconds", 0), 3)
        return seconds

    def backward_transfer(self) -> float | None:
        """The mean change in top-1 of earlier tasks, from their own end to the end of the latest one."""
        if len(self.matrix) < 2:
            return None
        *earlier, latest = self.matrix
        return fmean(self.matrix[latest][task] - self.matrix[task][task] for task in earlier)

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
        return {
            **accuracy_results(tasks),
            "accuracy_matrix": self.matrix,
            "backward_transfer": self.backward_transfer(),
            "weights": weight_totals(sum(self.layer_sizes.values()), owned, self.base),
            "layers": layers,
            "seconds": round(sum(seconds.values()), 3),
        }


def accuracy_results(tasks: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The part that the results of `fit`, `validate` and `test` share."""
    scores = [task["top1"] for task in tasks.values() if task.get("top1") is not None]
    return {"format_version": RESULTS_VERSION, "tasks": tasks, "mean_top1": fmean(scores) if scores else None}


def weight_totals(total: int, owned: int, base: bool) -> dict[str, int]:
    """The prunable weights, and those that no task owns: they are free, unless they are a base."""
    return {"total": total, **({"free": 0, "base": total - owned} if base else {"free": total - owned})}

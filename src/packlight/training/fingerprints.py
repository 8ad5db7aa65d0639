"""Which changes to its images a resumed run accepts."""

import logging
from collections.abc import Collection
from typing import Any

from packlight.data.opened import Task
from packlight.errors import listing, require

log = logging.getLogger(__name__)


class Fingerprints:
    """Hashes of each task's images: `whole` with those that it is validated on, and `training` without."""

    def __init__(self) -> None:
        self.whole: dict[str, str] = {}
        self.training: dict[str, str] = {}
        self.changed: set[str] = (
            set()
        )  # Sealed tasks that keep their recorded scores, for lack of the images.

    def measure(self, tasks: dict[str, Task]) -> None:
        self.whole.update({name: task.fingerprint for name, task in tasks.items()})
        self.training.update({name: task.training_fingerprint for name, task in tasks.items()})

    def saved(self) -> dict[str, Any]:
        return {"fingerprints": self.whole, "training_fingerprints": self.training}

    def check(self, saved: dict[str, Any], finished: Collection[str], are_sealed: bool) -> None:
        """Refuse other training images for a task that is not `finished`."""
        before, training = saved.get("fingerprints") or {}, saved.get("training_fingerprints") or {}
        changed = [task for task, found in before.items() if self.whole.get(task) != found]
        unfinished = (task for task in changed if task not in finished)
        refused = [task for task in unfinished if self.training[task] != training.get(task)]
        require(
            not refused,
            f"the images or labels of task {listing(refused)} have changed since this checkpoint. "
            "Put them back to resume, or start a new run on the new ones.",
        )
        if kept := [task for task in changed if are_sealed and task in finished and task not in self.changed]:
            log.warning(
                "The images of task %s have changed. It is finished, and keeps its scores.", listing(kept)
            )
            self.changed.update(kept)

    def restore(self, saved: dict[str, Any]) -> None:
        """Take the checkpoint's hashes for each task that has none, or has changed since it ended."""
        for own, key in ((self.whole, "fingerprints"), (self.training, "training_fingerprints")):
            stored = saved.get(key) or {}
            own.update({task: stored[task] for task in stored if task not in own or task in self.changed})

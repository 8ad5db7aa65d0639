"""Teachers for the tasks of a run: packs, pretrained networks, or a task itself before pruning."""

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from torch import nn

from packlight.distill.distiller import Outputs
from packlight.inference.pack import Pack
from packlight.networks.state import snapshot, state_of
from packlight.networks.taps import Survey, tapped
from packlight.pack.ledger import Ledger
from packlight.pack.records import Contents, TaskRecord
from packlight.packnet.ownership import uniform_owners
from packlight.report.text import printable
from packlight.training.distillation import Distillation, DistillationSettings
from packlight.training.multihead import Multihead
from packlight.training.part import AddedLoss, Part, Step
from packlight.training.schedule import Phase, Progress
from packlight.training.teacher import SELF, Teacher, teacher_in

log = logging.getLogger(__name__)


class Teachers(Part):
    """Adds a task's distillation losses, and keeps only that task's teacher in memory.

    The module must hold the distillers, as `distiller`, so that they are saved and shared between ranks.
    """

    def __init__(self, multihead: Multihead, progress: Progress) -> None:
        self._multihead, self._progress = multihead, progress
        self.by_task: dict[str, Distillation] = {}  # Empty outside `fit`: scoring needs no teacher.

    def add(
        self, task: str, classes: list[str], settings: DistillationSettings, load: Callable[[], Teacher]
    ) -> Distillation:
        """Check a task's teacher against the student, and print the terms of the loss."""
        images, head = self._multihead.blank_images(2), self._multihead.heads[task]
        student = Survey(self._multihead.backbone, images, "student")
        added = self.by_task[task] = Distillation(settings, load, classes, student, head.in_features)  # type: ignore[arg-type]
        added.distiller.to(images.dtype)
        log.info("%s learns from %s:\n%s\n", printable(task), printable(settings.teacher), added.overview)
        return added

    def of(self, phase: Phase) -> Distillation | None:
        """What a phase trains with. A task can teach itself only once it has been trained."""
        found = self.by_task.get(phase.task)
        return None if found and found.settings.teacher == SELF and phase.name != "retrain" else found

    def unused_settings(self) -> dict[str, str]:
        """The settings of a loss that no task has."""
        losses = {term.loss for one in self.by_task.values() for term in one.distiller.terms}
        users = {"temperature": ["kd", "dkd"], "dkd_beta": ["dkd"], "variance_lr_factor": ["vid", "vid_lp"]}
        return {
            name: f"the losses include no {' or '.join(wanted)}"
            for name, wanted in users.items()
            if losses.isdisjoint(wanted)
        }

    def trainable(self, phase: Phase) -> Iterable[nn.Parameter]:
        return current.distiller.parameters() if (current := self.of(phase)) else ()

    def special_groups(self) -> list[dict[str, Any]]:
        return current.variance_groups() if (current := self.of(self._progress.phase)) else []

    def on_train_start(self, *_: Any) -> None:
        # The same hooks and dict for every step of every task, so that a compiled pass stays valid.
        names = [name for one in self.by_task.values() for name in one.distiller.student_taps]
        self._hooks = ExitStack()
        self._taps = self._hooks.enter_context(tapped(self._multihead.backbone, names))

    def on_train_epoch_start(self, *_: Any) -> None:
        current = self.of(self._progress.phase)
        for one in self.by_task.values():
            if one is not current:
                one.unload()
        if current:
            current.teacher.network.to(self._multihead.device)

    def on_train_end(self, *_: Any) -> None:
        self._hooks.close()
        del self._hooks, self._taps

    def adds_loss(self) -> bool:
        return self.of(self._progress.phase) is not None

    def added_loss(self, step: Step) -> AddedLoss:
        current = self.by_task[self._progress.phase.task]
        student = Outputs(self._taps, step.features, step.logits)
        value, terms = current.distiller(current.teacher(step.images), student, step.labels)
        return AddedLoss(value, terms, current.task_weight)


class UnprunedNetwork(Part):
    """Keeps the network of a task that teaches itself, from before its pruning until its end."""

    def __init__(self, ledger: Ledger, record_of: Callable[[str], TaskRecord], tasks: list[str]) -> None:
        self._ledger, self._record_of, self._tasks = ledger, record_of, tasks
        self._kept: dict[str, Any] | None = None

    def teacher(self, task: str) -> Teacher:
        # Before training there is no such network yet, and one of the same shape serves for the checks.
        kept = self._kept or self._now(task)
        weights = {key: tensor for key, tensor in kept["backbone"].items() if key in self._ledger.owners}
        rest = {key: tensor for key, tensor in kept["backbone"].items() if key not in weights}
        record = TaskRecord.from_dict(kept["task"])
        contents = Contents(self._ledger.spec, weights, uniform_owners(weights, 1), rest, [record])
        return teacher_in(Pack(contents, allow_import=True), task, None)

    def _now(self, task: str) -> dict[str, Any]:
        record = self._ledger.recorded(self._record_of(task)).tasks[-1]
        return {"backbone": snapshot(state_of(self._ledger.backbone)), "task": record.to_dict()}

    def on_phase_end(self, _: Any, phase: Phase) -> None:
        self._kept = self._now(phase.task) if phase.name == "train" and phase.task in self._tasks else None

    def save(self) -> dict[str, Any]:
        return {"unpruned": self._kept}

    def load(self, saved: dict[str, Any]) -> None:
        self._kept = saved.get("unpruned")

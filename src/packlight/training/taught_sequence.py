"""Teachers for the tasks of a sequence: packs, pretrained networks, or a task itself before pruning."""

from functools import partial
from typing import Any

from lightning.pytorch import Callback
from torch import nn

from packlight.errors import PacklightError, nearest, require
from packlight.inference.pack import Pack
from packlight.methods.sequence import SequenceModule
from packlight.networks.state import snapshot, state_of
from packlight.pack.records import Contents, TaskRecord
from packlight.packnet.ownership import prunable_weights, uniform_owners
from packlight.seeds import seeded
from packlight.training.callbacks.boundaries import BoundaryCallback
from packlight.training.distillation import Teaching
from packlight.training.schedule import Phase
from packlight.training.taught import Taught
from packlight.training.teacher import SELF, Teacher, teacher_in


class TaughtSequence(Taught, SequenceModule):
    """Gives each task that `teachers` names its lesson."""

    unpruned: dict[str, Any] | None = None  # The network of a task that teaches itself, while it retrains.

    def prepare_method(self, training: bool) -> None:
        super().prepare_method(training)
        self._scores_only = not training
        for task, settings in self._teacher_by_task().items() if training else ():
            load = settings.loader(self.allow_import, task)
            try:
                if settings.teacher == SELF:
                    self._check_teaches_itself(task, settings)
                    load = partial(self._unpruned_teacher, task)
                with seeded(self.seed, "lesson", task):  # It is the same whichever tasks surround it.
                    self.add_lesson(task, settings, load)
            except PacklightError as error:
                raise PacklightError(f"the teacher of task {task!r}: {error}") from None
        self.distiller = nn.ModuleList(lesson.distiller for lesson in self.lessons.values())

    def _teacher_by_task(self) -> dict[str, Teaching]:
        tasks = list(self.data.tasks)
        chosen: dict[str, Teaching] = {}
        for settings in self.teachers:
            if settings.task is not None and settings.task not in tasks:
                raise PacklightError(
                    f"teachers: no task is {settings.task!r}. {nearest(settings.task, tasks)}"
                )
            chosen |= dict.fromkeys(tasks if settings.task is None else [settings.task], settings)
        return {task: chosen[task] for task in tasks if task in chosen}

    def _check_teaches_itself(self, task: str, settings: Teaching) -> None:
        require(
            any(p.task == task and p.name == "retrain" for p in self.schedule.phases),
            "self teaches after pruning, and this task gets no weights of its own to prune.",
        )
        require(
            settings.teacher_task is None and settings.teacher_size is None,
            "self takes neither teacher_task nor teacher_size.",
        )

    def network_now(self, task: str) -> dict[str, Any]:
        """A copy of the task's network as it stands, in values that a checkpoint can hold."""
        task_now = self.packed_task(task)
        task_now.parts = {a.part: a.stored(self.backbone, {}) for a in self.ledger.adapters}
        return {"backbone": snapshot(state_of(self.backbone)), "task": task_now.to_dict()}

    def _unpruned_teacher(self, task: str) -> Teacher:
        # Before training there is no such network yet, and one of the same shape serves for the checks.
        kept = self.unpruned or self.network_now(task)
        state, prunable = kept["backbone"], prunable_weights(self.backbone)
        weights = {key: tensor for key, tensor in state.items() if key in prunable}
        rest = {key: tensor for key, tensor in state.items() if key not in prunable}
        packed = TaskRecord.from_dict(kept["task"])
        contents = Contents(self.spec, weights, uniform_owners(weights, 1), rest, [packed])
        return teacher_in(Pack(contents, allow_import=True), task, None)

    def method_callbacks(self) -> list[Callback]:
        return [_KeepingUnpruned(), *super().method_callbacks()]

    def findings(self) -> dict[str, Any]:
        latest = {row["task"]: row for row in self.record.epochs if "train_task" in row}
        return {"teachers": {t: self.lessons[t].findings(row) for t, row in latest.items()}} if latest else {}

    def identity(self) -> dict[str, Any]:
        if self._scores_only:
            return super().identity()
        taught = {
            task: [lesson.fingerprint, lesson.size, *(term.name for term in lesson.distiller.terms)]
            for task, lesson in self.lessons.items()
        }
        return {**super().identity(), "teachers": taught or None}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["packlight"]["unpruned"] = self.unpruned

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.unpruned = checkpoint["packlight"].get("unpruned")


class _KeepingUnpruned(BoundaryCallback):
    def on_phase_end(self, module: TaughtSequence, phase: Phase) -> None:
        lesson = module.lessons.get(phase.task)
        teaches_next = phase.name == "train" and lesson and lesson.settings.teacher == SELF
        module.unpruned = module.network_now(phase.task) if teaches_next else None

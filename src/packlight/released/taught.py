"""The base class through which a method of release 0.1 got teachers. Today that is the part `Teachers`."""

from collections.abc import Callable
from functools import cached_property

from lightning.pytorch import Callback

from packlight.training.callbacks.teachers import Teachers
from packlight.training.distillation import Distillation, DistillationSettings
from packlight.training.module import TaskModule
from packlight.training.schedule import Phase
from packlight.training.teacher import Teacher


class Taught(TaskModule):
    """A module whose tasks may have a teacher each. It must adopt their distillers as `distiller`."""

    @cached_property
    def _teachers(self) -> Teachers:
        return Teachers(self.multihead, self.progress, self.settings.defaults)

    @property
    def lessons(self) -> dict[str, Distillation]:
        return self._teachers.by_task

    def add_lesson(
        self, task: str, settings: DistillationSettings, load: Callable[[], Teacher]
    ) -> Distillation:
        return self._teachers.add(task, self.tasks[task].classes, settings, load)

    def lesson_of(self, phase: Phase) -> Distillation | None:
        return self._teachers.of(phase)

    def method_callbacks(self) -> list[Callback]:
        return [self._teachers, *super().method_callbacks()]

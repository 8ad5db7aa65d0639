"""The part of the training loop that teachers add. A student and the tasks of a pack share it."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from packlight.data.batches import Batch
from packlight.distill.distiller import Outputs
from packlight.networks.classifier import as_floats
from packlight.networks.taps import Survey, tapped
from packlight.report.text import printable
from packlight.training.distillation import Lesson, Teaching
from packlight.training.module import TaskModule
from packlight.training.schedule import Phase
from packlight.training.teacher import SELF, Teacher

log = logging.getLogger(__name__)


class Taught(TaskModule):
    """A module whose tasks may have a lesson each. It must adopt their distillers as `distiller`."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # By task. There are none outside `fit`: scoring needs no teacher.
        self.lessons: dict[str, Lesson] = {}

    def add_lesson(self, task: str, settings: Teaching, load: Callable[[], Teacher]) -> Lesson:
        student = Survey(self.backbone, self.blank_images(2), "student")
        lesson = Lesson(settings, load, self.data.tasks[task].classes, student, self.features)
        lesson.distiller.to(self.dtype)
        log.info("%s learns from %s:\n%s\n", printable(task), printable(settings.teacher), lesson.overview)
        self.lessons[task] = lesson
        return lesson

    def lesson_of(self, phase: Phase) -> Lesson | None:
        """The lesson that a phase trains with. A task can teach itself only once it has been trained."""
        lesson = self.lessons.get(phase.task)
        return None if lesson and lesson.settings.teacher == SELF and phase.name != "retrain" else lesson

    def trainable(self, phase: Phase) -> list[nn.Parameter]:
        lesson = self.lesson_of(phase)
        return [*super().trainable(phase), *(lesson.distiller.parameters() if lesson else ())]

    def special_groups(self) -> list[dict[str, Any]]:
        lesson = self.lesson_of(self.phase)
        return lesson.variance_groups() if lesson else []

    def on_train_start(self) -> None:
        # The same hooks and dict for every step of every task, so that a compiled pass stays valid.
        names = [name for lesson in self.lessons.values() for name in lesson.distiller.student_taps]
        self._hooks = ExitStack()
        self._taps = self._hooks.enter_context(tapped(self.backbone, names))

    def on_train_epoch_start(self) -> None:
        super().on_train_epoch_start()
        current = self.lesson_of(self.phase)
        for lesson in self.lessons.values():
            if lesson is not current:
                lesson.dismiss()
        if current:
            current.teacher.network.to(self.device)

    def on_train_end(self) -> None:
        self._hooks.close()

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        if (lesson := self.lesson_of(self.phase)) is None:
            return super().loss_terms(batch)
        images = as_floats(batch.pixels)
        features = self.embed(images)
        logits = self.head(batch.task)(features)
        taught = lesson.teacher(images)
        distilled, terms = lesson.distiller(taught, Outputs(self._taps, features, logits), batch.labels)
        task = self.task_loss(logits, batch)
        return {"loss": lesson.task_weight * task + distilled, "task": task, **terms}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if not self.lessons and self.trainer.state.fn != "fit":
            state = checkpoint["state_dict"]
            for key in [key for key in state if key.startswith("distiller.")]:
                del state[key]

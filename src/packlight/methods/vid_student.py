"""Distillation: one task, learnt from labels and from a teacher."""

from typing import Any

from packlight.distill.distiller import Pair
from packlight.methods.classifier import Classifier
from packlight.training.distillation import Lesson, Teaching
from packlight.training.taught import Taught
from packlight.training.teacher import Teacher


class VIDStudent(Taught, Classifier):
    """Distils a teacher into any backbone, with VID and the losses that it is compared with."""

    def __init__(
        self,
        *,
        teacher: str,
        teacher_task: str | None = None,
        teacher_size: int | None = None,
        losses: dict[str, float] | None = None,
        pairs: list[Pair] | None = None,
        temperature: float = 4.0,
        dkd_beta: float = 8.0,
        variance_lr_factor: float = 1.0,
        allow_import: bool = False,
        **kwargs: Any,
    ) -> None:
        """Distils a teacher into any backbone.

        Args:
            teacher: The path of a pack, or the timm name of a pretrained network.
            teacher_task: Which task of the pack teaches, if it has several.
            teacher_size: The image side at which a pretrained teacher runs. Null is that of its weights.
            losses: The weight of each loss, like {vid: 10, kd: 4}: vid, fitnet and attention on each pair,
                vid_lp, kd and dkd on the logits, and task (1 unless listed) on the labels. Null is VID,
                with a logit loss if the teacher knows the classes.
            pairs: The layers to pair, each like {teacher: layer3, student: block3, weight: 10}. Null finds
                the ends of the last two stages.
            temperature: How much kd and dkd soften the logits.
            dkd_beta: The weight that dkd gives to the classes other than the label.
            variance_lr_factor: Scales how fast VID's variances learn. 0 holds them at their start, 5.
            allow_import: Let the teacher's pack import the factory that it names as its backbone.
        """
        super().__init__(**kwargs)
        self.teaching = Teaching(
            teacher,
            None,
            teacher_task,
            teacher_size,
            losses,
            pairs,
            temperature,
            dkd_beta,
            variance_lr_factor,
        ).checked()
        self.allow_import = allow_import

    @property
    def _lesson(self) -> Lesson | None:
        return next(iter(self.lessons.values()), None)

    @property
    def teacher(self) -> Teacher | None:
        """The teacher, in a run that trains."""
        return self._lesson.teacher if self._lesson else None

    def prepare_method(self, training: bool) -> None:
        if training:
            (task,) = self.data.tasks
            load = self.teaching.loader(self.allow_import)
            self.distiller = self.add_lesson(task, self.teaching, load).distiller

    def findings(self) -> dict[str, Any]:
        return {"distillation": self._lesson.findings(self.record.epochs[-1])} if self._lesson else {}

    def identity(self) -> dict[str, Any]:
        if (lesson := self._lesson) is None:
            return super().identity()
        terms = [term.name for term in self.distiller.terms]
        return {**super().identity(), "teacher": [lesson.fingerprint, lesson.size], "losses": terms}

"""Distillation: one task, learnt from labels and from a teacher."""

from dataclasses import dataclass, fields
from typing import Any

from lightning.pytorch import Callback

from packlight.distill.distiller import Pair
from packlight.methods.classifier import Classifier
from packlight.training.callbacks.teachers import Teachers
from packlight.training.distillation import Distillation, DistillationSettings
from packlight.training.settings import Context, Settings
from packlight.training.teacher import Teacher


@dataclass(frozen=True, kw_only=True)
class StudentSettings(Settings):
    distillation: DistillationSettings
    allow_import: bool


class VIDStudent(Classifier):
    """Distils a teacher into any backbone, with VID and the losses that it is compared with."""

    settings: StudentSettings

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
        self.arguments.add(VIDStudent.__init__, locals())
        names = (field.name for field in fields(DistillationSettings) if field.name != "task")
        self.arguments.distillation = DistillationSettings.of(self.arguments.picked(*names))

    def resolve(self, context: Context) -> StudentSettings:
        own = self.arguments.picked("distillation", "allow_import")
        return StudentSettings(**vars(super().resolve(context)), **own)

    def prepare_method(self, training: bool) -> None:
        self.distillations = Teachers(self.multihead, self.progress)
        if training:
            ((name, task),), chosen = self.tasks.items(), self.settings.distillation
            load = chosen.loader(self.settings.allow_import)
            self.distiller = self.distillations.add(name, task.classes, chosen, load).distiller

    def method_callbacks(self) -> list[Callback]:
        return [self.distillations]

    def unused_settings(self) -> dict[str, str]:
        return super().unused_settings() | self.distillations.unused_settings()

    @property
    def _distillation(self) -> Distillation | None:
        return self.distillations.of(self.phase) if self._built_for else None

    @property
    def teacher(self) -> Teacher | None:
        """The teacher, in a run that trains."""
        return self._distillation.teacher if self._distillation else None

    def findings(self) -> dict[str, Any]:
        return (
            {"distillation": self._distillation.findings(self.record.epochs[-1])}
            if self._distillation
            else {}
        )

    def identity(self) -> dict[str, Any]:
        if self._distillation is None:
            return super().identity()
        fingerprint, size, *losses = self._distillation.identity()
        return {**super().identity(), "teacher": [fingerprint, size], "losses": losses}

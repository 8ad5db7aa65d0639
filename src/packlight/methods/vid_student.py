"""Distillation: one task, learnt from labels and from a teacher."""

from dataclasses import dataclass, fields, replace
from typing import Any

from lightning.pytorch import Callback
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from packlight.distill.distiller import Outputs, Pair
from packlight.distill.mixing import Mix
from packlight.methods.classifier import Classifier
from packlight.networks.backbones import NameOrModule
from packlight.networks.state import evaluating
from packlight.networks.taps import tapped
from packlight.training.callbacks.teachers import Teachers
from packlight.training.defaults import (
    GENTLE_STUDENT_LR,
    SMOOTHING_UNLESS_COPYING,
    STUDENT_FROM_SCRATCH,
    WITHOUT_A_BASE,
)
from packlight.training.distillation import Distillation, DistillationSettings, is_mlp
from packlight.training.plan import Plan
from packlight.training.schedule import Phase
from packlight.training.settings import Context, Settings, is_pretrained, resolve_settings
from packlight.training.teacher import Teacher


@dataclass(frozen=True, kw_only=True)
class StudentSettings(Settings):
    distillation: DistillationSettings
    allow_import: bool
    usual_smoothing: bool


class VIDStudent(Classifier):
    """Distils a teacher into any backbone, with VID and the losses that it is compared with."""

    settings: StudentSettings

    def __init__(
        self,
        *,
        teacher: NameOrModule,
        teacher_task: str | None = None,
        teacher_size: int | None = None,
        losses: dict[str, float] | None = None,
        pairs: list[Pair] | None = None,
        temperature: float = 4.0,
        dkd_beta: float = 8.0,
        variance_lr_factor: float = 1.0,
        teacher_preprocess: dict[str, Any] | None = None,
        teacher_classes: list[str] | None = None,
        mix: Mix | None = None,
        features_until: float | None = None,
        mean_layers: int = 1,
        **kwargs: Any,
    ) -> None:
        """Distils a teacher into any backbone.

        Args:
            teacher: The path of a pack, the timm name of a pretrained network, or the import path of a
                function that returns a trained one. From Python, also an nn.Module.
            teacher_task: Which task of the pack teaches, if it has several.
            teacher_size: The image side at which a pretrained teacher runs. Null is that of its weights.
            losses: The weight of each loss, like {vid: 10, kd: 4}: vid, fitnet and attention on each pair,
                vid_lp, kd and dkd on the logits, and task (1 unless listed) on the labels. Null is VID,
                with a logit loss if the teacher knows the classes.
            pairs: The layers to pair, each like {teacher: layer3, student: block3, weight: 10}. Null finds
                the ends of the last three stages.
            temperature: How much kd and dkd soften the logits.
            dkd_beta: The weight that dkd gives to the classes other than the label.
            variance_lr_factor: Scales how fast VID's variances learn. 0 holds them at their start, 1.
            teacher_preprocess: The input of a teacher that is no pack: any of its size, mean and std.
            teacher_classes: The names of such a teacher's classes, in the order of its logits.
            mix: none, mixup or cutmix. Teacher and student see the same mixed images. Null is cutmix, or
                none for a pretrained student, an MLP or a teacher of other classes.
            features_until: The share of the epochs that have the losses on features. Null is 1, or 0.2 for a
                teacher of other classes.
            mean_layers: The convolutions in VID's mean network. The paper has 3.
        """
        super().__init__(**kwargs)
        self.arguments.add(VIDStudent.__init__, locals())
        names = (field.name for field in fields(DistillationSettings) if field.name != "task")
        self.arguments.distillation = DistillationSettings.of(self.arguments.picked(*names))

    def resolve(self, context: Context) -> StudentSettings:
        given = self.arguments
        common = resolve_settings(
            given, context, WITHOUT_A_BASE if is_pretrained(given) else STUDENT_FROM_SCRATCH
        )
        return StudentSettings(
            **vars(common),
            **given.picked("distillation", "allow_import"),
            usual_smoothing=given.label_smoothing is None,
        )

    def plan(self) -> list[Phase]:
        (phase,), recipe = super().plan(), self.settings.recipe
        has_batchnorm = any(isinstance(one, _BatchNorm) for one in self.backbone.modules())
        if self.settings.pretrained or (has_batchnorm and not is_mlp(self.backbone)):
            return [phase]
        recipe = replace(recipe, defaults=replace(recipe.defaults, lr=GENTLE_STUDENT_LR))
        return [recipe.phase([phase.task], phase.task, "train")]

    def complete_plan(self, plan: Plan, stored: Plan | None) -> Plan:
        ((name, task),), entry = plan.tasks.items(), self.settings.distillation
        knows_classes = entry.knows(task, None, stored.tasks[name] if stored else None)
        teacher = entry.planned(
            self.settings.defaults, task, knows_classes, plan.phases[0].optimizer, self.backbone
        )
        if (is_mlp(self.backbone) or not knows_classes) and self.settings.usual_smoothing:
            plan = replace(plan, label_smoothing=SMOOTHING_UNLESS_COPYING)
        return replace(plan, tasks={name: replace(task, teacher=teacher)})

    def prepare_method(self, training: bool) -> None:
        self.distillations = Teachers(self.multihead, self.progress)
        ((name, task),) = self.run_plan.tasks.items()
        if training and task.teacher:
            load = self.settings.distillation.loader(self.settings.allow_import, None, self.preprocess.size)
            self.distiller = self.distillations.add(name, task, task.teacher, load).distiller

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

    def log_likelihoods(self, images: Tensor) -> dict[str, Tensor]:
        """While it trains: by the teacher's layer, VID's log q(t | s) over each of these float images."""
        assert self._distillation
        distiller = self._distillation.distiller
        with evaluating(self.backbone), tapped(self.backbone, distiller.student_taps) as taps:
            student = Outputs(taps, self.backbone(self.standardise(images)), None)
            return distiller.log_likelihoods(self._distillation.teacher(images), student)

    def findings(self) -> dict[str, Any]:
        return {"distillation": self._distillation.findings(self.record.epochs)} if self._distillation else {}

    def identity(self) -> dict[str, Any]:
        if self._distillation is None:
            return super().identity()
        fingerprint, size, *losses = self._distillation.identity()
        return {**super().identity(), "teacher": [fingerprint, size], "losses": losses}

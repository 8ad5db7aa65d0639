"""Distillation: one task, learnt from labels and from a teacher."""

import logging
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from packlight.data.batches import Batch
from packlight.distill.distiller import SAME_CLASS_LOSSES, Distiller, Outputs, Pair, plan_terms
from packlight.errors import listing, require
from packlight.modules.classifier import Classifier
from packlight.modules.teacher import Teacher, load_teacher
from packlight.networks.classifier import as_floats
from packlight.networks.taps import Survey, tapped
from packlight.packnet.schedule import Phase
from packlight.report.text import table

log = logging.getLogger(__name__)

# Chosen on held-out training images: see docs/distillation.md.
SAME_CLASS_DEFAULT = {"vid": 10.0, "kd": 4.0}
TRANSFER_DEFAULT = {"vid": 30.0}


class VIDStudent(Classifier):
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
        require(temperature > 0, f"temperature must be above 0, not {temperature}.")
        require(min(dkd_beta, variance_lr_factor) >= 0, "dkd_beta and variance_lr_factor must be 0 or more.")
        require(
            teacher_size is None or teacher_size > 0, f"teacher_size must be 1 or more, not {teacher_size}."
        )
        self.teacher_name, self.teacher_task, self.teacher_size = teacher, teacher_task, teacher_size
        self.losses, self.temperature, self.dkd_beta = losses, temperature, dkd_beta
        self.pairs = None if pairs is None else [Pair(**p) if isinstance(p, dict) else p for p in pairs]
        self.variance_lr_factor, self.allow_import = variance_lr_factor, allow_import
        self.teacher: Teacher | None = None

    def prepare_method(self, training: bool) -> None:
        if not training:  # A student is scored without its teacher.
            return
        self.teacher = load_teacher(
            self.teacher_name, self.teacher_task, self.teacher_size, self.allow_import
        )
        (task,) = self.data.tasks.values()
        same_classes = self.teacher.match_classes(task.classes)
        losses = (
            (SAME_CLASS_DEFAULT if same_classes else TRANSFER_DEFAULT) if self.losses is None else self.losses
        )
        require(
            same_classes or not any(losses.get(name) for name in SAME_CLASS_LOSSES),
            "kd and dkd need a teacher that knows the student's classes by name, and this one lacks "
            f"{listing([name for name in task.classes if name not in self.teacher.classes], 3)}. Use vid_lp.",
        )
        teacher, logits = self.teacher.survey()
        student = Survey(self.backbone, self.blank_images(2), "student")
        terms = plan_terms(losses, self.pairs, teacher, student)
        self.task_weight = losses.get("task", 1.0)
        self.distiller = Distiller(
            terms, teacher, student, logits, self.features, self.temperature, self.dkd_beta
        )
        self.distiller.to(self.dtype)
        self.teacher.narrow_to(self.distiller.teacher_taps, any(term.teacher is None for term in terms))
        rows = [
            [
                t.loss,
                _described(teacher, t.teacher, "logits"),
                _described(student, t.student, "output"),
                f"{t.weight:g}",
            ]
            for t in terms
        ]
        log.info("%s\n", table(["loss", "teacher", "student", "weight"], rows))

    def trainable(self, phase: Phase) -> list[nn.Parameter]:
        return [*super().trainable(phase), *self.distiller.parameters()]

    def special_groups(self) -> list[dict[str, Any]]:
        # A mean over channels divides each alpha's gradient by their number, and the factor undoes that:
        # without it a variance hardly leaves its start. Weight decay would bias it.
        alphas = [part.variance.alpha for part in self.distiller.vid_parts().values()]
        return [
            {"params": [alpha], "lr_factor": self.variance_lr_factor * len(alpha), "weight_decay": 0.0}
            for alpha in alphas
        ]

    def on_fit_start(self) -> None:
        assert self.teacher is not None
        self.teacher.network.to(self.device)

    def on_train_start(self) -> None:
        # The same hooks and dict for every step, so that a compiled pass stays valid.
        self._hooks = ExitStack()
        self._taps = self._hooks.enter_context(tapped(self.backbone, self.distiller.student_taps))

    def on_train_end(self) -> None:
        self._hooks.close()

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        assert self.teacher is not None
        images = as_floats(batch.pixels)
        features = self.embed(images)
        logits = self.head(batch.task)(features)
        taught = self.teacher(images)
        distilled, terms = self.distiller(taught, Outputs(self._taps, features, logits), batch.labels)
        task = self.task_loss(logits, batch)
        return {"loss": self.task_weight * task + distilled, "task": task, **terms}

    def findings(self) -> dict[str, Any]:
        latest, variances = self.record.epochs[-1], self.distiller.vid_parts()
        terms = [
            {
                **term._asdict(),
                "value": latest[f"train_{term.name}"],
                "information": latest.get(f"train_information_{term.name}"),
                "variance": variances[term.name].variance().tolist() if term.name in variances else None,
            }
            for term in self.distiller.terms
        ]
        return {"distillation": {"teacher": self.teacher_name, "terms": terms}}

    def identity(self) -> dict[str, Any]:
        if self.teacher is None:
            return super().identity()
        terms = [term.name for term in self.distiller.terms]
        return {
            **super().identity(),
            "teacher": [self.teacher.fingerprint, self.teacher.size],
            "losses": terms,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self.teacher is None:
            state = checkpoint["state_dict"]
            for key in [key for key in state if key.startswith("distiller.")]:
                del state[key]


def _described(survey: Survey, layer: str | None, otherwise: str) -> str:
    return otherwise if layer is None else f"{layer} ({' x '.join(map(str, survey.shape(layer)))})"

"""What one task learns from one teacher: the settings, and the losses that they give."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, get_args

from torch import nn

from packlight.distill.distiller import SAME_CLASS_LOSSES, Distiller, Pair, plan_terms
from packlight.distill.mixing import Mix
from packlight.distill.terms import Means
from packlight.errors import PacklightError, listing, nearest, refuse_empty, require
from packlight.images.listing import composed
from packlight.inference.pack import open_pack
from packlight.networks.backbones import BackboneSpec, NameOrModule
from packlight.networks.taps import Survey
from packlight.report.text import table
from packlight.seeds import seeded
from packlight.training.defaults import (
    MLP_LOSSES,
    PAIRED_STAGES,
    TRANSFER_SHARE,
    Defaults,
)
from packlight.training.plan import TaskPlan, TeacherPlan
from packlight.training.teacher import (
    SELF,
    Teacher,
    load_teacher,
    names_a_pack,
    outside_teacher,
    rival_classes,
    teaching_task,
)


@dataclass(frozen=True)
class DistillationSettings:
    """A teacher for one task of a sequence, or for all.

    Args:
        teacher: As for VIDStudent, or self: the task's own network before pruning.
        task: The task that learns. Null is every task.
        teacher_task: Which task of the pack teaches. Null is its only one, or the one of the same name.
        teacher_size: The image side at which a pretrained teacher runs. Null is that of its weights.
        losses: The weight of each loss, as for VIDStudent.
        pairs: The layers to pair, as for VIDStudent.
        temperature: How much kd and dkd soften the logits.
        dkd_beta: The weight that dkd gives to the classes other than the label.
        variance_lr_factor: Scales how fast VID's variances learn.
        teacher_preprocess: The input of a teacher that is no pack, like {size: 32, mean: [...], std: [...]}.
        teacher_classes: The names of such a teacher's classes, in the order of its logits.
        mix: mixup or cutmix shows teacher and student the same mixed images. Null is none.
        features_until: The share of the epochs that have the losses on features, as for VIDStudent.
        mean_layers: The convolutions in VID's mean network.
    """

    teacher: NameOrModule
    task: str | None = None
    teacher_task: str | None = None
    teacher_size: int | None = None
    losses: dict[str, float] | None = None
    pairs: list[Pair] | None = None
    temperature: float = 4.0
    dkd_beta: float = 8.0
    variance_lr_factor: float = 1.0
    teacher_preprocess: dict[str, Any] | None = None
    teacher_classes: list[str] | None = None
    mix: Mix | None = None
    features_until: float | None = None
    mean_layers: int = 1

    @classmethod
    def of(cls, entry: "DistillationSettings | dict[str, Any]") -> "DistillationSettings":
        """Checked settings, from settings or a dict."""
        return (cls(**entry) if isinstance(entry, dict) else entry).checked()

    def checked(self) -> "DistillationSettings":
        """The same, with pairs that were given as dicts converted. Wrong numbers are refused."""
        refuse_empty("model.teachers", DistillationSettings, vars(self))
        require(self.temperature > 0, f"temperature must be above 0, not {self.temperature}.")
        require(
            min(self.dkd_beta, self.variance_lr_factor) >= 0,
            "dkd_beta and variance_lr_factor must be 0 or more.",
        )
        require(
            self.teacher_size is None or self.teacher_size > 0,
            f"teacher_size must be 1 or more, not {self.teacher_size}.",
        )
        until = self.features_until
        require(until is None or 0 < until <= 1, f"features_until must be above 0 and up to 1, not {until}.")
        require(self.mean_layers >= 1, f"mean_layers must be 1 or more, not {self.mean_layers}.")
        given, classes = self.teacher_preprocess or {}, self.teacher_classes or []
        unknown, size = given.keys() - {"size", "mean", "std"}, given.get("size", 1)
        require(not unknown, f"teacher_preprocess takes size, mean and std, not {listing(sorted(unknown))}.")
        require(
            isinstance(size, int) and size > 0, f"the teacher's size is a number of pixels, not {size!r}."
        )
        require(
            not (self.teacher_size and "size" in given),
            "give the teacher's size once, and not in teacher_size too.",
        )
        require(len(set(classes)) == len(classes), "teacher_classes names a class twice.")
        require(
            self.mix in (None, *get_args(Mix)), f"mix is one of {listing(get_args(Mix))}, not {self.mix!r}."
        )
        require(
            not (given or classes)
            or not (self.teacher == SELF or names_a_pack(self.teacher) or self.teacher_task),
            "a pack knows its own input and classes, so leave out teacher_preprocess and teacher_classes.",
        )
        return replace(
            self, pairs=self.pairs and [Pair(**p) if isinstance(p, dict) else p for p in self.pairs]
        )

    @property
    def name(self) -> str:
        return self.teacher if isinstance(self.teacher, str) else BackboneSpec.of(self.teacher, {}).name

    def planned(
        self, defaults: Defaults, task: TaskPlan, knows_classes: bool, optimizer: str, student: nn.Module
    ) -> TeacherPlan:
        """With the defaults for such a teacher and such a student, and for the optimiser that trains it."""
        can_copy = knows_classes and not is_mlp(student)
        usual = (
            defaults.same_class_losses if knows_classes or self.teacher_classes else defaults.transfer_losses
        )
        # No names show whether a pack's task has learnt another target's labels. It is taken to have.
        is_of_a_pack = self.teacher == SELF or names_a_pack(self.teacher)
        knows_task = knows_classes or (is_of_a_pack and not task.as_target().competes)
        return TeacherPlan(
            name=self.name,
            knows_classes=knows_classes,
            losses=(MLP_LOSSES if is_mlp(student) else usual) if self.losses is None else self.losses,
            mix=self.mix or (defaults.mix if can_copy else "none"),
            temperature=self.temperature,
            dkd_beta=self.dkd_beta,
            variance_lr_factor=self.variance_lr_factor,
            variance_rate=defaults.variance_rate if optimizer == defaults.optimizer else 0.0,
            stages=PAIRED_STAGES,
            features_until=self.features_until or (1.0 if knows_task else TRANSFER_SHARE),
            mean_layers=self.mean_layers,
            standardises=True,
            pairs=None if self.pairs is None else list(map(asdict, self.pairs)),
        )

    def knows(self, task: TaskPlan, learner: str | None, stored: TaskPlan | None) -> bool:
        """Whether the teacher has all these classes. A `stored` plan spares opening its pack."""
        if stored:
            return bool(stored.teacher and stored.teacher.knows_classes)
        classes = task.classes
        if not task.as_target().competes:
            return False
        if isinstance(self.teacher, str) and names_a_pack(self.teacher):
            pack = open_pack(self.teacher)
            return set(classes) <= set(
                rival_classes(pack.task(teaching_task(pack, self.teacher_task, learner)))
            )
        return self.teacher == SELF or set(classes) <= {
            composed(str(one)) for one in self.teacher_classes or ()
        }

    def loader(self, allow_import: bool, learner: str | None, student_size: int) -> Callable[[], Teacher]:
        """What reads this teacher from its pack, or builds it."""
        if self.teacher_preprocess or self.teacher_classes:
            size = {"size": self.teacher_size} if self.teacher_size else {}
            given = size | (self.teacher_preprocess or {})
            return partial(outside_teacher, self.teacher, given, self.teacher_classes, student_size)
        own = (self.teacher, self.teacher_task, self.teacher_size)
        return partial(load_teacher, *own, allow_import, learner, student_size)


def is_mlp(network: nn.Module) -> bool:
    return not any(isinstance(layer, nn.Conv2d) for layer in network.modules())


def settings_by_task(
    entries: list[DistillationSettings], tasks: list[str]
) -> dict[str, DistillationSettings]:
    """The last entry that applies to each task, in the order of the tasks."""
    chosen: dict[str, DistillationSettings] = {}
    for entry in entries:
        if entry.task is not None and entry.task not in tasks:
            raise PacklightError(f"teachers: no task is {entry.task!r}. {nearest(entry.task, tasks)}")
        chosen |= dict.fromkeys(tasks if entry.task is None else [entry.task], entry)
    return {task: chosen[task] for task in tasks if task in chosen}


class Distillation:
    """Checks a teacher against its student at once, but holds it in memory only while it teaches."""

    def __init__(
        self,
        plan: TeacherPlan,
        load: Callable[[], Teacher],
        classes: list[str],
        student: Survey,
        features: int,
    ) -> None:
        self.plan, self._load, self._classes = plan, load, classes
        self._teacher: Teacher | None = None
        teacher = load()
        # The unpruned network is not there yet, and this one only has its shape.
        self._checked = None if plan.name == SELF else teacher
        require(
            teacher.match_classes(classes) or not any(plan.losses.get(name) for name in SAME_CLASS_LOSSES),
            "kd and dkd need a teacher that knows the student's classes by name, and this one lacks "
            f"{listing([name for name in classes if name not in teacher.classes], 3)}. Use vid_lp.",
        )
        survey, logits = teacher.survey()
        pairs = plan.stages if plan.pairs is None else [Pair(**pair) for pair in plan.pairs]
        terms, softening = plan_terms(plan.losses, pairs, survey, student), (plan.temperature, plan.dkd_beta)
        means = Means(plan.mean_layers, plan.standardises, plan.narrow_means)
        self.distiller = Distiller(terms, survey, student, logits, features, *softening, means)
        self.task_weight = plan.losses.get("task", 1.0)
        self.fingerprint, self.size = teacher.fingerprint, teacher.size
        rows = [
            [
                t.loss,
                _layer(survey, t.teacher, "logits"),
                _layer(student, t.student, "output"),
                f"{t.weight:g}",
            ]
            for t in terms
        ]
        self.overview = table(["loss", "teacher", "student", "weight"], rows)

    @property
    def teacher(self) -> Teacher:
        """The teacher, narrowed to what the terms need. The first use after `unload` loads it."""
        if self._teacher is None:
            with seeded("teacher"):  # A resumed run loads at another moment, and must draw the same numbers.
                teacher, self._checked = self._checked or self._load(), None
            require(
                teacher.fingerprint == self.fingerprint,
                f"the teacher {self.plan.name} has changed during the run. Put it back, and resume.",
            )
            teacher.match_classes(self._classes)
            terms = self.distiller.terms
            teacher.narrow_to(self.distiller.teacher_taps, any(term.teacher is None for term in terms))
            self._teacher = teacher
        return self._teacher

    def unload(self) -> None:
        self._teacher = self._checked = None

    def identity(self) -> list[Any]:
        """What must stay the same when a run is resumed."""
        mixing = [] if self.plan.mix == "none" else [self.plan.mix]
        return [self.fingerprint, self.size, *(term.name for term in self.distiller.terms), *mixing]

    def variance_groups(self) -> list[dict[str, Any]]:
        """An optimiser group for each learnt variance."""
        # A mean over channels divides each alpha's gradient by their number, and the factor undoes that:
        # without it SGD hardly moves a variance from its start. Weight decay would bias it.
        factor, rate = self.plan.variance_lr_factor, self.plan.variance_rate
        alphas = {
            f"variance_{name}": part.variance.alpha for name, part in self.distiller.vid_parts().items()
        }
        return [
            {"name": name, "params": [alpha], "lr_factor": factor * (rate or len(alpha)), "weight_decay": 0.0}
            for name, alpha in alphas.items()
        ]

    def findings(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """The teacher and each term, with its latest values in these rows of the metrics."""
        latest = {key: value for row in rows for key, value in row.items()}
        variances = self.distiller.vid_parts()
        terms = [
            {
                **term._asdict(),
                "value": latest[f"train_{term.name}"],
                "information": latest.get(f"train_information_{term.name}"),
                "variance": variances[term.name].variance().tolist() if term.name in variances else None,
            }
            for term in self.distiller.terms
        ]
        return {"teacher": self.plan.name, "terms": terms}


def _layer(survey: Survey, layer: str | None, otherwise: str) -> str:
    return otherwise if layer is None else f"{layer} ({' x '.join(map(str, survey.shape(layer)))})"

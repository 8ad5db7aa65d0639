"""A run's plan: all that decides how it trains, as plain data. It is printed, stored and resumed from."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from packlight.data.datamodule import TaskInfo
from packlight.data.splitting import Apart
from packlight.distill.mixing import Mix
from packlight.networks.classifier import Preprocess
from packlight.targets import USUAL
from packlight.training.schedule import Phase

ADAM = "torch.optim.Adam"


@dataclass(frozen=True, kw_only=True)
class TeacherPlan:
    """What a task learns from its teacher. Without `pairs`, the ends of the last `stages` are paired."""

    name: str
    knows_classes: bool
    losses: dict[str, float]
    mix: Mix
    temperature: float
    dkd_beta: float
    variance_lr_factor: float
    variance_rate: float  # Of VID's variances, over the phase's rate. 0 is their number of channels.
    stages: int = 2
    features_until: float = 1.0
    mean_layers: int = 3
    standardises: bool = False  # Whether VID predicts each of the teacher's channels with variance 1.
    narrow_means: bool = False
    at_own_size: bool = True  # Whether images are decoded at its size, or the student's are enlarged.
    pairs: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class TaskPlan(TaskInfo):
    """A task's input, and what it learns beside its head and any weights of its own."""

    adapter: str = "none"  # Or gains, or beside them mask or lowrank.
    rank: int | None = None
    fits_head: bool = False
    shares_norm: bool = False  # Whether it must leave all that is not a prunable weight as it is.
    teacher: TeacherPlan | None = None


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The fields are named like the settings that they come from. `to_dict` leaves out any that is None."""

    method: str
    backbone: dict[str, Any]
    pretrained: bool
    base: bool = False
    sharing: str  # In words, how the tasks share the backbone, and why.
    seed: int
    preprocess: Preprocess  # The backbone's own. Each task has its own way to fill that input.
    holds_out_by_content: bool = True
    holds_out_groups: bool = False
    frozen: list[str]  # The keys of the backbone's tensors that never change.
    label_smoothing: float
    clip_norm: float
    patience: int | None = None
    recalibrate: bool | None = None  # None leaves it to the length of each phase.
    statistics: bool
    channels_last: bool
    compile: bool
    cuda_graphs: bool
    frozen_statistics: bool = False
    norm: str | None = None
    prune_steps: int | None = None
    prune_by: str | None = None
    pretrained_task: dict[str, Any] | None = None  # Its name, `prune_ratio` and any folder of `images`.
    accuracy_budget: float | None = None
    update: list[str] = field(default_factory=list)
    probe_step: float | None = None  # A base whose gains cannot stand a step of this size is sensitive.
    probed: list[str] = field(default_factory=list)  # The groups whose rates then shrink.
    tasks: dict[str, TaskPlan]
    phases: list[Phase]

    @property
    def apart(self) -> Apart:
        return self.holds_out_by_content, self.holds_out_groups

    def to_dict(self) -> dict[str, Any]:
        tasks = {
            name: {**asdict(task), "preprocess": task.preprocess.to_dict()}
            | ({"target": None} if task.target == USUAL else {})
            for name, task in self.tasks.items()
        }
        nested = {
            "preprocess": self.preprocess.to_dict(),
            "tasks": tasks,
            "phases": [*map(_phase_dict, self.phases)],
        }
        return _plain(vars(self) | nested)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Plan":
        nested: dict[str, Any] = {
            "preprocess": Preprocess.from_dict(fields["preprocess"]),
            "tasks": {name: _task(task) for name, task in fields["tasks"].items()},
            "phases": list(map(_phase, fields["phases"])),
        }
        return cls(**fields | nested)


def _phase_dict(phase: Phase) -> dict[str, Any]:
    own = asdict(phase)
    main = {"optimizer": own.pop("optimizer"), "lr": own.pop("lr"), "args": own.pop("optimizer_args")}
    adam = {name: {"optimizer": ADAM, "lr": rate, "args": {}} for name, rate in own.pop("adam_rates").items()}
    own["prune_ratio"], group = own.pop("prune"), own.pop("group")
    return {**own, "groups": {group: main, **adam}}


def _phase(fields: dict[str, Any]) -> Phase:
    own = dict(fields)
    (group, main), *adam = own.pop("groups").items()
    own |= {"prune": own.pop("prune_ratio"), "together": tuple(own["together"]), "group": group}
    rates = {name: one["lr"] for name, one in adam}
    return Phase(
        **own, optimizer=main["optimizer"], lr=main["lr"], optimizer_args=main["args"], adam_rates=rates
    )


def _task(fields: dict[str, Any]) -> TaskPlan:
    teacher = TeacherPlan(**fields["teacher"]) if "teacher" in fields else None
    return replace(TaskPlan(**fields), preprocess=Preprocess.from_dict(fields["preprocess"]), teacher=teacher)


def _plain(value: Any, is_users: bool = False) -> Any:
    """As JSON would give it back. Only within a user's own `args` may None mean something."""
    if isinstance(value, dict):
        kept = {key: inner for key, inner in value.items() if inner is not None or is_users}
        return {key: _plain(inner, is_users or key == "args") for key, inner in kept.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner, is_users) for inner in value]
    return value.item() if hasattr(value, "item") else value  # NumPy's numbers would not load safely.

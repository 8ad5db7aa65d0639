"""What a method may replace, and what it has to work with."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn

from packlight.data.batches import Batch
from packlight.data.datamodule import TaskData, TaskInfo
from packlight.data.recognising import data_entries
from packlight.errors import require
from packlight.networks.backbones import Backbone, BackboneSpec, build_backbone
from packlight.networks.classifier import Pool, Preprocess, Standardise, as_floats, classifier
from packlight.networks.state import State, snapshot, state_of
from packlight.pack.ledger import whole_pack
from packlight.pack.records import FITTED, Contents, TaskRecord
from packlight.results import run_files
from packlight.results.record import Record
from packlight.targets import Target
from packlight.training.arguments import Arguments
from packlight.training.callbacks.describing import TaskStatistics
from packlight.training.callbacks.statistics import Recalibration
from packlight.training.defaults import PRETRAINED_SCALE
from packlight.training.journal import Journal
from packlight.training.multihead import Multihead
from packlight.training.part import Part, Shown, Step
from packlight.training.plan import Plan
from packlight.training.schedule import Phase, Progress
from packlight.training.scoring import Network, Scorer
from packlight.training.settings import Context, Settings, resolve_settings


class Method(LightningModule):
    """The defaults are plain training, task after task. `TaskModule` calls these, in this order at first."""

    seals_tasks = False  # Whether a finished task can never change.
    describes_tasks = False  # Whether each task gets statistics. They hold only if it never changes.
    keeps_best = False  # Whether to write best.ckpt.
    suits_mixed_precision = True  # Whether the command line may choose it unasked.

    arguments: Arguments
    # There from `build` on:
    settings: Settings
    data: TaskData
    # From `plan` on:
    tasks: dict[str, TaskInfo]
    spec: BackboneSpec
    preprocess: Preprocess
    features: int
    standardise: Standardise
    backbone: nn.Module
    pool: Pool
    multihead: Multihead
    # From `prepare_method` on:
    heads: nn.ModuleList
    run_plan: Plan  # Training reads this, and no setting.
    progress: Progress
    record: Record
    scorer: Scorer
    fitted: dict[str, State]  # What the targets of finished tasks have found.
    task_statistics: TaskStatistics
    # From `method_callbacks` on:
    recalibration: Recalibration
    _pass: Callable[[Tensor], Any]
    # After it:
    parts: list[Part]
    journal: Journal | None = None  # Where a method has one, checkpoints leave finished tasks to it.

    # Getting ready.

    def resolve(self, context: Context) -> Settings:
        """The settings of the run. This is the only place that reads `arguments`."""
        return resolve_settings(self.arguments, context)

    def build(self, training: bool) -> tuple[Backbone, Preprocess]:
        """The backbone as the run starts from it, and the input that it takes."""
        spec, preprocess = self.settings.backbone, self.settings.preprocess
        return build_backbone(spec, preprocess.size, self.settings.pretrained and training), preprocess

    def check_target(self, task: str, target: Target) -> None:
        """Refuse a task whose target this method cannot serve."""
        require(
            target.learns,
            f"task {task!r} has the target {target.name}, which trains nothing. It needs PackNetTask on a "
            "base: a pretrained backbone, with no settings for pruning.",
        )

    def plan(self) -> list[Phase]:
        """The phases of the run, in order."""
        tasks, lr_scale = self.settings.tasks, PRETRAINED_SCALE if self.settings.pretrained else 1.0
        return [self.settings.recipe.phase(tasks, task, "train", lr_scale) for task in tasks]

    def complete_plan(self, plan: Plan, stored: Plan | None) -> Plan:
        """The plan with the method's own part. A `stored` plan spares reading any teacher."""
        return plan

    def prepare_method(self, training: bool) -> None:
        """Build and check whatever else the method needs."""

    def running_backbone(self) -> nn.Module:
        """The backbone as the task in training runs it."""
        return self.backbone

    def method_callbacks(self) -> list[Callback]:
        """The method's own callbacks. Those that are a `Part` also feed the defaults below."""
        return []

    def unused_settings(self) -> dict[str, str]:
        """The settings that can have no effect on this run, each with the reason."""
        unused, phases = {}, self.progress.schedule.phases
        if all(phase.schedule != "step" for phase in phases):
            unused["step_epochs"] = "no phase has the step schedule"
        if self.settings.steps:
            unused["epochs"] = "steps sets the length"
            if all(phase.whole_passes for phase in phases):
                unused["steps"] = "overrides give every phase its epochs"
        if not self.describes_tasks:
            unused["statistics"] = f"{type(self).__name__} stores none. `packlight calibrate` adds them"
        retrained = {task for phase in phases if phase.name == "retrain" for task in (None, phase.task)}
        if any(o.phase == "retrain" and o.task not in retrained for o in self.settings.recipe.overrides):
            unused["overrides of the retrain phase"] = "there is no such phase"
        return unused

    # Training.

    def trainable(self, phase: Phase) -> list[nn.Parameter]:
        """The parameters that this phase's optimiser gets. Frozen ones among them get no gradient."""
        added = (parameter for part in self.parts for parameter in part.trainable(phase))
        return [*self.backbone.parameters(), *self.head(phase.task).parameters(), *added]

    def closed_weights(self) -> list[Tensor]:
        """The weights that earlier tasks own entirely, and that so need no gradient."""
        return []

    def special_groups(self) -> list[dict[str, Any]]:
        """Optimiser groups for some of those parameters. A group's `lr_factor` scales its learning rate."""
        return [group for part in self.parts for group in part.special_groups()]

    def adam_groups(self) -> list[dict[str, Any]]:
        """Groups that Adam trains at their `own_lr`, whatever the phase's optimiser and rate."""
        return []

    def norm_is_frozen(self, task: str) -> bool:
        """Whether this task must leave the running statistics as they are."""
        return False

    def is_settled(self, phase: Phase, done: float) -> bool:
        """Whether `patience` may end this phase when that share of it is done."""
        return True

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        """The loss under "loss", and anything else to log."""
        if self.phase.name == "fit":
            return {
                "loss": torch.cat([one.flatten()[:0] for one in self.head(batch.task).parameters()]).sum()
            }
        adding = [part for part in self.parts if part.adds_loss()]
        if not adding:
            return {"loss": self.task_loss(self(as_floats(batch.pixels), batch.task), batch)}
        shown = next(filter(None, (part.shown(batch) for part in adding)), None)
        images, labels, for_teacher = shown or Shown(as_floats(batch.pixels), [(batch.labels, 1.0)])
        features = self.embed(images)
        step = Step(images, batch.labels, features, self.head(batch.task)(features), for_teacher)
        added, logits = [part.added_loss(step) for part in adding], step.logits[: len(batch.labels)]
        first, *more = (share * self.task_loss(logits, batch._replace(labels=own)) for own, share in labels)
        loss = task = sum(more, first)
        for one in added:
            loss = one.task_weight * loss
        logged = {name: value for one in added for name, value in one.logged.items()}
        return {"loss": sum((one.value for one in added), loss), "task": task, **logged}

    # What the run leaves.

    def network(self, task: str) -> Network:
        """What evaluates a task: images to logits."""
        return classifier(self.standardise, self.running_backbone(), self.head(task))

    def contents(self, task: str) -> Contents:
        """The pack that holds a finished task. Here that is all of them, on the backbone as it is now."""
        records = [self.packed_task(name) for name in self.finished_tasks()]
        return whole_pack(self.spec, self.backbone, records, self.multihead.frozen)

    def unsealed(self, task: str) -> Contents:
        """A pack that holds a task which is just ending, to take its statistics from."""
        return self.contents(task)

    def pack_file(self, task: str) -> str:
        """Where that pack goes, within the run's folder."""
        return run_files.PACK

    def epoch_metrics(self) -> dict[str, float]:
        """Columns of metrics.csv beside the terms of the loss."""
        return dict(self.scorer.means)

    def findings(self) -> dict[str, Any]:
        """Entries of results.json that are the method's own."""
        return {}

    def recorded_settings(self, task: str) -> dict[str, Any]:
        """What a task records of its training. Tasks that are added to its pack follow some of it."""
        images = data_entries(self.data.tasks[task].splits, self.data.choices(task))
        return {"pretrained": self.run_plan.pretrained, **images}

    def identity(self) -> dict[str, Any]:
        """What a checkpoint and a config must agree on, beside the plan."""
        return {"backbone": self.spec.to_dict(), "precision": str(self.dtype)}

    # To work with.

    @property
    def phase(self) -> Phase:
        """The phase that was entered last."""
        return self.progress.phase

    def finished_tasks(self) -> list[str]:
        return self.progress.finished_tasks()

    def changed_by(self, phase: Phase) -> list[Tensor]:
        """All tensors that a phase changes."""
        return [*self.trainable(phase), *self.backbone.buffers()]

    def head(self, task: str) -> nn.Module:
        return self.multihead.heads[task]

    def embed(self, images: Tensor) -> Tensor:
        """The features of float RGB images in [0, 1], as the task in training sees them."""
        return self.pool(self._pass(images))

    def task_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        return self.target(batch.task).loss(logits.float(), batch.labels, self.run_plan.label_smoothing)

    def target(self, task: str) -> Target:
        """With what it has stored, once the task is finished."""
        return self.tasks[task].as_target(self.fitted.get(task))

    def packed_task(self, name: str) -> TaskRecord:
        """A task's record with its head as it is now, and no adapter or seal."""
        task, target = self.tasks[name], self.target(name)
        head = target.packed(snapshot(state_of(self.head(name))))
        parts = self.task_statistics.parts_of(name) | ({FITTED: target.stored} if target.stored else {})
        return TaskRecord(name, task.classes, task.preprocess, head, parts, target=task.target)

"""Plans a run, and builds a method's layers and parts from the plan, before any hook of Lightning's."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch import nn

from packlight.data.datamodule import TaskData, TaskInfo
from packlight.data.tasks import Selection
from packlight.networks.backbones import Backbone
from packlight.networks.classifier import Pool, Standardise
from packlight.networks.compiling import TrainingPass
from packlight.norm import freeze_statistics
from packlight.results.record import Record
from packlight.seeds import seeded
from packlight.training.arguments import plain_values
from packlight.training.callbacks.describing import TaskStatistics
from packlight.training.callbacks.gradients import GradientSelection
from packlight.training.callbacks.head_fitting import HeadFitting
from packlight.training.callbacks.layout import MemoryLayout
from packlight.training.callbacks.patience import Patience
from packlight.training.callbacks.statistics import Recalibration
from packlight.training.checkpoint import Stored
from packlight.training.method import Method
from packlight.training.multihead import Multihead
from packlight.training.part import Part
from packlight.training.permission import check_stored_code
from packlight.training.plan import Plan
from packlight.training.planning import make_plan, new_task_input, task_input, usual_input, with_steps
from packlight.training.resuming import amended, mismatch
from packlight.training.schedule import Progress, Schedule
from packlight.training.scoring import Scorer
from packlight.training.settings import Context

log = logging.getLogger(__name__)
# A checkpoint's own values of these are never used. `identity` compares what they give.
_NEVER_STORED = ("backbone", "backbone_args", "pack", "allow_import")


class Assembly(Method):
    """Calls the hooks of `Method` that get a run ready."""

    _stored: Stored | None = None
    _built_for: str | None = None  # "training", or "scoring", which needs no teacher.
    _built_layers: frozenset[str] = frozenset()

    def plan_run(self, trainer: Trainer | None, data: TaskData | None, training: bool) -> Plan:
        """The run's plan: a new one, or that of the checkpoint which is expected. It builds the backbone.

        Without `data`, there must be such a checkpoint, whose tasks are taken as they are.
        """
        stored = self._stored
        selected = (
            []
            if data is None
            else data.select(stored.plan.apart, stored.plan.tasks)
            if stored
            else data.select()
        )
        context = _context(trainer, data, selected, stored)
        built = self._build_network(context, training)
        if stored is None:
            assert data
            tasks = {
                task.name: new_task_input(task, data, self.settings, self.preprocess, built)
                for task in selected
            }
            return with_steps(self._planned(tasks, training), context)
        tasks = self._resumed_tasks(stored.plan, data, selected, built) if data else dict(stored.plan.tasks)
        plan = self._followed(stored, context, tasks)
        own = {name: replace(task, **_as_info(tasks[name])) for name, task in plan.tasks.items()}
        return with_steps(replace(plan, seed=context.seed, tasks=own), context) if data else plan

    def _build_network(self, context: Context, training: bool) -> Backbone:
        self.settings = self.resolve(context)
        with seeded(context.seed, "backbone"):
            built, self.preprocess = self.build(training)
        self.spec, self.backbone, self.features = built.spec, built.network, built.features
        self.standardise, self.pool = Standardise(self.preprocess.mean, self.preprocess.std), Pool()
        stored = context.stored
        frozen = frozenset(stored.plan.frozen) if stored else self.settings.frozen_in(self.backbone)
        self.multihead = Multihead(self.standardise, self.backbone, {}, self.preprocess.size, frozen)
        self.backbone.requires_grad_().train()
        for tensor in self.multihead.frozen_tensors():
            tensor.requires_grad_(False)
        for layer in self.multihead.frozen_norms():
            freeze_statistics(layer)
        return built

    def _planned(self, tasks: dict[str, TaskInfo], training: bool) -> Plan:
        self.tasks, frozen = (
            {name: TaskInfo(**_as_info(task)) for name, task in tasks.items()},
            self.multihead.frozen,
        )
        for name, task in tasks.items():
            self.check_target(name, task.as_target())
        plan = make_plan(type(self).__name__, self.settings, self.preprocess, frozen, self.tasks, self.plan())
        return self.complete_plan(plan, self._stored.plan if self._stored else None if training else plan)

    def _resumed_tasks(
        self, plan: Plan, data: TaskData, selected: list[Selection], built: Backbone
    ) -> dict[str, TaskInfo]:
        """The stored tasks, with the data's own batch size and augmentation. It may change nothing else."""
        if [task.name for task in selected] != list(plan.tasks):
            raise mismatch("tasks", list(plan.tasks), [task.name for task in selected])
        if self.preprocess.size != plan.preprocess.size:
            raise mismatch("image size", plan.preprocess.size, self.preprocess.size)
        tasks = {}
        for task, before in zip(selected, plan.tasks.values(), strict=True):
            size = before.batch_size or usual_input(task, self.settings, self.preprocess).batch_size
            now = tasks[task.name] = task_input(task, data, replace(before, batch_size=size), built)
            if now.target != before.target:
                raise mismatch("target", before.target, now.target)
            if now.classes != before.classes:
                raise mismatch("classes", before.classes, now.classes)
            if now.preprocess != before.preprocess:
                raise mismatch("preprocessing", before.preprocess, now.preprocess)
        return tasks

    def _followed(self, stored: Stored, context: Context, tasks: dict[str, TaskInfo]) -> Plan:
        """The stored plan, with whatever the user's arguments change in it."""
        plan, given = stored.plan, plain_values(self.hparams)
        if plan.method != type(self).__name__:
            raise mismatch("class_path", plan.method, type(self).__name__)
        earlier = {k: v for k, v in stored.arguments.items() if k in self.hparams and k not in _NEVER_STORED}
        named: list[Any] = [{"optimizer": phase.optimizer} for phase in plan.phases]
        named += [{key: earlier.get(key) for key in ("optimizer", "overrides")}]
        named += [{"prune_by": one} for one in (plan.prune_by, earlier.get("prune_by"))]
        check_stored_code(named, given, self.hparams.get("allow_import"))
        if not plan.phases:  # An early checkpoint of a method that is not packlight's own has none.
            plan = replace(plan, phases=self._planned(tasks, False).phases)
        if all(key in given and given[key] == value for key, value in earlier.items()):
            return plan
        twin = type(self)(**{**self.hparams, **earlier})
        twin._stored = stored
        twin._build_network(context, False)
        return amended(plan, twin._planned(tasks, False), self._planned(tasks, False))

    def _assemble(
        self,
        trainer: Trainer | None,
        data: TaskData | None,
        training: bool,
        convert: Callable[[nn.Module], object],
    ) -> None:
        for name in self._built_layers:
            delattr(self, name)
        self._built_for, self._built_layers, self.journal, before = (
            None,
            frozenset(),
            None,
            set(self._modules),
        )
        plan = self.run_plan = self.plan_run(trainer, data, training)
        self.tasks, self.record, self.fitted = dict(plan.tasks), Record(), {}
        for name, task in plan.tasks.items():
            with seeded(plan.seed, "head", name):  # It is the same whichever tasks surround it.
                self.multihead.heads[name] = task.as_target().head(self.features)
        self.heads = nn.ModuleList(self.multihead.heads.values())
        self.progress = Progress(Schedule(plan.phases), plan.seed)
        self.scorer, self.task_statistics = (
            Scorer(self.network, self.target, self),
            TaskStatistics(self.unsealed),
        )
        # Lightning would convert only after loading a checkpoint, and so round float64 weights to float32.
        convert(self)
        with seeded(plan.seed, "method"):
            self.prepare_method(training)
        self._add_parts()
        # DDP would send these before every step. `share_buffers` does when they are needed.
        self._ddp_params_and_buffers_to_ignore = list(dict(self.named_buffers(remove_duplicate=False)))
        self._built_for, self._built_layers = (
            "training" if training else "scoring",
            frozenset(self._modules) - before,
        )
        for name, reason in self.unused_settings().items() if training else ():
            if name.partition(" ")[0] in self.settings.spelled_out:
                log.warning("Ignoring model.%s, because %s.", name, reason)

    def _add_parts(self) -> None:
        plan, running = self.run_plan, self.running_backbone()
        self._pass = training_pass = TrainingPass(self.standardise, running, plan.compile, plan.cuda_graphs)
        self.recalibration = Recalibration(self.multihead, running, plan.recalibrate, self.norm_is_frozen)
        self._gradients = GradientSelection(self.parameters, self._with_gradients, self.multihead, running)
        described = [self.task_statistics] if plan.statistics and self.describes_tasks else []
        refits = bool(plan.base and self.spec.stages)
        fitting = (self.multihead, running, self.progress, plan.tasks, refits, self.fitted)
        own = [
            *described,
            *self.method_callbacks(),
            HeadFitting(*fitting, keeps_all=not self.describes_tasks),
        ]
        layout = MemoryLayout(plan.channels_last, self.progress, self.parameters, training_pass)
        self._own_callbacks: list[Callback] = [layout, *own]
        watched = (self.progress, self.record, self.scorer, self.changed_by, self.is_settled)
        self._patience = [Patience(plan.patience, plan.tasks, *watched)] if plan.patience else []
        self.parts = [one for one in (*self._own_callbacks, *self._patience) if isinstance(one, Part)]

    def _with_gradients(self) -> list[nn.Parameter]:
        closed = set(map(id, self.closed_weights()))
        return [parameter for parameter in self.trainable(self.phase) if id(parameter) not in closed]


def _context(
    trainer: Any, data: TaskData | None, selected: list[Selection], stored: Stored | None
) -> Context:
    if data is None:
        assert stored
        return Context(
            stored.plan.seed, {name: task.classes for name, task in stored.plan.tasks.items()}, stored=stored
        )
    return Context(
        int(os.environ.get("PL_GLOBAL_SEED", 0)),
        {task.name: task.classes for task in selected},
        data.arguments["image_size"],
        all(task.splits.holds_out for task in selected),
        stored,
        trainer.world_size,
        trainer.accumulate_grad_batches,
        trainer.limit_train_batches,
    )


def _as_info(task: TaskInfo) -> dict[str, Any]:
    return {name: getattr(task, name) for name in TaskInfo.__dataclass_fields__}

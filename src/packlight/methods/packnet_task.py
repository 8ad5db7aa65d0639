"""PackNet: many tasks in one backbone, on a base or shared out. What the two ways have in common is here."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import Callback
from torch import Tensor, nn

from packlight.adapters import Adapter, LowRank, Mask
from packlight.errors import naming, require
from packlight.inference.pack import Pack
from packlight.methods import on_base, shared_out
from packlight.methods.published_first import pruned_first_task, with_pretrained_task
from packlight.methods.sequence import SequenceModule
from packlight.networks.stages import before_first_stage
from packlight.networks.state import State, evaluating, state_of
from packlight.pack.editing import without
from packlight.pack.ledger import Ledger
from packlight.pack.records import Contents
from packlight.packnet.criteria import ACTIVATION, MAGNITUDE, own_criterion
from packlight.packnet.ownership import other_parameters, prunable_weights
from packlight.results.settings import PRUNING
from packlight.seeds import seeded, seeded_everywhere
from packlight.targets import Target
from packlight.training.adapter_choice import default_rank
from packlight.training.callbacks.describing import ScoresWithoutTask
from packlight.training.callbacks.packing import NormFreezing, Ownership
from packlight.training.callbacks.teachers import Teachers, UnprunedNetwork
from packlight.training.callbacks.updating import ScoresBeforeUpdate
from packlight.training.plan import Plan, TaskPlan, TeacherPlan
from packlight.training.schedule import Phase
from packlight.training.scoring import Network
from packlight.training.sequence_settings import PackNetSettings, resolve_packnet
from packlight.training.settings import Context
from packlight.training.teacher import SELF

_OF_STEPS = ["epochs", "steps", "patience", "lr", "optimizer", "optimizer_args", "schedule", "overrides"]
_OF_STEPS += ["label_smoothing", "clip_norm", "adapter", "masks", "norm_lr"]


class PackNetTask(SequenceModule):
    """Packs a sequence of tasks into one backbone. No task changes once it is finished."""

    seals_tasks = describes_tasks = True
    settings: PackNetSettings

    def resolve(self, context: Context) -> PackNetSettings:
        given = self.arguments
        if given.pretrained_task:
            return with_pretrained_task(given, context)
        return resolve_packnet(given, self.open_origin(given.pack, context, given.update or ()), context)

    def check_target(self, task: str, target: Target) -> None:
        require(
            target.learns or task not in self.settings.teachers,
            f"task {task!r} trains nothing, so no teacher can teach it. Give each teacher its `task`.",
        )
        if not self.settings.base:
            super().check_target(task, target)

    def plan(self) -> list[Phase]:
        require(
            prunable_weights(self.backbone),
            f"backbone {self.spec.name!r} has no convolution or linear layer to prune.",
        )
        free = [weight.numel() for weight in prunable_weights(self.backbone, self.multihead.frozen).values()]
        return (
            on_base.plan(self.settings, self.tasks)
            if self.settings.base
            else shared_out.plan(self.settings, free)
        )

    def complete_plan(self, plan: Plan, stored: Plan | None) -> Plan:
        settings, plan = self.settings, super().complete_plan(plan, stored)
        rank, weights = settings.rank, prunable_weights(self.backbone, self.multihead.frozen)
        if settings.adapter == "lowrank":
            rank = rank or default_rank(state_of(self.backbone), weights, self.features, self._unadapted())
        adapter = "none" if (settings.adapter, settings.norm) == ("gains", "frozen") else settings.adapter
        tasks, last = dict[str, TaskPlan](), {phase.task: phase for phase in plan.phases}
        for name, task in plan.tasks.items():
            teacher = None
            if entry := settings.teachers.get(name):
                with naming(f"the teacher of task {name!r}"):
                    knows_classes = entry.knows(task, name, stored.tasks[name] if stored else None)
                teacher = entry.planned(
                    settings.defaults, task, knows_classes, last[name].optimizer, self.backbone
                )
            own: dict[str, Any] = {
                "adapter": adapter,
                "rank": rank,
                "shares_norm": settings.shares_norm(name),
                "teacher": teacher,
            }
            tasks[name] = replace(task, **own) if task.as_target().learns else task
        phases = [
            phase
            if phase.name == "fit"
            else settings.with_adam_rates(
                phase,
                gains=None if settings.shares_norm(phase.task) else settings.gains_rate(phase),
                **phase.adam_rates,
                **{settings.adapter: settings.adapter_lr} if self._trains_adapter(phase.task) else {},
            )
            for phase in plan.phases
        ]
        sharing = f"{(on_base if settings.base else shared_out).SHARING}, because {settings.reason}."
        as_set = {
            name: getattr(settings, name) for name in ("norm", "prune_steps", "accuracy_budget", "update")
        }
        as_set["pretrained_task"] = settings.pretrained_task
        as_set["prune_by"] = None if settings.base else settings.prune_by
        return replace(plan, sharing=sharing, tasks=tasks, phases=phases, **as_set)

    def _unadapted(self) -> set[str]:
        """On a base, tasks leave all before the first stage alone, which spares it the backward pass."""
        if not self.settings.base:
            return set()
        with evaluating(self.backbone):
            early = before_first_stage(self.backbone, self.multihead.blank_images(1))
        return {key for key, tensor in self.backbone.named_parameters() if tensor in early}

    def _trains_adapter(self, task: str) -> bool:
        return self.settings.adapter != "gains" and self.settings.inherits(task)

    def further_adapters(self, weights: State) -> dict[str, Adapter]:
        task = max(
            self.run_plan.tasks.values(), key=lambda task: task.adapter != "none"
        )  # They have one kind.
        weights = {key: weight for key, weight in weights.items() if key not in self.left_alone}
        if task.adapter == "lowrank" and task.rank:
            return {"lowrank": LowRank(weights, task.rank)}
        return {"mask": Mask(weights)} if task.adapter == "mask" else {}

    def prepare_method(self, training: bool) -> None:
        if training and self.settings.pretrained_task and not self._stored:  # A checkpoint has it already.
            self._old_pack = pruned_first_task(self.settings, self.data, self.standardise.mean.dtype)
        old_pack, plan = self._old_pack, self.run_plan
        self.left_alone = {key: self.backbone.get_parameter(key) for key in self._unadapted()}
        for parameter in self.left_alone.values():  # Before DDP wraps them.
            parameter.requires_grad_(False)
        super().prepare_method(training)
        self._owning, self._updating = shared_out.owning_tasks(plan), list[Callback]()
        self.ledger = Ledger(self.spec, self.backbone, list(self.adapters.values()), self.multihead.frozen)
        if training and plan.prune_by not in (None, MAGNITUDE, ACTIVATION):  # A fault shows before training.
            with seeded_everywhere("trial"):
                own_criterion(plan.prune_by)(next(iter(self.ledger.weights().values())))
        if plan.base:
            on_base.prepare(self, self.ledger, len(self.settings.pack_order))
        if old_pack and self.settings.adds_to_pack:
            self.ledger.continue_from(
                without(old_pack.contents, plan.update) if plan.update else old_pack.contents
            )
            old = Pack(old_pack.contents, allow_import=True)
            self._updating = [ScoresBeforeUpdate(old, list(plan.update), self.record)] if plan.update else []
        taught = {name: task.teacher for name, task in plan.tasks.items() if task.teacher}
        own_teachers = [name for name, teacher in taught.items() if teacher.name == SELF]
        self._unpruned = UnprunedNetwork(self.ledger, self.packed_task, own_teachers)
        self.distillations = Teachers(self.multihead, self.progress)
        for name in (name for name in taught if training and name in self.settings.teachers):
            with naming(f"the teacher of task {name!r}"):
                self._add_teacher(name, taught[name])
        self.distiller = nn.ModuleList(one.distiller for one in self.distillations.by_task.values())

    def _add_teacher(self, task: str, teacher: TeacherPlan) -> None:
        entry = self.settings.teachers[task]
        load = entry.loader(self.settings.allow_import, task, self.preprocess.size)
        if entry.teacher == SELF:
            require(
                task in self._owning,
                "self teaches after pruning, and this task gets no weights of its own to prune.",
            )
            require(
                entry.teacher_task is None and entry.teacher_size is None,
                "self takes neither teacher_task nor teacher_size.",
            )
            load = partial(self._unpruned.teacher, task)
        # It is the same whichever tasks surround it. Another word in the key would give other weights.
        with seeded(self.run_plan.seed, "lesson", task):
            self.distillations.add(task, self.tasks[task], teacher, load)

    def method_callbacks(self) -> list[Callback]:
        ledger, plan = self.ledger, self.run_plan
        sharing = {name for name, task in plan.tasks.items() if task.shares_norm}
        return [
            *self._updating,
            *(on_base.callbacks(self) if plan.base else ()),
            Ownership(ledger, self.packed_task, sharing, self.journal),  # Hands out weights, and seals.
            *(() if plan.base else shared_out.callbacks(self, ledger)),  # Prunes, and masks gradients.
            NormFreezing(self.backbone, self.progress, self.norm_is_frozen),
            self._unpruned,
            self.distillations,
            *super().method_callbacks(),
            ScoresWithoutTask(self.progress, self.record, ledger.contents, self.fingerprints.changed),
        ]

    def unused_settings(self) -> dict[str, str]:
        unused, plan = super().unused_settings(), self.run_plan
        trained = {group for phase in plan.phases for group in phase.adam_rates}
        if not self._owning:
            unused |= dict.fromkeys(PRUNING, "no task of this run is pruned and retrained")
        elif self.settings.prune_ratio is not None:
            unused["reserve"] = "it applies only to equal shares"
        if plan.base and self.spec.stages and not any(task.teacher for task in plan.tasks.values()):
            reason = "it trains only the head, and a head on several stages is fitted"
            unused |= dict.fromkeys(("optimizer", "optimizer_args"), reason)
            if not any(phase.uses_adam for phase in plan.phases):
                unused["lr"] = reason
        if "mask" not in trained:
            unused["mask_lr"] = "no task learns a mask"
        if "lowrank" not in trained:
            unused |= dict.fromkeys(("rank", "lowrank_lr"), "no task learns low-rank factors")
        if all(phase.name == "fit" for phase in plan.phases):
            unused |= dict.fromkeys(_OF_STEPS, "no task takes a gradient step")
        if all(task.shares_norm for task in plan.tasks.values()):
            unused["norm_lr"] = "under norm: frozen no task trains gains or biases"
        return unused

    def norm_is_frozen(self, task: str) -> bool:
        return self.run_plan.tasks[task].shares_norm or super().norm_is_frozen(task)

    def is_settled(self, phase: Phase, done: float) -> bool:
        gradual = phase.prune and self.run_plan.prune_steps != 1  # It takes the first half of the phase.
        return not gradual or done > 0.5

    def trainable(self, phase: Phase) -> list[nn.Parameter]:
        if phase.name == "fit":
            return [*self.head(phase.task).parameters()]
        frozen = {
            id(one) for adapter in self.adapters.values() for one in adapter.leaves_alone(self.backbone)
        }
        frozen.update(map(id, self.left_alone.values()))
        if phase.task not in self._owning:
            frozen.update(map(id, prunable_weights(self.backbone).values()))
        if self.run_plan.tasks[phase.task].shares_norm:
            frozen.update(map(id, other_parameters(self.backbone)))
        trained = (adapter for name, adapter in self.adapters.items() if name in phase.adam_rates)
        own = (parameter for adapter in trained for parameter in adapter.parameters())
        return [*(parameter for parameter in super().trainable(phase) if id(parameter) not in frozen), *own]

    def closed_weights(self) -> list[Tensor]:
        return self.ledger.closed_layers()

    def network(self, task: str) -> Network:
        if all(task != sealed.name for sealed in self.ledger.tasks):
            return super().network(task)
        # This run has built the same backbone already, so importing it needs no further permission.
        return Pack(self.ledger.contents(), allow_import=True).network(task).to(self.device)

    def target(self, task: str) -> Target:
        live = super().target(task)
        if live.competes or not self.progress.has_finished(task):
            return live
        sealed = (one.as_target().stored for one in self.ledger.tasks if one.name == task)
        return replace(live, stored=next(sealed, live.stored))

    def unsealed(self, task: str) -> Contents:
        return self.ledger.recorded(self.packed_task(task))

    def contents(self, task: str) -> Contents:
        contents, places = (
            self.ledger.contents(),
            {name: n for n, name in enumerate(self.settings.pack_order)},
        )
        # On a base, an updated task goes back to the place that it had.
        in_order = (
            sorted(contents.tasks, key=lambda task: places.get(task.name, 0))
            if contents.base
            else contents.tasks
        )
        return replace(contents, tasks=in_order)

    def findings(self) -> dict[str, Any]:
        rows = defaultdict(list)
        for row in filter(lambda row: "train_task" in row, self.record.epochs):
            rows[row["task"]].append(row)
        taught = {
            task: one.findings(rows[task]) for task, one in self.distillations.by_task.items() if task in rows
        }
        return {**super().findings(), **({"teachers": taught} if taught else {})}

    def recorded_settings(self, task: str) -> dict[str, Any]:
        plan, own = self.run_plan, self.run_plan.tasks[task]
        recorded = {**super().recorded_settings(task), "norm": plan.norm, "masks": own.adapter == "mask"}
        is_bare = own.adapter == "none" and own.as_target().learns
        adapter = {"adapter": "gains" if is_bare else own.adapter} if plan.base else {}
        return recorded | adapter | ({"rank": own.rank} if own.rank else {})

    def identity(self) -> dict[str, Any]:
        taught = {task: one.identity() for task, one in self.distillations.by_task.items()}
        return {
            **super().identity(),
            **({"teachers": taught or None} if self._built_for == "training" else {}),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self.run_plan.base:  # Either side may have one live head. The others are sealed, or untouched.
            state, live = checkpoint["state_dict"], self.heads.state_dict(prefix="heads.")
            others = {key: tensor for key, tensor in state.items() if not key.startswith("heads.")}
            checkpoint["state_dict"] = others | {key: state.get(key, tensor) for key, tensor in live.items()}

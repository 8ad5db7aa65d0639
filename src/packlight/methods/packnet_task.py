"""PackNet: each task gets the weights that earlier ones left free, adapters over the rest, or both."""

from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import Callback
from torch import Tensor, nn

from packlight.adapters import Adapter, LowRank
from packlight.errors import PacklightError, require
from packlight.inference.pack import Pack
from packlight.methods.sequence import SequenceModule
from packlight.networks.state import State, state_of
from packlight.pack.editing import without
from packlight.pack.ledger import Ledger
from packlight.pack.records import Contents
from packlight.packnet.ownership import other_parameters, prunable_weights
from packlight.packnet.pruning import first_starved, task_ratios
from packlight.report.settings import PRUNING
from packlight.seeds import seeded
from packlight.training import journal
from packlight.training.adapter_choice import default_rank
from packlight.training.callbacks.collapse import CollapseGuard
from packlight.training.callbacks.describing import ScoresWithoutTask
from packlight.training.callbacks.heads import OneLiveHead
from packlight.training.callbacks.packing import GradientMasks, NormFreezing, Ownership
from packlight.training.callbacks.pruning import Pruning
from packlight.training.callbacks.teachers import Teachers, UnprunedNetwork
from packlight.training.callbacks.updating import ScoresBeforeUpdate
from packlight.training.schedule import Phase
from packlight.training.scoring import Network
from packlight.training.sequence_settings import PackNetSettings, resolve_packnet
from packlight.training.settings import Context
from packlight.training.teacher import SELF


class PackNetTask(SequenceModule):
    """Packs a sequence of tasks into one backbone. No task changes once it is finished."""

    seals_tasks = describes_tasks = True
    settings: PackNetSettings

    def resolve(self, context: Context) -> PackNetSettings:
        given = self.arguments
        return resolve_packnet(given, self.open_origin(given.pack, context, given.update or ()), context)

    def plan(self) -> list[Phase]:
        settings, ratios, phases = self.settings, self._share_out(), []
        for task in settings.tasks:
            # Nothing rescales the activations under frozen statistics, so large steps diverge.
            lr_scale = 0.1 if settings.pretrained else 0.2 if self.norm_is_frozen(task) else 1.0
            if task in ratios:
                phases += settings.pruned_phases(task, lr_scale, ratios[task])
            else:
                # On a base the optimiser has only the head, which is fitted already.
                phases.append(
                    settings.whole_phase(task, 0.01 if settings.base and settings.fit_heads else lr_scale)
                )
        return phases

    def _share_out(self) -> dict[str, float]:
        """The pruning ratio of each task that finds free weights."""
        settings, tasks = self.settings, self.settings.tasks
        require(
            prunable_weights(self.backbone),
            f"backbone {self.spec.name!r} has no convolution or linear layer to prune.",
        )
        free = [weight.numel() for weight in prunable_weights(self.backbone, self.multihead.frozen).values()]
        if settings.base or not free:
            return {}
        ratios = task_ratios(settings.prune_ratio, len(tasks), settings.reserve)
        starved = first_starved(
            settings.origin.free if settings.origin and settings.adds_to_pack else free, ratios
        )
        if starved is not None and not settings.masks:
            raise PacklightError(
                f"no free weights are left for task {tasks[starved]!r}. Give the tasks before it a higher "
                "prune_ratio, set it to null for equal shares, or set --model.masks true."
            )
        return dict(zip(tasks[:starved], ratios, strict=False))

    def prepare_method(self, training: bool) -> None:
        old_pack, self._rank = self._old_pack, self.settings.rank
        super().prepare_method(training)
        self._owning = {phase.task for phase in self.progress.schedule.phases if phase.name == "retrain"}
        self._open_ledger(old_pack)
        self._add_teachers(training)

    def make_adapter(self, part: str, weights: State) -> Adapter:
        if part != LowRank.part:
            return super().make_adapter(part, weights)
        self._rank = self._rank or default_rank(state_of(self.backbone), weights, self.features)
        return LowRank(weights, self._rank)

    def _open_ledger(self, old_pack: Pack | None) -> None:
        settings = self.settings
        self.ledger = Ledger(self.spec, self.backbone, self.adapters, self.multihead.frozen)
        if settings.base:
            self.ledger.keep_as_base()
            for weight in self.ledger.weights().values():  # Before DDP wraps them, so it never sends them.
                weight.requires_grad_(False)
        self._extras: list[Callback] = []
        if old_pack and settings.adds_to_pack:
            kept = old_pack.contents
            if settings.update:
                kept, old = without(kept, settings.update), Pack(kept, allow_import=True)
                self._extras.append(ScoresBeforeUpdate(old, list(settings.update), self.record))
            self.ledger.continue_from(kept)
        if settings.base and len(settings.pack_order) > journal.LONG:
            self.journal = journal.Journal(self.ledger, self.record, self.progress, self.fixed_entries)
            self._extras.append(OneLiveHead(self.heads, self.multihead, self.progress))

    def _add_teachers(self, training: bool) -> None:
        teachers = self.settings.teachers
        own_teachers = [task for task, entry in teachers.items() if entry.teacher == SELF]
        self._unpruned = UnprunedNetwork(self.ledger, self.packed_task, own_teachers)
        self.distillations = Teachers(self.multihead, self.progress, self.settings.defaults)
        for task in teachers if training else ():
            try:
                self._add_teacher(task)
            except PacklightError as error:
                raise PacklightError(f"the teacher of task {task!r}: {error}") from None
        self.distiller = nn.ModuleList(one.distiller for one in self.distillations.by_task.values())

    def _add_teacher(self, task: str) -> None:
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
        with seeded(self.settings.seed, "lesson", task):
            self.distillations.add(task, self.tasks[task].classes, entry, load)

    def method_callbacks(self) -> list[Callback]:
        ledger, progress, settings = self.ledger, self.progress, self.settings
        guards = [
            CollapseGuard(adapter, progress, self.record, self.network, self._changed_by)
            for adapter in self.adapters
            if isinstance(adapter, LowRank) and settings.adam_rates[adapter.part] is None
        ]
        return [
            *self._extras,
            *guards,
            Ownership(
                ledger, self.packed_task, set(filter(settings.shares_state, settings.tasks)), self.journal
            ),
            Pruning(
                ledger,
                progress,
                self.record,
                owning=self._owning,
                steps=settings.prune_steps,
                budget=settings.accuracy_budget,
                top1=self.scorer.top1,
                recalibrate=self.recalibration.recalibrate,
            ),
            GradientMasks(ledger, progress, self._owning),
            NormFreezing(self.backbone, progress, self.norm_is_frozen),
            self._unpruned,
            self.distillations,
            *super().method_callbacks(),
            ScoresWithoutTask(progress, self.record, ledger.contents),
        ]

    def unused_settings(self) -> dict[str, str]:
        unused, settings = super().unused_settings(), self.settings
        if not self._owning:
            unused |= dict.fromkeys(PRUNING, "no task of this run is pruned and retrained")
        elif settings.prune_ratio is not None:
            unused["reserve"] = "it applies only to equal shares"
        if not any(map(settings.inherits, settings.tasks)) or not settings.masks:
            unused["mask_lr"] = "no task learns a mask"
        if settings.adapter != "lowrank":
            unused |= dict.fromkeys(("rank", "lowrank_lr"), "no task learns low-rank factors")
        if all(map(settings.shares_state, settings.tasks)):
            unused["norm_lr"] = "under norm: frozen no task trains gains or biases"
        return unused

    def norm_is_frozen(self, task: str) -> bool:
        return self.settings.shares_state(task) or super().norm_is_frozen(task)

    def is_settled(self, phase: Phase, done: float) -> bool:
        gradual = phase.prune and self.settings.prune_steps > 1  # It takes the first half of the phase.
        return not gradual or done > 0.5

    def trainable(self, phase: Phase) -> list[nn.Parameter]:
        held = {id(one) for adapter in self.adapters for one in adapter.leaves_alone(self.backbone)}
        if phase.task not in self._owning:
            held.update(map(id, prunable_weights(self.backbone).values()))
        if self.settings.shares_state(phase.task):
            held.update(map(id, other_parameters(self.backbone)))
        adapters = self.adapters if self.settings.inherits(phase.task) else []
        own = (parameter for adapter in adapters for parameter in adapter.parameters())
        return [*(parameter for parameter in super().trainable(phase) if id(parameter) not in held), *own]

    def held_whole(self) -> list[Tensor]:
        return self.ledger.closed_layers()

    def network(self, task: str) -> Network:
        if all(task != sealed.name for sealed in reversed(self.ledger.tasks)):
            return super().network(task)
        # This run has built the same backbone already, so importing it needs no further permission.
        return Pack(self.ledger.contents(), allow_import=True).network(task).to(self.device)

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
        latest = {row["task"]: row for row in self.record.epochs if "train_task" in row}
        taught = {t: one.findings(latest[t]) for t, one in self.distillations.by_task.items() if t in latest}
        return {**super().findings(), **({"teachers": taught} if taught else {})}

    def inherited_settings(self) -> dict[str, Any]:
        settings = self.settings
        inherited = {**super().inherited_settings(), "norm": settings.norm, "masks": settings.masks}
        named = {"adapter": settings.adapter} if settings.defaults.tuned else {}
        return inherited | named | ({"rank": self._rank} if self._rank else {})

    def identity(self) -> dict[str, Any]:
        settings = self.settings
        taught = {task: one.identity() for task, one in self.distillations.by_task.items()}
        return {
            **super().identity(),
            **({"teachers": taught or None} if self._built_for == "training" else {}),
            "norm": settings.norm,
            "masks": settings.masks or None,
            "rank": self._rank,
            "prune_steps": settings.prune_steps if settings.prune_steps > 1 else None,
            "accuracy_budget": settings.accuracy_budget,
            "update": settings.update or None,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self.settings.base:  # Either side may have one live head. The others are sealed, or untouched.
            state, live = checkpoint["state_dict"], self.heads.state_dict(prefix="heads.")
            others = {key: tensor for key, tensor in state.items() if not key.startswith("heads.")}
            checkpoint["state_dict"] = others | {key: state.get(key, tensor) for key, tensor in live.items()}

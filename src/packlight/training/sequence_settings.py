"""The settings of methods for many tasks: those that all of them use, and PackNet's."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from packlight.adapters import Gains, LowRank, Mask
from packlight.errors import listing, require
from packlight.networks.classifier import Preprocess
from packlight.packnet.ownership import MAX_TASKS, prunable_weights
from packlight.training.adapter_choice import check_adapter, chosen_adapter
from packlight.training.arguments import Arguments
from packlight.training.distillation import DistillationSettings, settings_by_task
from packlight.training.origin import Origin
from packlight.training.recipe import in_steps
from packlight.training.schedule import Decay, Phase
from packlight.training.settings import Context, Settings, resolve_settings, settings_for

_MOST_WITHIN_BUDGET = 0.99


@dataclass(frozen=True, kw_only=True)
class SequenceSettings(Settings):
    """What `SequenceModule`'s arguments come to. Nothing here is about pruning."""

    origin: Origin | None
    base: bool
    retrain_epochs: int
    fixed_retraining: bool  # Whether the user has set those.
    fit_heads: bool
    frozen_statistics: bool
    pretrained_head: bool
    comes_trained: str | None  # The first task, if the network that the run starts from has learnt it.
    adapters: tuple[str, ...]
    adam_rates: dict[str, float | None]  # For the adapters that Adam trains. None is the default.

    @property
    def from_scratch(self) -> bool:
        """Whether the run starts from neither pretrained weights nor a pack."""
        return not (self.pretrained or self.origin)

    def frozen_in(self, backbone: nn.Module) -> frozenset[str]:
        frozen = super().frozen_in(backbone)
        if self.origin is None or self.frozen is not None:
            return frozen
        prunable = frozenset(prunable_weights(backbone))  # Of these, the pack has decided.
        return (frozen - prunable) | (prunable - set(self.origin.layers))

    def train_phase(self, task: str, lr_scale: float, **changes: Any) -> Phase:
        """A task's first phase. It is empty if the task comes trained."""
        phase = self.recipe.phase(self.tasks, task, "train", lr_scale, **changes)
        if task == self.comes_trained:
            return replace(phase, epochs=0)
        require(phase.epochs, f"task {task!r} has 0 training epochs: set epochs to 1 or more.")
        return phase

    def whole_phase(self, task: str, lr_scale: float) -> Phase:
        """Where nothing is pruned: one phase, as long as training and retraining together."""
        train = self.train_phase(task, lr_scale)
        if not train.whole_passes:
            return train
        retrain = self.recipe.phase(self.tasks, task, "retrain", lr_scale, **self._retraining(train))
        # Epochs that the user has added are passes, and one phase has epochs of one kind.
        steps = retrain.epoch_steps if retrain.epochs else train.epoch_steps
        return replace(train, epochs=train.epochs and train.epochs + retrain.epochs, epoch_steps=steps)

    def _retraining(self, train: Phase) -> dict[str, Any]:
        """Its length, counted as that of `train` is, unless the user has set it."""
        if self.fixed_retraining:
            return {"epochs": self.retrain_epochs}
        if self.steps and not train.whole_passes:
            return in_steps(self.steps // 3)
        return {"epochs": self.retrain_epochs, "epoch_steps": train.epoch_steps}


@dataclass(frozen=True, kw_only=True)
class PackNetSettings(SequenceSettings):
    """What `PackNetTask`'s arguments come to."""

    norm: str
    adapter: str
    rank: int | None  # None leaves it to the backbone's size.
    prune_ratio: float | list[float] | None
    prune_steps: int
    accuracy_budget: float | None
    reserve: int
    retrain_lr: float | list[float] | None
    retrain_schedule: Decay | None
    teachers: dict[str, DistillationSettings]
    allow_import: bool
    update: list[str]

    @property
    def masks(self) -> bool:
        return self.adapter == "mask"

    @property
    def adds_to_pack(self) -> bool:
        """Whether the tasks of an earlier pack stay in the new one, sealed."""
        return self.origin is not None and self.comes_trained is None

    @property
    def pack_order(self) -> list[str]:
        """The tasks of the pack when the run is over."""
        return list(dict.fromkeys([*(self.origin.classes if self.origin else ()), *self.tasks]))

    def inherits(self, task: str) -> bool:
        """Whether this task runs on weights that were there before it: a base, or earlier tasks'."""
        return self.base or self.adds_to_pack or task != self.tasks[0]

    def shares_state(self, task: str) -> bool:
        """Whether this task must leave all that is not a prunable weight as it is."""
        return self.norm == "frozen" and self.inherits(task)

    def pruned_phases(self, task: str, lr_scale: float, ratio: float) -> list[Phase]:
        """Training, and retraining after the task has been pruned by `ratio`. They share `steps`."""
        steps = 0 if self.fixed_retraining else self.steps
        train = self.train_phase(task, lr_scale, **(in_steps(steps - steps // 3) if steps else {}))
        return [train, replace(self.retrain_phase(train, lr_scale), prune=ratio)]

    def retrain_phase(self, train: Phase, lr_scale: float) -> Phase:
        """The phase that follows `train` and its pruning."""
        return self.recipe.phase(
            self.tasks,
            train.task,
            "retrain",
            lr_scale / 2,
            **self._retraining(train),
            lr=train.lr / 2 if self.retrain_lr is None else self.retrain_lr,
            schedule=self.retrain_schedule or train.schedule,
            optimizer=train.optimizer,
            optimizer_args=train.optimizer_args,
        )


def resolve_sequence(
    given: Arguments, origin: Origin | None, context: Context, prunes: bool = False
) -> SequenceSettings:
    """`prunes` says that the user has asked for pruning, which rules out a base."""
    base = _has_base(given, origin, context, prunes)
    common = _as_in_pack(given, origin, context) if origin else resolve_settings(given, context, base)
    first, classes = next(iter(context.classes.items()))
    comes_trained = given.pretrained_head or (origin is not None and origin.hands_over(first, classes))
    return SequenceSettings(
        **vars(common),
        origin=origin,
        base=base,
        retrain_epochs=common.defaults.retrain_epochs
        if given.retrain_epochs is None
        else given.retrain_epochs,
        fixed_retraining=given.retrain_epochs is not None,
        fit_heads=base if given.fit_heads is None else given.fit_heads,
        frozen_statistics=base if given.frozen_statistics is None else given.frozen_statistics,
        pretrained_head=given.pretrained_head,
        comes_trained=first if comes_trained else None,
        adapters=(Gains.part,),
        adam_rates={Gains.part: given.norm_lr} if base or given.norm_lr is not None else {},
    )


def resolve_packnet(given: Arguments, origin: Origin | None, context: Context) -> PackNetSettings:
    budget = given.accuracy_budget
    prunes = given.prune_ratio is not None or budget is not None or given.prune_steps > 1
    common, update = resolve_sequence(given, origin, context, prunes), list(given.update or [])
    require(
        common.base or len(common.tasks) <= MAX_TASKS,
        f"a pack without a base holds at most {MAX_TASKS} tasks.",
    )
    require(origin or not update, "model.update needs --model.pack: the pack that holds those tasks.")
    absent = [name for name in update if name not in context.classes]
    require(not absent, f"model.update names {listing(absent)}, and data.tasks gives no images for it.")
    require(
        budget is None or context.held_out,
        "accuracy_budget decides on held-out training images, never on val or test ones. "
        "Set --data.holdout 0.1.",
    )
    check_adapter(given)
    adapter, rank = chosen_adapter(given, origin, common.base, common.defaults.tuned)
    if adapter != "gains":
        part, rate = (Mask.part, given.mask_lr) if adapter == "mask" else (LowRank.part, given.lowrank_lr)
        common = replace(
            common, adapters=(*common.adapters, part), adam_rates=common.adam_rates | {part: rate}
        )
    if origin and common.comes_trained is None:
        origin.check_room(common.tasks, adapter == "mask", update)
    in_pack = origin.norm if origin and given.adapter != "gains" else None
    return PackNetSettings(
        **vars(common),
        norm=given.norm or in_pack or ("per_task" if common.base or given.adapter == "gains" else "frozen"),
        adapter=adapter,
        rank=rank,
        prune_ratio=_MOST_WITHIN_BUDGET
        if given.prune_ratio is None and budget is not None
        else given.prune_ratio,
        prune_steps=given.prune_steps,
        accuracy_budget=budget,
        reserve=given.reserve,
        retrain_lr=given.retrain_lr,
        retrain_schedule=given.retrain_schedule,
        teachers=settings_by_task(given.teachers, common.tasks),
        allow_import=given.allow_import,
        update=update,
    )


def _as_in_pack(given: Arguments, origin: Origin, context: Context) -> Settings:
    is_module = not isinstance(given.backbone, str | None)
    spec = replace(origin.spec, module=given.backbone) if is_module else origin.spec
    require(
        (is_module or given.backbone in (None, spec.name))
        and {**spec.args, **(given.backbone_args or {})} == spec.args,
        f"the pack's backbone is {spec.name!r} with the arguments {spec.args}, and the config names "
        "another. Leave backbone and backbone_args out.",
    )
    spec.check_import(given.allow_import or given.backbone == spec.name)
    size = context.image_size or origin.preprocess.size
    preprocess = Preprocess(size, size, mean=origin.preprocess.mean, std=origin.preprocess.std)
    return settings_for(given, context, spec, preprocess, origin.base, given.pretrained or origin.pretrained)


def _has_base(given: Arguments, origin: Origin | None, context: Context, prunes: bool) -> bool:
    possible = origin.base if origin else given.pretrained and not given.pretrained_head
    base = given.base
    if origin:
        require(
            base in (None, possible),
            f"the pack has {'a' if possible else 'no'} base, and that cannot change. Leave base out.",
        )
        base = possible
    elif base is None:
        began_without = context.checkpoint and not context.checkpoint["identity"].get("base")
        base = possible and not prunes and not began_without
    require(possible or not base, "base needs `pretrained: true`, without pretrained_head.")
    require(
        not (base and prunes),
        "a base is never pruned: leave out prune_ratio, prune_steps and accuracy_budget.",
    )
    return bool(base)

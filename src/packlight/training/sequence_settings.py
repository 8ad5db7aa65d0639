"""The settings of methods for many tasks: those that all of them use, and PackNet's."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import nn

from packlight.errors import listing, require
from packlight.packnet.criteria import MAGNITUDE
from packlight.packnet.ownership import MAX_TASKS, prunable_weights
from packlight.training.adapter_choice import chosen_adapter
from packlight.training.arguments import Arguments
from packlight.training.defaults import ON_A_BASE, ON_STAGES, SHARING_PRETRAINED, WITHOUT_A_BASE, Defaults
from packlight.training.distillation import DistillationSettings, settings_by_task
from packlight.training.origin import Origin
from packlight.training.recipe import in_steps
from packlight.training.schedule import Decay, Phase
from packlight.training.settings import (
    Context,
    Settings,
    backbone_of,
    is_pretrained,
    network_input,
    resolve_settings,
    settings_for,
)

_MOST_WITHIN_BUDGET = 0.99


@dataclass(frozen=True, kw_only=True)
class SequenceSettings(Settings):
    """What `SequenceModule`'s arguments come to. Nothing here is about pruning."""

    origin: Origin | None
    base: bool
    reason: str  # Why there is a base, or none.
    retrain_epochs: int
    fixed_retraining: bool  # Whether the user has set those.
    fit_heads: bool
    frozen_statistics: bool
    comes_trained: str | None  # The first task, if the network that the run starts from has learnt it.
    norm_lr: float | None

    @property
    def from_scratch(self) -> bool:
        """Whether the run starts from neither pretrained weights nor a pack."""
        return not (self.pretrained or self.origin)

    def frozen_in(self, backbone: nn.Module) -> frozenset[str]:
        frozen = super().frozen_in(backbone)
        if self.origin is None:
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

    def paced(self, pace: float) -> Self:
        """The same with the default `lr` scaled, if it is that of a base with stages."""
        defaults = replace(
            self.defaults, lr=self.defaults.lr * (pace if self.base and self.backbone.stages else 1)
        )
        return replace(self, recipe=replace(self.recipe, defaults=defaults))

    def whole_phase(self, task: str, lr_scale: float) -> Phase:
        """Where nothing is pruned: one phase, as long as training and retraining together."""
        train = self.train_phase(task, lr_scale)
        if not train.whole_passes:
            return train
        retrain = self.recipe.phase(self.tasks, task, "retrain", lr_scale, **self.retraining(train))
        # Epochs that the user has added are passes, and one phase has epochs of one kind.
        steps = retrain.epoch_steps if retrain.epochs else train.epoch_steps
        return replace(train, epochs=train.epochs and train.epochs + retrain.epochs, epoch_steps=steps)

    def retraining(self, train: Phase) -> dict[str, Any]:
        """The length of retraining. It is counted as that of `train` is, unless the user has set it."""
        if self.fixed_retraining:
            return {"epochs": self.retrain_epochs}
        if self.steps and not train.whole_passes:
            return in_steps(self.steps // 3)
        return {"epochs": self.retrain_epochs, "epoch_steps": train.epoch_steps}

    def gains_rate(self, phase: Phase) -> float | None:
        """Adam's rate for gains and biases. None leaves them to the phase's optimiser."""
        if self.norm_lr is None and (self.base or self.has_relative_rate(phase)):
            return self.defaults.adam_rates["gains"]
        return self.norm_lr

    def has_relative_rate(self, phase: Phase) -> bool:
        """Whether whole weights train relative to their size, which differs tenfold between backbones."""
        return self.defaults.adapts and phase.optimizer == self.defaults.optimizer

    def with_adam_rates(self, phase: Phase, **rates: float | None) -> Phase:
        """The phase with those of these groups that have a rate.

        On trained features they do nearly all the learning, so they follow `lr`, if that is Adam's too.
        """
        is_paced = self.defaults.adapts and phase.uses_adam
        pace = phase.lr / self.defaults.lr if is_paced else 1
        return replace(
            phase, adam_rates={name: rate * pace for name, rate in rates.items() if rate is not None}
        )


@dataclass(frozen=True, kw_only=True)
class PackNetSettings(SequenceSettings):
    """What `PackNetTask`'s arguments come to."""

    norm: str
    adapter: str  # gains also stands for no adapter beside them.
    rank: int | None  # None leaves it to the backbone's size.
    adapter_lr: float | None
    prune_ratio: float | list[float] | None
    prune_steps: int
    prune_by: str
    accuracy_budget: float | None
    reserve: int
    retrain_lr: float | list[float] | None
    retrain_schedule: Decay | None
    teachers: dict[str, DistillationSettings]
    allow_import: bool
    update: list[str]
    pretrained_task: dict[str, Any] | None = None  # As the plan has it.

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

    def shares_norm(self, task: str) -> bool:
        """Whether this task must leave all that is not a prunable weight as it is."""
        return self.norm == "frozen" and self.inherits(task)


def resolve_sequence(
    given: Arguments, origin: Origin | None, context: Context, prunes: bool = False
) -> SequenceSettings:
    """`prunes` says that the user has asked for pruning, which rules out a base."""
    base, reason = _has_base(given, origin, prunes)
    stages = (origin.spec if origin else backbone_of(given)).stages
    require(
        not (base and stages) or given.fit_heads is not False,
        "on a base with stages, every head is fitted. Leave fit_heads out.",
    )
    if base:
        defaults = ON_STAGES if stages else ON_A_BASE
    elif (origin.pretrained if origin else is_pretrained(given)) and not given.pretrained_head:
        defaults = SHARING_PRETRAINED
    else:
        defaults = WITHOUT_A_BASE
    common = (
        _as_in_pack(given, origin, context, defaults)
        if origin
        else resolve_settings(given, context, defaults)
    )
    first, classes = next(iter(context.classes.items()))
    comes_trained = given.pretrained_head or (origin is not None and origin.hands_over(first, classes))
    return SequenceSettings(
        **vars(replace(common, keeps_published_head=first if given.pretrained_head else None)),
        origin=origin,
        base=base,
        reason=reason,
        retrain_epochs=defaults.retrain_epochs if given.retrain_epochs is None else given.retrain_epochs,
        fixed_retraining=given.retrain_epochs is not None,
        fit_heads=defaults.adapts if given.fit_heads is None else given.fit_heads,
        frozen_statistics=defaults.adapts if given.frozen_statistics is None else given.frozen_statistics,
        comes_trained=first if comes_trained else None,
        norm_lr=given.norm_lr,
    )


def resolve_packnet(given: Arguments, origin: Origin | None, context: Context) -> PackNetSettings:
    budget = given.accuracy_budget
    prunes = given.prune_ratio is not None or budget is not None or given.prune_steps > 1
    prunes |= given.prune_by != MAGNITUDE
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
    adapter, rank = chosen_adapter(given, origin, common.base)
    if origin and common.comes_trained is None:
        origin.check_room(common.tasks, adapter == "mask", update)
    in_pack = origin.norm if origin and given.adapter != "gains" else None
    rate = {"mask": given.mask_lr, "lowrank": given.lowrank_lr}.get(adapter)
    return PackNetSettings(
        **vars(common),
        norm=given.norm
        or in_pack
        or ("per_task" if common.defaults.adapts or given.adapter == "gains" else "frozen"),
        adapter=adapter,
        rank=rank,
        adapter_lr=common.defaults.adam_rates[adapter] if rate is None and adapter != "gains" else rate,
        prune_ratio=_MOST_WITHIN_BUDGET
        if given.prune_ratio is None and budget is not None
        else given.prune_ratio,
        teachers=settings_by_task(given.teachers, common.tasks),
        update=update,
        **given.picked(
            "prune_steps",
            "prune_by",
            "accuracy_budget",
            "reserve",
            "retrain_lr",
            "retrain_schedule",
            "allow_import",
        ),
    )


def _as_in_pack(given: Arguments, origin: Origin, context: Context, defaults: Defaults) -> Settings:
    is_module = not isinstance(given.backbone, str | None)
    spec = replace(origin.spec, module=given.backbone) if is_module else origin.spec
    require(
        (is_module or given.backbone is None or backbone_of(given).name == spec.name)
        and {**spec.args, **(given.backbone_args or {})} == spec.args,
        f"the pack's backbone is {spec.name!r} with the arguments {spec.args}, and the config names "
        "another. Leave backbone and backbone_args out.",
    )
    spec.check_import(given.allow_import or given.backbone == spec.name)
    pretrained = bool(given.pretrained or origin.pretrained)
    if isinstance(context.image_size, list):  # In the pack's own square, one pass finds old and new tasks.
        context = replace(context, image_size=None)
    preprocess = network_input(spec, origin.preprocess, pretrained, context)
    return settings_for(given, context, spec, preprocess, defaults, pretrained)


def _has_base(given: Arguments, origin: Origin | None, prunes: bool) -> tuple[bool, str]:
    """Whether the tasks share a base, and why."""
    if origin:
        require(
            given.base in (None, origin.base),
            f"the pack has {'a' if origin.base else 'no'} base, and that cannot change. Leave base out.",
        )
        base, reason = origin.base, "the pack that they are added to does so"
    elif not is_pretrained(given) or given.pretrained_head:
        require(not given.base, "base needs `pretrained: true`, without pretrained_head.")
        base, reason = False, "pretrained_head is set" if given.pretrained_head else "it is not pretrained"
    elif given.base is False or (prunes and not given.base):
        base, reason = False, "pruning is asked for" if prunes else "base is false"
    else:
        base, reason = True, "it is pretrained"
    require(
        not (base and prunes),
        "a base is never pruned: leave out prune_ratio, prune_steps, prune_by and accuracy_budget.",
    )
    return base, reason

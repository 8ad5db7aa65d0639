"""The settings of every method. They are resolved once, before anything is built, and never change."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from packlight.data.datamodule import Feeding
from packlight.networks.backbones import BackboneSpec, as_published, native_input, sized
from packlight.networks.classifier import Preprocess
from packlight.norm.freeze import frozen_tensors
from packlight.training.arguments import Arguments
from packlight.training.defaults import EDITION, SGD, Defaults, defaults_for
from packlight.training.recipe import Override, Recipe, in_steps


@dataclass(frozen=True)
class Context:
    """All that settings depend on beside the arguments and the pack that is added to."""

    seed: int
    classes: dict[str, list[str]]  # By task, in order.
    image_size: int | None
    held_out: bool  # Whether every task is validated on held-out training images.
    checkpoint: dict[str, Any] | None = None  # The `identity` and `origin` of the one that will be loaded.
    has_teacher: bool = False

    @property
    def edition(self) -> int | None:
        """Which defaults the run has: those that its checkpoint began with."""
        return self.checkpoint["identity"].get("defaults") if self.checkpoint else EDITION


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What `TaskModule`'s arguments come to, with every default filled in."""

    seed: int
    tasks: list[str]
    backbone: BackboneSpec
    preprocess: Preprocess
    pretrained: bool
    edition: int | None
    defaults: Defaults
    recipe: Recipe
    steps: int | None
    patience: int | None
    own_optimizer: bool  # Whether the user has named an optimiser, or given values for one.
    clip_norm: float
    label_smoothing: float
    recalibrate: bool | None  # None leaves it to the length of each phase.
    statistics: bool
    channels_last: bool
    compile: bool
    cuda_graphs: bool
    frozen: frozenset[str] | None  # None leaves it to the backbone's factory.
    spelled_out: frozenset[str]

    @property
    def feeding(self) -> Feeding:
        return Feeding(self.defaults.tuned, self.defaults.flips_any_image, self.patience is not None)

    def frozen_in(self, backbone: nn.Module) -> frozenset[str]:
        """The keys of the backbone's tensors that this run must leave as they are."""
        return frozen_tensors(backbone) if self.frozen is None else self.frozen


def resolve_settings(given: Arguments, context: Context, base: bool = False) -> Settings:
    spec = BackboneSpec.of("convnet" if given.backbone is None else given.backbone, given.backbone_args or {})
    if context.checkpoint and spec.module is None:
        BackboneSpec(context.checkpoint["identity"]["backbone"]["name"]).require_module()
    size, mean, std = native_input(spec, given.pretrained)
    size = context.image_size or size
    preprocess = Preprocess(size, size, mean=mean, std=std)
    plain, spec = sized(spec, size), sized(spec, size, given.pretrained)
    if context.checkpoint and context.checkpoint["identity"]["backbone"] == plain.to_dict():
        spec = plain  # Release 0.1 did not record what published weights imply.
    return settings_for(given, context, spec, preprocess, base, given.pretrained)


def settings_for(
    given: Arguments,
    context: Context,
    spec: BackboneSpec,
    preprocess: Preprocess,
    base: bool,
    pretrained: bool,
) -> Settings:
    """Like `resolve_settings`, where something else has decided the backbone and its input."""
    overrides = [Override(**entry) if isinstance(entry, dict) else entry for entry in given.overrides or []]
    saved, is_student = context.checkpoint, context.has_teacher and not pretrained
    defaults = defaults_for(base, context.edition, is_student)
    # A rate that comes without an optimiser has always been SGD's, and would ruin Adam.
    whole = Override(lr=given.lr, optimizer=given.optimizer, optimizer_args=given.optimizer_args)
    applied = [entry for entry in (whole, *overrides) if not (base and entry.phase == "retrain")]
    own_optimizer = any(entry.sets_optimizer for entry in applied)
    if own_optimizer:
        defaults = replace(defaults, lr=None, optimizer_args={}, variance_rate=None)
    if given.steps is not None:
        length = in_steps(given.steps)
    elif given.epochs is not None:
        length = {"epochs": given.epochs}
    else:
        length = {"epochs": defaults.epochs, "epoch_steps": defaults.epoch_steps}
    return Settings(
        seed=context.seed,
        tasks=list(context.classes),
        backbone=spec,
        preprocess=as_published(spec, preprocess)
        if pretrained and defaults.published_preprocessing
        else preprocess,
        pretrained=pretrained,
        edition=context.edition,
        defaults=defaults,
        recipe=Recipe(
            **length,
            lr=defaults.lr if given.lr is None else given.lr,
            schedule=given.schedule or defaults.schedule,
            step_epochs=given.step_epochs,
            optimizer=given.optimizer or (SGD if own_optimizer else defaults.optimizer),
            optimizer_args=given.optimizer_args or defaults.optimizer_args,
            overrides=overrides,
        ),
        steps=given.steps,
        patience=given.patience,
        own_optimizer=own_optimizer,
        clip_norm=given.clip_norm,
        label_smoothing=defaults.label_smoothing if given.label_smoothing is None else given.label_smoothing,
        recalibrate=given.recalibrate,
        statistics=defaults.statistics if given.statistics is None else given.statistics,
        channels_last=given.channels_last,
        compile=given.compile or given.cuda_graphs,
        cuda_graphs=given.cuda_graphs,
        # A run keeps the layers that it began with. Release 0.1 trained all of them.
        frozen=frozenset(saved["identity"].get("frozen") or ()) if saved else None,
        spelled_out=given.spelled_out,
    )

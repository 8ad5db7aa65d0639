"""A method's arguments with their defaults filled in. The plan is made of them."""

import math
from dataclasses import dataclass

from torch import nn

from packlight.networks.backbones import BackboneSpec, as_published, for_any_shape, native_input, sized
from packlight.networks.classifier import Preprocess
from packlight.networks.from_timm import names_a_repository
from packlight.networks.from_torchvision import require_input_scaling
from packlight.networks.patches import fitting_size
from packlight.norm.freeze import frozen_tensors
from packlight.training.arguments import Arguments
from packlight.training.checkpoint import Stored
from packlight.training.defaults import WITHOUT_A_BASE, Defaults
from packlight.training.recipe import Override, Recipe, in_steps


@dataclass(frozen=True)
class Context:
    """All that a plan depends on beside the arguments, the images and the pack that is added to."""

    seed: int
    classes: dict[str, list[str]]  # By task, in order.
    image_size: int | list[int] | None = None
    held_out: bool = True  # Whether every task is validated on held-out training images.
    stored: Stored | None = None  # The run that is resumed or scored.
    ranks: int = 1
    accumulate: int = 1
    limit_batches: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What `TaskModule`'s arguments come to."""

    seed: int
    tasks: list[str]
    backbone: BackboneSpec
    preprocess: Preprocess
    pretrained: bool
    defaults: Defaults
    recipe: Recipe
    steps: int | None
    patience: int | None
    clip_norm: float
    label_smoothing: float
    recalibrate: bool | None  # None leaves it to the length of each phase.
    statistics: bool
    channels_last: bool
    compile: bool
    cuda_graphs: bool
    spelled_out: frozenset[str]
    keeps_published_head: str | None = None  # The task that does.
    one_shape: bool = False  # Whether batches mix tasks, so that none can follow its own images' shape.

    def frozen_in(self, backbone: nn.Module) -> frozenset[str]:
        """The keys of the backbone's tensors that this run must leave as they are."""
        return frozen_tensors(backbone)


def backbone_of(given: Arguments) -> BackboneSpec:
    return BackboneSpec.of("convnet" if given.backbone is None else given.backbone, given.backbone_args or {})


def is_pretrained(given: Arguments) -> bool:
    """Unless `pretrained` says otherwise, a timm name with a weights tag, or a repository, asks for those."""
    if given.pretrained is not None or not isinstance(given.backbone, str):
        return bool(given.pretrained)
    return names_a_repository(given.backbone) or (
        "." in given.backbone and BackboneSpec(given.backbone).family == "timm"
    )


def resolve_settings(given: Arguments, context: Context, defaults: Defaults = WITHOUT_A_BASE) -> Settings:
    spec, pretrained = backbone_of(given), is_pretrained(given)
    if context.stored and spec.module is None:
        stored = BackboneSpec(**context.stored.plan.backbone)
        stored.require_module()
        if pretrained:
            require_input_scaling(stored.name, stored.args)
    if isinstance(context.image_size, list) and len(set(context.image_size)) > 1:
        spec = for_any_shape(spec)
    size, mean, std = native_input(spec, pretrained)
    preprocess = network_input(spec, Preprocess(size, size, mean=mean, std=std), pretrained, context)
    return settings_for(
        given, context, sized(spec, preprocess.size, pretrained), preprocess, defaults, pretrained
    )


def network_input(spec: BackboneSpec, usual: Preprocess, pretrained: bool, context: Context) -> Preprocess:
    """The backbone's input, in `usual`'s mean and deviation. A stored run keeps its own.

    It is a square, with as many pixels as any other shape that the tasks are given.
    The size is rounded to whole patches, or the last rows and columns would be ignored.
    """
    given = context.image_size
    side = round(math.sqrt(math.prod(given))) if isinstance(given, list) else given
    if context.stored and side in (None, context.stored.plan.preprocess.size):
        return context.stored.plan.preprocess
    size = usual.size if pretrained and not side else fitting_size(spec, side or usual.size)
    plain = Preprocess(size, size, mean=usual.mean, std=usual.std)
    return as_published(spec, plain) if pretrained else plain


def settings_for(
    given: Arguments,
    context: Context,
    spec: BackboneSpec,
    preprocess: Preprocess,
    defaults: Defaults,
    pretrained: bool,
) -> Settings:
    """Like `resolve_settings`, where something else has decided the backbone and its input."""
    if given.steps is not None:
        length = in_steps(given.steps)
    elif given.epochs is not None:
        length = {"epochs": given.epochs}
    else:
        length = {"epochs": defaults.epochs, "epoch_steps": defaults.epoch_steps}
    recipe = Recipe(
        **length,
        **given.picked("lr", "step_epochs"),
        schedule=given.schedule or defaults.schedule,
        optimizer=given.optimizer or defaults.optimizer,
        optimizer_args=given.optimizer_args or {},
        overrides=[
            Override(**entry) if isinstance(entry, dict) else entry for entry in given.overrides or []
        ],
        defaults=defaults,
    )
    return Settings(
        seed=context.seed,
        tasks=list(context.classes),
        backbone=spec,
        preprocess=preprocess,
        pretrained=pretrained,
        defaults=defaults,
        recipe=recipe,
        label_smoothing=defaults.label_smoothing if given.label_smoothing is None else given.label_smoothing,
        statistics=given.statistics is not False,
        compile=given.compile or given.cuda_graphs,
        spelled_out=given.spelled_out,
        **given.picked("steps", "patience", "clip_norm", "recalibrate", "channels_last", "cuda_graphs"),
    )

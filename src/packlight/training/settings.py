"""The settings of every method. They are resolved once, before anything is built, and never change."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from packlight.networks.backbones import BackboneSpec, native_input, sized
from packlight.networks.classifier import Preprocess
from packlight.norm.freeze import frozen_tensors
from packlight.training.arguments import Arguments
from packlight.training.recipe import Override, Recipe


@dataclass(frozen=True)
class Context:
    """All that settings depend on beside the arguments and the pack that is added to."""

    seed: int
    classes: dict[str, list[str]]  # By task, in order.
    image_size: int | None
    held_out: bool  # Whether every task is validated on held-out training images.
    checkpoint: dict[str, Any] | None = None  # The `identity` and `origin` of the one that will be loaded.


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What `TaskModule`'s arguments come to, with every default filled in."""

    seed: int
    tasks: list[str]
    backbone: BackboneSpec
    preprocess: Preprocess
    pretrained: bool
    recipe: Recipe
    clip_norm: float
    label_smoothing: float
    recalibrate: bool | None  # None leaves it to the length of each phase.
    channels_last: bool
    compile: bool
    cuda_graphs: bool
    frozen: frozenset[str] | None  # None leaves it to the backbone's factory.
    spelled_out: frozenset[str]

    def frozen_in(self, backbone: nn.Module) -> frozenset[str]:
        """The keys of the backbone's tensors that this run must leave as they are."""
        return frozen_tensors(backbone) if self.frozen is None else self.frozen


def resolve_settings(given: Arguments, context: Context) -> Settings:
    spec = BackboneSpec(given.backbone or "convnet", given.backbone_args or {})
    size, mean, std = native_input(spec, given.pretrained)
    size = context.image_size or size
    return settings_for(given, context, sized(spec, size), Preprocess(size, size, mean=mean, std=std))


def settings_for(given: Arguments, context: Context, spec: BackboneSpec, preprocess: Preprocess) -> Settings:
    """Like `resolve_settings`, where something else has decided the backbone and its input."""
    overrides = [Override(**entry) if isinstance(entry, dict) else entry for entry in given.overrides or []]
    saved = context.checkpoint
    return Settings(
        seed=context.seed,
        tasks=list(context.classes),
        backbone=spec,
        preprocess=preprocess,
        pretrained=given.pretrained,
        recipe=Recipe(
            given.epochs,
            given.lr,
            given.schedule,
            given.step_epochs,
            given.optimizer,
            given.optimizer_args or {},
            overrides,
        ),
        clip_norm=given.clip_norm,
        label_smoothing=given.label_smoothing,
        recalibrate=given.recalibrate,
        channels_last=given.channels_last,
        compile=given.compile or given.cuda_graphs,
        cuda_graphs=given.cuda_graphs,
        # A run keeps the layers that it began with. Release 0.1 trained all of them.
        frozen=frozenset(saved["identity"].get("frozen") or ()) if saved else None,
        spelled_out=given.spelled_out,
    )

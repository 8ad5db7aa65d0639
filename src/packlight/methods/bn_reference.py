"""Train with the reference BatchNorm, with torch's or with none, and watch what it does."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from packlight.data.batches import Batch
from packlight.errors import require
from packlight.methods.classifier import Classifier
from packlight.networks.backbones import WITHOUT_BATCHNORM, Backbone
from packlight.networks.classifier import Preprocess
from packlight.networks.state import evaluating
from packlight.networks.surgery import remove_batchnorm
from packlight.networks.taps import Survey, tapped
from packlight.norm.monitor import Monitor
from packlight.norm.reference import ReferenceBatchNorm, batchnorm_layers, use_reference_layers
from packlight.training.settings import Context, Settings
from packlight.training.trainer_settings import synchronises_batchnorm


@dataclass(frozen=True, kw_only=True)
class ReferenceSettings(Settings):
    layer: str
    watch: list[str] | None  # None is the last BatchNorm's place.
    watch_channel: int
    percentiles: list[float]


class BNReference(Classifier):
    """Trains one task with a BatchNorm of your choice, and logs its statistics and activations."""

    suits_mixed_precision = False  # Its measurements would show bfloat16's rounding.
    settings: ReferenceSettings

    def __init__(
        self,
        *,
        layer: Literal["reference", "torch", "none"] = "reference",
        watch: list[str] | None = None,
        watch_channel: int = 0,
        percentiles: list[float] | None = None,
        **kwargs: Any,
    ) -> None:
        """Trains one task with a BatchNorm of your choice.

        Args:
            layer: What stands where the backbone has BatchNorm: the reference layer, torch's, or nothing.
            watch: The layers whose outputs' percentiles are logged. Null is the last BatchNorm's place.
            watch_channel: Which channel of those outputs.
            percentiles: Which percentiles. Null is 15, 50 and 85.
        """
        super().__init__(**kwargs)
        self.arguments.add(BNReference.__init__, locals())
        require(
            not (self.arguments.compile or self.arguments.cuda_graphs),
            "BNReference watches layers as they run, which compile would hide.",
        )
        require(
            layer in ("reference", "torch", "none"), f"layer must be reference, torch or none, not {layer!r}."
        )
        require(
            all(0 <= p <= 100 for p in percentiles or []),
            f"percentiles run from 0 to 100, not {percentiles}.",
        )

    def resolve(self, context: Context) -> ReferenceSettings:
        common, given = super().resolve(context), self.arguments
        return ReferenceSettings(
            # Unasked, recalibrating would hide what the layer itself did.
            **vars(replace(common, recalibrate=bool(common.recalibrate))),
            **given.picked("layer", "watch", "watch_channel"),
            percentiles=[15.0, 50.0, 85.0] if given.percentiles is None else given.percentiles,
        )

    def build(self, training: bool) -> tuple[Backbone, Preprocess]:
        backbone, preprocess = super().build(training)
        places = list(batchnorm_layers(backbone.network))
        require(
            places or self.settings.layer == "none",
            f"backbone {backbone.spec.name!r} has no BatchNorm. Choose another, or set layer to none.",
        )
        self._watched = places[-1:] if self.settings.watch is None else self.settings.watch
        if (
            self.settings.layer == "reference"
        ):  # Its keys are torch's, so the pack opens with torch's faster layer.
            use_reference_layers(backbone.network)
        elif self.settings.layer == "none":
            remove_batchnorm(backbone.network)
            spec = replace(backbone.spec, args={**backbone.spec.args, WITHOUT_BATCHNORM: True})
            backbone = replace(backbone, spec=spec)
        return backbone, preprocess

    def prepare_method(self, training: bool) -> None:
        survey = Survey(self.backbone, self.multihead.blank_images(2), "backbone")
        for name in self._watched:
            channels = survey.shape(name)[0]
            require(
                0 <= self.settings.watch_channel < channels,
                f"watch_channel is {self.settings.watch_channel}, and {name!r} has {channels} channels.",
            )

    def on_fit_start(self) -> None:
        for layer in self.backbone.modules():
            if isinstance(layer, ReferenceBatchNorm):
                layer.sync = layer.sync or synchronises_batchnorm(self.trainer)

    def on_train_epoch_start(self) -> None:
        self._monitor = Monitor()

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        every = self.trainer.log_every_n_steps or self.trainer.num_training_batches  # type: ignore[attr-defined]
        with self._monitor.watching(self.backbone) if batch_idx % every == 0 else nullcontext():
            return super().training_step(batch, batch_idx)

    def epoch_metrics(self) -> dict[str, float]:
        metrics = super().epoch_metrics() | {f"bn_{name}": v for name, v in self._monitor.summary().items()}
        for name, values in self._watched_activations().items():
            found = np.percentile(values.numpy(), self.settings.percentiles).tolist()
            metrics |= {
                f"p{p:g}_{name}": value for p, value in zip(self.settings.percentiles, found, strict=True)
            }
        return metrics

    def _watched_activations(self) -> dict[str, Tensor]:
        """The watched channel of each watched layer, in eval mode on validation images."""
        seen: dict[str, list[Tensor]] = {name: [] for name in self._watched}
        with evaluating(self), tapped(self.backbone, seen) as taps:
            for images in self.data.sample_images(self.phase.tasks, "val", self.device):
                self.embed(images)
                for name, values in seen.items():
                    values.append(taps[name][:, self.settings.watch_channel].flatten().float().cpu())
        return {name: torch.cat(values) for name, values in seen.items()}

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "layer": self.settings.layer}

"""A teacher: any trained network, and the outputs that it gives. No module adopts it, as it is none."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packlight.devices import sent
from packlight.distill.distiller import Outputs
from packlight.errors import PacklightError
from packlight.networks.classifier import Shape
from packlight.networks.taps import Survey, tapped
from packlight.norm import fold_batchnorm
from packlight.seeds import generator


@dataclass
class Teacher:
    """Held apart from the student, it is never trained, saved, put in train mode or wrapped by DDP."""

    network: nn.Module
    shape: Shape  # Of the images that it takes.
    classes: list[str]  # Empty where nobody has named them.
    fingerprint: str
    columns: list[int] | None = None
    taps: Sequence[str] = ()
    needs_logits: bool = True

    def __post_init__(self) -> None:
        self.network.eval().requires_grad_(False).to(memory_format=torch.channels_last)

    @property
    def size(self) -> int:
        """The side of a square with as many pixels."""
        return round(math.sqrt(math.prod(self.shape)))

    @property
    def backbone(self) -> nn.Module:
        return self.network.get_submodule("backbone")

    def match_classes(self, classes: list[str]) -> bool:
        """Whether the teacher knows all these classes. If so, `class_logits` come in their order."""
        if set(classes) <= set(self.classes):
            self.columns = [self.classes.index(name) for name in classes]
        return self.columns is not None

    def survey(self) -> tuple[Survey, int]:
        """The layers that can be tapped, and the number of logits."""
        blank = next(self.network.parameters()).new_zeros(2, 3, *self.shape)
        return Survey(self.backbone, blank, "teacher"), self.network(blank).shape[1]

    def narrow_to(self, taps: Sequence[str], needs_logits: bool) -> None:
        """From now on compute only these outputs, with BatchNorm folded wherever that leaves them alone."""
        self.taps, self.needs_logits = taps, needs_logits
        example = torch.rand(2, 3, *self.shape, generator=generator("teacher"))
        with suppress(PacklightError):  # A network that cannot be folded teaches as it is.
            self.network = fold_batchnorm(self.network, example, [f"backbone.{name}" for name in taps])
        self.network.to(memory_format=torch.channels_last)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Outputs:
        """The teacher's view of the student's augmented images, at its own size, mean and deviation."""
        images = self._sized(images)
        logits = images.new_empty(len(images), 0)
        with tapped(self.backbone, self.taps, stop=not self.needs_logits) as outputs:
            logits = self.network(images)
        has_classes = self.needs_logits and self.columns is not None
        return Outputs(outputs, logits, self._in_class_order(logits) if has_classes else None)

    @torch.no_grad()
    def classify(self, images: Tensor) -> Tensor:
        """The number of the student's class that it takes each image for."""
        return self._in_class_order(self.network(self._sized(images))).argmax(1)

    def _in_class_order(self, logits: Tensor) -> Tensor:
        return logits[:, sent(torch.tensor(self.columns), logits.device)]

    def _sized(self, images: Tensor) -> Tensor:
        if images.shape[-2:] == self.shape:
            return images
        shrinks = any(given > own for given, own in zip(images.shape[-2:], self.shape, strict=True))
        return F.interpolate(images, self.shape, mode="bilinear", antialias=shrinks)

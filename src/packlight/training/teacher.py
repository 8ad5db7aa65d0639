"""A teacher: a task of a pack, or a pretrained network. It is no `nn.Module`, so no module adopts it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packlight.distill.distiller import Outputs
from packlight.errors import PacklightError, listing, require
from packlight.files import user_path
from packlight.inference.pack import Pack, load_pack
from packlight.networks.backbones import BackboneSpec, build_network, native_input, sized, trial_pass
from packlight.networks.classifier import Standardise, classifier
from packlight.networks.taps import Survey, tapped
from packlight.norm import fold_batchnorm
from packlight.seeds import generator

SELF = "self"  # As a task's teacher: its own network before pruning.


@dataclass
class Teacher:
    """Held apart from the student, it is never trained, saved, put in train mode or wrapped by DDP."""

    network: nn.Module
    size: int
    classes: list[str]  # Empty for a pretrained network, whose class names are not the user's.
    fingerprint: str
    columns: list[int] | None = None
    taps: Sequence[str] = ()
    needs_logits: bool = True

    def __post_init__(self) -> None:
        self.network.eval().requires_grad_(False).to(memory_format=torch.channels_last)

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
        blank = next(self.network.parameters()).new_zeros(2, 3, self.size, self.size)
        return Survey(self.backbone, blank, "teacher"), self.network(blank).shape[1]

    def narrow_to(self, taps: Sequence[str], needs_logits: bool) -> None:
        """From now on compute only these outputs, with BatchNorm folded wherever that leaves them alone."""
        self.taps, self.needs_logits = taps, needs_logits
        example = torch.rand(2, 3, self.size, self.size, generator=generator("teacher"))
        with suppress(PacklightError):  # A network that cannot be folded teaches as it is.
            self.network = fold_batchnorm(self.network, example, [f"backbone.{name}" for name in taps])
        self.network.to(memory_format=torch.channels_last)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Outputs:
        """The teacher's view of the student's augmented images, at its own size, mean and deviation."""
        if images.shape[-1] != self.size:
            images = F.interpolate(images, self.size, mode="bilinear", antialias=images.shape[-1] > self.size)
        logits = images.new_empty(len(images), 0)
        with tapped(self.backbone, self.taps, stop=not self.needs_logits) as outputs:
            logits = self.network(images)
        has_classes = self.needs_logits and self.columns is not None
        return Outputs(outputs, logits, logits[:, self.columns] if has_classes else None)


def names_a_pack(teacher: str) -> bool:
    is_path = teacher.endswith(".safetensors") or Path(teacher).name != teacher
    return is_path or (teacher != SELF and user_path(teacher).is_file())


def load_teacher(
    name: str, task: str | None, size: int | None, allow_import: bool, learner: str | None = None
) -> Teacher:
    """From a pack's path, or from the name of a backbone that has pretrained weights.

    Without `task`, a pack's only task teaches, or else the one that is named like the `learner`.
    """
    require(name != SELF, "only a task that PackNetTask prunes can be its own teacher.")
    if not names_a_pack(name):
        require(task is None, f"teacher_task is for a pack, and there is no pack file {name!r}.")
        spec = BackboneSpec(name)
        native, mean, std = native_input(spec, pretrained=True)
        network = build_network(sized(spec, size or native), pretrained=True)
        trial_pass(spec, network, size or native)
        return Teacher(classifier(Standardise(mean, std), network, nn.Identity()), size or native, [], name)
    pack = load_pack(name, allow_import)
    task = learner if task is None and learner in pack.tasks else task
    require(
        task is not None or len(pack.tasks) == 1,
        f"the teacher's pack has several tasks. Set teacher_task to one of {listing(pack.tasks, 50)}.",
    )
    return teacher_in(pack, pack.tasks[0] if task is None else task, size)


def teacher_in(pack: Pack, task: str, size: int | None) -> Teacher:
    packed = pack.task(task)
    require(
        size in (None, packed.preprocess.size),
        "teacher_size is for a pretrained teacher; a pack has its own.",
    )
    return Teacher(pack.network(packed.name), packed.preprocess.size, packed.classes, packed.seal)

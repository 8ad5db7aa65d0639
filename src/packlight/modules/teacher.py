"""A teacher: a task of a pack, or a pretrained network. It is no `nn.Module`, so no module adopts it."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packlight.distill.distiller import Outputs
from packlight.errors import listing, require
from packlight.files import user_path
from packlight.networks.backbones import BackboneSpec, build_network, native_input, sized, trial_pass
from packlight.networks.classifier import Standardise, classifier
from packlight.networks.taps import Survey, tapped
from packlight.pack.file import load_pack


@dataclass
class Teacher:
    """Held apart from the student, it is never trained, saved, put in train mode or wrapped by DDP."""

    network: nn.Module
    size: int
    classes: list[str]  # Empty for a pretrained network, whose class names are not the user's.
    fingerprint: str
    columns: list[int] | None = None

    def __post_init__(self) -> None:
        self.network.eval().requires_grad_(False).to(memory_format=torch.channels_last)
        self.backbone = self.network.get_submodule("backbone")

    def match_classes(self, classes: list[str]) -> bool:
        """Whether the teacher knows all these classes. If so, `class_logits` come in their order."""
        if set(classes) <= set(self.classes):
            self.columns = [self.classes.index(name) for name in classes]
        return self.columns is not None

    def survey(self) -> tuple[Survey, int]:
        """The layers that can be tapped, and the number of logits."""
        blank = next(self.network.parameters()).new_zeros(2, 3, self.size, self.size)
        return Survey(self.backbone, blank, "teacher"), self.network(blank).shape[1]

    @torch.no_grad()
    def __call__(self, images: Tensor, taps: list[str]) -> Outputs:
        """The teacher's view of the student's augmented images, at its own size, mean and deviation."""
        if images.shape[-1] != self.size:
            images = F.interpolate(images, self.size, mode="bilinear", antialias=images.shape[-1] > self.size)
        with tapped(self.backbone, taps) as outputs:
            logits = self.network(images)
        return Outputs(outputs, logits, None if self.columns is None else logits[:, self.columns])


def names_a_pack(teacher: str) -> bool:
    return teacher.endswith(".safetensors") or Path(teacher).name != teacher or user_path(teacher).is_file()


def load_teacher(name: str, task: str | None, size: int | None, allow_import: bool) -> Teacher:
    """From a pack's path, or from the name of a backbone that has pretrained weights."""
    if not names_a_pack(name):
        require(task is None, f"teacher_task is for a pack, and there is no pack file {name!r}.")
        spec = BackboneSpec(name)
        native, mean, std = native_input(spec, pretrained=True)
        network = build_network(sized(spec, size or native), pretrained=True)
        trial_pass(spec, network, size or native)
        return Teacher(classifier(Standardise(mean, std), network, nn.Identity()), size or native, [], name)
    pack = load_pack(name, allow_import)
    require(
        task is not None or len(pack.tasks) == 1,
        f"the teacher's pack has several tasks. Set teacher_task to one of {listing(pack.tasks, 50)}.",
    )
    packed = pack.task(pack.tasks[0] if task is None else task)
    require(
        size in (None, packed.preprocess.size),
        "teacher_size is for a pretrained teacher; a pack has its own.",
    )
    return Teacher(pack.network(packed.name), packed.preprocess.size, packed.classes, packed.seal)

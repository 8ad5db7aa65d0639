"""The tasks of a pack, and the network of each."""

from dataclasses import replace
from typing import Self

import torch
from torch import nn

from packlight.errors import PacklightError, listing, require
from packlight.inference.predictor import Predictor
from packlight.inference.switcher import TaskSwitcher
from packlight.networks.backbones import Backbone, build_headless
from packlight.networks.classifier import Preprocess, Standardise, classifier
from packlight.networks.from_torchvision import require_input_scaling
from packlight.networks.state import State, assign, snapshot, state_of
from packlight.pack.records import Contents, TaskRecord
from packlight.seeds import seeded

Device = torch.device | str


def check_fits(backbone: nn.Module, contents: Contents) -> None:
    """Refuse a backbone that is not the one that was trained, as after a change in a factory or a library."""
    if contents.base or any(task.results.get("pretrained") for task in contents.tasks[:1]):
        require_input_scaling(contents.spec.name, contents.spec.args)
    built = {key: tensor.shape for key, tensor in state_of(backbone).items()}
    stored = {key: tensor.shape for key, tensor in {**contents.weights, **contents.shared}.items()}
    unlike = sorted({key for key, _ in built.items() ^ stored.items()})
    require(
        not unlike,
        f"{contents.spec.name!r} no longer builds this pack's network: {listing(unlike, 3)} differ.",
    )


def usable_device(name: Device) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise PacklightError(f"cannot use the device {name!r}: {str(error).partition('.')[0]}.") from None


class TaskNetworks:
    """The part of `Pack` that evaluation and export build on."""

    def __init__(self, contents: Contents, allow_import: bool = False, path: str | None = None) -> None:
        self.contents, self.path = contents, path
        self._allow_import, self._predictors = allow_import, dict[str, Predictor]()

    @property
    def tasks(self) -> list[str]:
        """Task names, in the order they were added."""
        return [task.name for task in self.contents.tasks]

    def task(self, name: str) -> TaskRecord:
        """The head, seal, recorded results and other records of a task."""
        return self.contents.task(name)

    def named_or_only(self, name: str | None) -> str:
        """That task's name, or without one the pack's only task."""
        require(
            name is not None or len(self.tasks) == 1,
            f"the pack has several tasks. Choose one with --task: {listing(self.tasks, 50)}.",
        )
        return self.task(self.tasks[0] if name is None else name).name

    def number(self, name: str) -> int:
        """The task's number in the owner maps, from 1."""
        return self.contents.number(name)

    def classes(self, name: str) -> list[str]:
        """Class names, in logit order."""
        return list(self.task(name).classes)

    def preprocess(self, name: str) -> Preprocess:
        """How the task's images are resized, cropped and standardised."""
        return self.task(name).preprocess

    def state(self, name: str) -> State:
        """The backbone's tensors as this task sees them, under the backbone's own keys."""
        return snapshot(self.contents.seen_by(name))

    def network(self, name: str) -> nn.Module:
        """A new, plain network in eval mode: float RGB in [0, 1], N x 3 x height x width, to logits."""
        task = self.task(name).loaded()
        backbone = self.empty_backbone(name).network
        assign(backbone, self.contents.seen_by(name))
        weight = task.head["weight"]
        head = nn.utils.skip_init(nn.Linear, weight.shape[1], weight.shape[0], dtype=weight.dtype)
        assign(head, task.head)
        standardise = Standardise(task.preprocess.mean, task.preprocess.std).to(weight.dtype)
        return classifier(standardise, task.as_target().reader(backbone) or backbone, head).eval()

    def switcher(self) -> TaskSwitcher:
        """One network for all tasks, like `network(name)` after `.select(name)`. It starts on the last."""
        contents = self.contents.loaded()
        fitted = [task.name for task in contents.tasks if not task.as_target().learns]
        require(
            not fitted,
            f"a switcher only rewrites weights, and {listing(fitted)} needs more. Use `predictor`, or the "
            "pack `without` that task.",
        )
        return TaskSwitcher(self.network(self.tasks[-1]), contents)

    def predictor(self, device: Device = "cpu") -> Predictor:
        """Runs batches in which every row may belong to another task. Many threads may share it."""
        backbone = self.empty_backbone().network
        assign(backbone, self.contents.weights | self.contents.shared)
        return Predictor(backbone, self.contents, usable_device(device))

    def for_tasks(self, *names: str) -> Self:
        """What running these tasks needs. On a base the others are left out, and so never read."""
        alone = replace(self.contents, tasks=[*map(self.task, dict.fromkeys(names))])
        return type(self)(alone, self._allow_import) if self.contents.base else self

    def empty_backbone(self, name: str | None = None) -> Backbone:
        """The pack's architecture in the pack's dtype, checked against its tensors but not filled."""
        spec, task = self.contents.spec, self.contents.tasks[0] if name is None else self.task(name)
        self.contents.require_base()
        spec.check_import(self._allow_import)
        with seeded("pack"):  # Loading leaves the caller's random stream alone.
            backbone = build_headless(spec, task.preprocess.size)
        check_fits(backbone.network, self.contents)
        backbone.network.to(task.head["weight"].dtype)
        return backbone

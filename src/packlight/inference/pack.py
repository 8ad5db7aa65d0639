"""A pack in memory: the network of each task."""

import os

import torch
from torch import nn

from packlight.errors import listing, require
from packlight.inference.predictor import Predictor
from packlight.inference.switcher import TaskSwitcher
from packlight.networks.backbones import Backbone, build_backbone
from packlight.networks.classifier import Preprocess, Standardise, classifier
from packlight.networks.state import State, assign, snapshot, state_of
from packlight.pack.format import read_pack
from packlight.pack.records import Contents, TaskRecord
from packlight.seeds import seeded


def check_fits(backbone: nn.Module, contents: Contents) -> None:
    """Refuse a backbone whose tensors are not the pack's, as after a change in a factory or a library."""
    built = {key: tensor.shape for key, tensor in state_of(backbone).items()}
    stored = {key: tensor.shape for key, tensor in {**contents.weights, **contents.shared}.items()}
    unlike = sorted({key for key, _ in built.items() ^ stored.items()})
    require(
        not unlike,
        f"{contents.spec.name!r} no longer builds this pack's network: {listing(unlike, 3)} differ.",
    )


class Pack:
    """Many tasks in one backbone. Get one from `packlight.load_pack`."""

    def __init__(self, contents: Contents, allow_import: bool = False) -> None:
        self.contents = contents
        self._allow_import = allow_import

    @property
    def tasks(self) -> list[str]:
        """Task names, in the order they were added."""
        return [task.name for task in self.contents.tasks]

    def task(self, name: str) -> TaskRecord:
        """The head, seal, recorded results and other records of a task."""
        return self.contents.tasks[self.number(name) - 1]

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
        """A new, plain network in eval mode: float RGB in [0, 1], N x 3 x size x size, to logits."""
        task = self.task(name)
        backbone = self.empty_backbone().network
        assign(backbone, self.contents.seen_by(name))
        weight = task.head["weight"]
        head = nn.utils.skip_init(nn.Linear, weight.shape[1], weight.shape[0], dtype=weight.dtype)
        assign(head, task.head)
        standardise = Standardise(task.preprocess.mean, task.preprocess.std).to(weight.dtype)
        return classifier(standardise, backbone, head).eval()

    def switcher(self) -> TaskSwitcher:
        """One network for all tasks, like `network(name)` after `.select(name)`. It starts on the last."""
        return TaskSwitcher(self.network(self.tasks[-1]), self.contents)

    def predictor(self, device: torch.device | str = "cpu") -> Predictor:
        """Runs batches in which every row may belong to another task. Many threads may share it."""
        backbone = self.empty_backbone().network
        assign(backbone, self.contents.weights | self.contents.shared)
        return Predictor(backbone, self.contents, device)

    def empty_backbone(self) -> Backbone:
        """The pack's architecture in the pack's dtype, checked against its tensors but not filled."""
        spec, first = self.contents.spec, self.contents.tasks[0]
        spec.check_import(self._allow_import)
        with seeded("pack"):  # Loading leaves the caller's random stream alone.
            backbone = build_backbone(spec, first.preprocess.size)
        check_fits(backbone.network, self.contents)
        backbone.network.to(first.head["weight"].dtype)
        return backbone


def load_pack(path: str | os.PathLike[str], allow_import: bool = False) -> Pack:
    """Read a pack and check its seals. Nothing is unpickled.

    Args:
        path: The pack file.
        allow_import: Let the pack import the user's factory that it names as its backbone. Built-in,
            timm and torchvision architectures need no such permission.
    """
    return Pack(read_pack(path), allow_import)

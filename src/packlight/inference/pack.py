"""A pack in memory: the network of each task."""

import os
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import nn

from packlight.errors import listing, require
from packlight.files import user_path
from packlight.inference.predictor import Predictor
from packlight.inference.switcher import TaskSwitcher
from packlight.networks.backbones import Backbone, build_headless
from packlight.networks.classifier import Preprocess, Standardise, classifier
from packlight.networks.from_torchvision import require_input_scaling
from packlight.networks.state import State, assign, snapshot, state_of
from packlight.pack import editing
from packlight.pack.format import is_pack, read_pack, save_pack
from packlight.pack.records import Contents, TaskRecord
from packlight.pack.seal import verify_seals
from packlight.seeds import seeded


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


class Pack:
    """Many tasks in one backbone. Get one from `packlight.load_pack`."""

    def __init__(self, contents: Contents, allow_import: bool = False, path: str | None = None) -> None:
        self.contents, self.path = contents, path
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
        task = self.task(name).loaded()
        backbone = self.empty_backbone(name).network
        assign(backbone, self.contents.seen_by(name))
        weight = task.head["weight"]
        head = nn.utils.skip_init(nn.Linear, weight.shape[1], weight.shape[0], dtype=weight.dtype)
        assign(head, task.head)
        standardise = Standardise(task.preprocess.mean, task.preprocess.std).to(weight.dtype)
        return classifier(standardise, backbone, head).eval()

    def switcher(self) -> TaskSwitcher:
        """One network for all tasks, like `network(name)` after `.select(name)`. It starts on the last."""
        return TaskSwitcher(self.network(self.tasks[-1]), self.contents.loaded())

    def predictor(self, device: torch.device | str = "cpu") -> Predictor:
        """Runs batches in which every row may belong to another task. Many threads may share it."""
        backbone = self.empty_backbone().network
        assign(backbone, self.contents.weights | self.contents.shared)
        return Predictor(backbone, self.contents, device)

    def verify(self) -> None:
        """Check every task now. On a base, a task is otherwise checked when it is first used."""
        verify_seals(self.contents)

    def without(self, *names: str) -> "Pack":
        """A new pack without these tasks."""
        contents = editing.without(self.contents, names)
        require(contents.tasks, "that would leave a pack without any task.")
        return Pack(contents, self._allow_import)

    def only(self, *names: str) -> "Pack":
        """A new pack with only these tasks, in the order that they have here."""
        kept = {self.task(name).name for name in names}
        return self.without(*(name for name in self.tasks if name not in kept))

    def for_task(self, name: str) -> "Pack":
        """What running one task needs. On a base the others are left out, and so never read."""
        task = self.task(name)
        return Pack(replace(self.contents, tasks=[task]), self._allow_import) if self.contents.base else self

    def renamed(self, name: str, new_name: str) -> "Pack":
        """A new pack in which a task has another name."""
        return Pack(editing.renamed(self.contents, name, new_name), self._allow_import)

    def without_base(self) -> "Pack":
        """A new pack of the tasks alone. They run again once it is merged with a pack on the same base."""
        return Pack(editing.without_base(self.contents), self._allow_import)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the pack. It replaces an earlier pack in one step, and never another kind of file."""
        file = user_path(path)
        require(
            not file.exists() or is_pack(file) or (file.is_file() and not file.stat().st_size),
            f"{file} exists and is not a pack, so it is not replaced. Choose another name.",
        )
        save_pack(self.contents, file.resolve())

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


def open_pack(path: str | os.PathLike[str]) -> Pack:
    """A pack to inspect, edit or add to. For that, its network need not be one that can be built."""
    return Pack(read_pack(path), path=os.fspath(path))


def load_pack(
    path: str | os.PathLike[str], allow_import: bool = False, backbone: nn.Module | None = None
) -> Pack:
    """Open a pack. Nothing is unpickled, and a task's seal is checked before the task is used.

    Args:
        path: The pack file.
        allow_import: Let the pack import the user's factory that it names as its backbone. Built-in,
            timm and torchvision architectures need no such permission.
        backbone: For a pack that was trained on your own module: one like it, with any weights.
    """
    contents = read_pack(path)
    contents.spec = replace(contents.spec, module=backbone)
    if not contents.lacks_base:
        contents.spec.require_module()
    pack = Pack(contents, allow_import, os.fspath(path))
    if backbone is not None and not contents.lacks_base:
        pack.empty_backbone()  # One that does not fit is refused now.
    return pack


def merge(packs: Iterable[Pack], replace: bool = False) -> Pack:
    """A new pack with the tasks of all these, in order. They must be on the same base.

    Args:
        packs: Packs from `load_pack`, with or without their base.
        replace: Let a later task take the place of an earlier one of the same name, which is else an error.
    """
    contents, labels, allowed = list[Contents](), list[str](), False
    for number, pack in enumerate(packs, start=1):
        # One copy of the base is enough, however many packs bring it.
        has_one = pack.contents.base and any(not earlier.lacks_base for earlier in contents)
        contents.append(editing.without_base(pack.contents) if has_one else pack.contents)
        labels.append(pack.path or f"pack {number}")
        allowed |= pack._allow_import
    return Pack(editing.merged(contents, labels, replace), allowed)

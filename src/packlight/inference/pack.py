"""A pack in memory, with all that a user can do with it."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from packlight.data.layouts.reading import Choices
from packlight.errors import require
from packlight.files import as_given, user_path
from packlight.images.decoding import Given
from packlight.images.listing import images_in
from packlight.inference.answers import Asking
from packlight.inference.evaluation import Evaluator, Scores, counterpart
from packlight.inference.export import export_int8, export_standalone, export_task
from packlight.inference.labelling import Labeller
from packlight.inference.predictor import Predictor
from packlight.inference.quantising import Quantised
from packlight.inference.reviewing import review_images
from packlight.inference.task_networks import Device, TaskNetworks
from packlight.pack import editing
from packlight.pack.format import is_pack, read_pack, save_pack
from packlight.pack.records import Contents
from packlight.pack.seal import verify_seals
from packlight.targets.classes import RANKED

log = logging.getLogger(__name__)

_BATCH = 64


class Pack(TaskNetworks):
    """Many tasks in one backbone. Get one from `packlight.fit` or `packlight.load_pack`."""

    @property
    def results(self) -> dict[str, dict[str, Any]]:
        """By task, the scores that were recorded when it was trained."""
        return {task.name: deepcopy(task.results) for task in self.contents.tasks}

    def predict(
        self,
        images: Sequence[Given],
        task: str | Sequence[str | None] | None = None,
        device: Device = "cpu",
        **options: Any,
    ) -> list[dict[str, Any]]:
        """For each image, what `packlight predict` prints. The arguments are those of `Predictor.predict`."""
        return self._kept_predictor(device).predict(images, task, **options)

    def embed(self, images: Sequence[Given], task: str | None = None, device: Device = "cpu") -> Tensor:
        """N x features on the CPU: what the task's head gets, or without a task the pack's shared ones."""
        return self._kept_predictor(device).embed(images, task)

    def _kept_predictor(self, device: Device) -> Predictor:
        if str(device) not in self._predictors:
            self._predictors[str(device)] = self.predictor(device)
        return self._predictors[str(device)]

    def evaluate(
        self,
        path: str | os.PathLike[str],
        task: str | None = None,
        split: str | None = None,
        device: Device = "cpu",
        thresholds: Mapping[str, float] | None = None,
        against: "Pack | None" = None,
        **choices: Any,
    ) -> Scores:
        """What `packlight evaluate --json` prints for the labelled images at `path`.

        Without `task`, each image's task is found. `against` is another pack to compare with. `choices` are a
        task entry's `layout`, `table` and so on.
        """
        asking, images = (
            Asking(RANKED, thresholds=thresholds or {}),
            (as_given(path), split, Choices(**choices)),
        )
        labeller = Labeller(self, [] if task is None else [task], device, asking)
        evaluator = Evaluator(labeller, *images)
        if against is not None:
            other = Labeller(against, counterpart(against, labeller.task), device, asking)
            evaluator.compare_with(Evaluator(other, *images))
        evaluation = evaluator.run(_BATCH)
        for note in (*evaluator.notes, *evaluation.unreadable):
            log.warning("Note: %r", note)
        return evaluator.scores(evaluation)

    def review(
        self, path: str | os.PathLike[str], task: str | None = None, device: Device = "cpu", **choices: Any
    ) -> dict[str, Any]:
        """What `packlight review --json` prints for a task's training images at `path`."""
        found = review_images(
            self, self.named_or_only(task), Path(as_given(path)), Choices(**choices), device
        )
        for note in (*found.notes, *found.unreadable):
            log.warning("Note: %r", note)
        return found.to_dict()

    def export(
        self,
        task: str,
        path: str | os.PathLike[str],
        int8: str | os.PathLike[str] | None = None,
        standalone: bool = False,
    ) -> Quantised | None:
        """Write a task as a dense `.safetensors` or `.onnx` file.

        With `int8`, a folder of images, it is quantised on those, and what was measured of it is returned.
        A `standalone` file takes an image of any size, and gives the scores and the distance of `predict`.
        """
        if int8 is None:
            (export_standalone if standalone else export_task)(self, task, user_path(path))
            return None
        require(not standalone, "a standalone file is not quantised. Give --int8 or --standalone.")
        require(Path(as_given(int8)).is_dir(), f"--int8 takes a folder of images, not {int8}.")
        return export_int8(self, task, user_path(path), images_in(Path(as_given(int8))))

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

"""Teachers for the tasks of a run: packs, pretrained networks, or a task itself before pruning."""

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from packlight.data.batches import Batch, TaughtBatch
from packlight.data.datamodule import data_of
from packlight.data.store import Store
from packlight.distill.distiller import Outputs
from packlight.distill.mixing import Mixer
from packlight.images.augment import centre_crop
from packlight.inference.pack import Pack
from packlight.networks.classifier import as_floats
from packlight.networks.head_fitting import balanced
from packlight.networks.state import snapshot, state_of
from packlight.networks.taps import Survey, tapped
from packlight.pack.ledger import Ledger
from packlight.pack.records import Contents, TaskRecord
from packlight.packnet.ownership import uniform_owners
from packlight.report.text import printable
from packlight.training.defaults import Defaults
from packlight.training.distillation import Distillation, DistillationSettings
from packlight.training.multihead import Multihead
from packlight.training.part import AddedLoss, Part, Shown, Step
from packlight.training.schedule import Phase, Progress
from packlight.training.teacher import SELF, Teacher, teacher_in

log = logging.getLogger(__name__)
_SCORED, _NEAR_CHANCE = 500, 0.15


class Teachers(Part):
    """Adds a task's distillation losses, and keeps only that task's teacher in memory.

    The module must hold the distillers, as `distiller`, so that they are saved and shared between ranks.
    """

    def __init__(self, multihead: Multihead, progress: Progress, defaults: Defaults) -> None:
        self._multihead, self._progress, self._defaults = multihead, progress, defaults
        self._scored: set[str] = set()
        self.by_task: dict[str, Distillation] = {}  # Empty outside `fit`: scoring needs no teacher.

    def add(
        self, task: str, classes: list[str], settings: DistillationSettings, load: Callable[[], Teacher]
    ) -> Distillation:
        """Check a task's teacher against the student, and print the terms of the loss."""
        images, head = self._multihead.blank_images(2), self._multihead.heads[task]
        student = Survey(self._multihead.backbone, images, "student")
        features: Any = head.in_features
        added = self.by_task[task] = Distillation(settings, load, classes, student, features, self._defaults)
        added.distiller.to(images.dtype)
        if len(self.by_task) > 1:
            added.unload()
        log.info("%s learns from %s:\n%s\n", printable(task), printable(settings.name), added.overview)
        return added

    def of(self, phase: Phase) -> Distillation | None:
        """What a phase trains with. A task can teach itself only once it has been trained."""
        found = self.by_task.get(phase.task)
        return None if found and found.settings.teacher == SELF and phase.name != "retrain" else found

    def unused_settings(self) -> dict[str, str]:
        """The settings of a loss that no task has."""
        losses = {term.loss for one in self.by_task.values() for term in one.distiller.terms}
        users = {"temperature": ["kd", "dkd"], "dkd_beta": ["dkd"], "variance_lr_factor": ["vid", "vid_lp"]}
        return {
            name: f"the losses include no {' or '.join(wanted)}"
            for name, wanted in users.items()
            if losses.isdisjoint(wanted)
        }

    def trainable(self, phase: Phase) -> Iterable[nn.Parameter]:
        return current.distiller.parameters() if (current := self.of(phase)) else ()

    def special_groups(self) -> list[dict[str, Any]]:
        return current.variance_groups() if (current := self.of(self._progress.phase)) else []

    def on_train_start(self, *_: Any) -> None:
        # The same hooks and dict for every step of every task, so that a compiled pass stays valid.
        names = [name for one in self.by_task.values() for name in one.distiller.student_taps]
        self._hooks = ExitStack()
        self._taps = self._hooks.enter_context(tapped(self._multihead.backbone, names))

    def on_train_epoch_start(self, *_: Any) -> None:
        current = self.of(self._progress.phase)
        for one in self.by_task.values():
            if one is not current:
                one.unload()
        if current:
            current.teacher.network.to(self._multihead.device)
            if current.same_classes and current.settings.teacher != SELF and self.trainer.is_global_zero:
                self._score_once(self._progress.phase.task, current.teacher)

    def _score_once(self, task: str, teacher: Teacher) -> None:
        """A teacher near chance has nearly always been given the wrong input or order of classes."""
        if task in self._scored:
            return
        self._scored.add(task)
        own = data_of(self.trainer).tasks[task]
        samples = own.stores["val"].samples
        samples = samples.take(balanced(samples.labels, _SCORED, 1))
        store, device = Store(samples, own.preprocess.at(teacher.size)), self._multihead.device
        batches = (
            centre_crop(store.pixels(rows), teacher.size) for rows in torch.arange(len(store)).split(32)
        )
        found = torch.cat([teacher.classify(as_floats(batch).to(device)).cpu() for batch in batches])
        top1, chance = float((found.numpy() == samples.labels).mean()), 1 / len(own.classes)
        score = f"The teacher of {printable(task)} scores {top1:.1%} on {len(found):,} validation images"
        if top1 < chance + _NEAR_CHANCE * (1 - chance):
            log.warning(
                "%s, which is near chance. Check its preprocessing and the order of its classes.", score
            )
        else:
            log.info("%s.\n", score)

    def on_train_end(self, *_: Any) -> None:
        self._hooks.close()
        del self._hooks, self._taps

    def adds_loss(self) -> bool:
        return self.of(self._progress.phase) is not None

    def teacher_sizes(self) -> dict[str, int]:
        return {
            task: one.size if self._defaults.teacher_at_own_size else 0 for task, one in self.by_task.items()
        }

    def shown(self, batch: Batch) -> Shown:
        mixer, labels, views = Mixer.drawn(self.by_task[batch.task].mix), batch.labels, []
        for pixels in batch.views if isinstance(batch, TaughtBatch) else [batch.pixels]:
            images = as_floats(pixels)
            if mixer:  # Labelled images mix only with each other, so that their labels are known.
                images = torch.cat([mixer(own) for own in images.tensor_split([len(labels)]) if len(own)])
            views.append(images)
        weighted = [(labels, 1 - mixer.share), (labels.roll(1), mixer.share)] if mixer else [(labels, 1.0)]
        return Shown(views[0], weighted, views[-1])

    def added_loss(self, step: Step) -> AddedLoss:
        current = self.by_task[self._progress.phase.task]
        student = Outputs(self._taps, step.features, step.logits)
        images = step.images if step.for_teacher is None else step.for_teacher
        value, terms = current.distiller(current.teacher(images), student, step.labels)
        return AddedLoss(value, terms, current.task_weight)


class UnprunedNetwork(Part):
    """Keeps the network of a task that teaches itself, from before its pruning until its end."""

    def __init__(self, ledger: Ledger, record_of: Callable[[str], TaskRecord], tasks: list[str]) -> None:
        self._ledger, self._record_of, self._tasks = ledger, record_of, tasks
        self._kept: dict[str, Any] | None = None

    def teacher(self, task: str) -> Teacher:
        # Before training there is no such network yet, and one of the same shape serves for the checks.
        kept = self._kept or self._now(task)
        weights = {key: tensor for key, tensor in kept["backbone"].items() if key in self._ledger.owners}
        rest = {key: tensor for key, tensor in kept["backbone"].items() if key not in weights}
        record = TaskRecord.from_dict(kept["task"])
        contents = Contents(self._ledger.spec, weights, uniform_owners(weights, 1), rest, [record])
        return teacher_in(Pack(contents, allow_import=True), task, None)

    def _now(self, task: str) -> dict[str, Any]:
        record = self._ledger.recorded(self._record_of(task)).tasks[-1]
        return {"backbone": snapshot(state_of(self._ledger.backbone)), "task": record.to_dict()}

    def on_phase_end(self, _: Any, phase: Phase) -> None:
        self._kept = self._now(phase.task) if phase.name == "train" and phase.task in self._tasks else None

    def save(self) -> dict[str, Any]:
        return {"unpruned": self._kept}

    def load(self, saved: dict[str, Any]) -> None:
        self._kept = saved.get("unpruned")

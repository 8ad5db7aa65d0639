"""Teachers for the tasks of a run: packs, pretrained networks, or a task itself before pruning."""

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from packlight.data.batches import Batch
from packlight.data.datamodule import TaskInfo, data_of
from packlight.data.store import Store
from packlight.distill.checking import misleading
from packlight.distill.distiller import PAIR_LOSSES, SAME_CLASS_LOSSES, Outputs
from packlight.distill.mixing import Mixer
from packlight.errors import require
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
from packlight.training.distillation import Distillation
from packlight.training.multihead import Multihead
from packlight.training.part import AddedLoss, Part, Shown, Step
from packlight.training.plan import TeacherPlan
from packlight.training.schedule import Phase, Progress
from packlight.training.teacher import SELF, Teacher, teacher_in

log = logging.getLogger(__name__)
_SCORED, _FEWEST = 500, 50  # On fewer images, a good teacher may seem to be near chance.


class Teachers(Part):
    """Adds a task's distillation losses, and keeps only that task's teacher in memory.

    The module must hold the distillers, as `distiller`, so that they are saved and shared between ranks.
    """

    def __init__(self, multihead: Multihead, progress: Progress) -> None:
        self._multihead, self._progress = multihead, progress
        self.by_task: dict[str, Distillation] = {}  # Empty outside `fit`: scoring needs no teacher.

    def add(self, task: str, info: TaskInfo, plan: TeacherPlan, load: Callable[[], Teacher]) -> Distillation:
        """Check a task's teacher against the student, and print the terms of the loss."""
        require(
            info.as_target().competes or not any(map(plan.losses.get, SAME_CLASS_LOSSES)),
            f"kd and dkd compare classes, and the task's target is {info.target}. Use vid or vid_lp.",
        )
        images, head = self._multihead.blank_images(2, info.preprocess.shape), self._multihead.heads[task]
        student = Survey(self._multihead.backbone, images, "student")
        features: Any = head.in_features
        added = self.by_task[task] = Distillation(plan, load, info.classes, student, features)
        added.distiller.to(images.dtype)
        if len(self.by_task) > 1:
            added.unload()
        log.info("%s learns from %s:\n%s\n", printable(task), printable(plan.name), added.overview)
        return added

    def of(self, phase: Phase) -> Distillation | None:
        """What a phase trains with. A task can teach itself only once it has been trained."""
        found = self.by_task.get(phase.task)
        return None if found and found.plan.name == SELF and phase.name != "retrain" else found

    def unused_settings(self) -> dict[str, str]:
        """The settings of a loss that no task has."""
        losses = {term.loss for one in self.by_task.values() for term in one.distiller.terms}
        users = {"temperature": ["kd", "dkd"], "dkd_beta": ["dkd"], "variance_lr_factor": ["vid", "vid_lp"]}
        users |= {"mean_layers": ["vid"], "features_until": [*PAIR_LOSSES, "vid_lp"]}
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
        started = {
            phase.task for phase in self._progress.schedule.phases[: self._progress.position.phases_entered]
        }
        for task, one in self.by_task.items():
            if one.plan.knows_classes and one.plan.name != SELF and task not in started:
                self._check(task, one)
                if one is not self.of(self._progress.phase):
                    one.unload()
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

    def _check(self, task: str, distillation: Distillation) -> None:
        """Score a teacher, and refuse one whose logits would mislead its student."""
        own, device, teacher = data_of(self.trainer).tasks[task], self._multihead.device, distillation.teacher
        teacher.network.to(device)
        split, called = ("val", "validation") if len(own.stores["val"]) >= _FEWEST else ("train", "training")
        samples = own.stores[split].samples
        samples = samples.take(balanced(samples.labels, _SCORED, 1))
        store = Store(samples, own.preprocess.at(teacher.size))
        batches = (
            centre_crop(store.pixels(rows), store.preprocess) for rows in torch.arange(len(store)).split(32)
        )
        found = torch.cat([teacher.classify(as_floats(batch).to(device)).cpu() for batch in batches]).numpy()
        top1 = float((found == samples.labels).mean())
        score = f"teacher of {printable(task)} scores {top1:.1%} on {len(found):,} {called} images"
        fault = misleading(samples.labels, found, own.classes)
        require(
            not (fault and any(term.loss in SAME_CLASS_LOSSES for term in distillation.distiller.terms)),
            f"the {score}, {fault}. Check teacher_classes and teacher_preprocess, or choose `losses` without "
            "kd and dkd.",
        )
        log.info("The %s.\n", score)

    def on_train_end(self, *_: Any) -> None:
        self._hooks.close()
        del self._hooks, self._taps

    def adds_loss(self) -> bool:
        return self.of(self._progress.phase) is not None

    def teacher_sizes(self) -> dict[str, int]:
        student = self._multihead.image_size
        return {task: one.size if one.plan.at_own_size else student for task, one in self.by_task.items()}

    def shown(self, batch: Batch) -> Shown:
        mixer, labels, views = Mixer.drawn(self.by_task[batch.task].plan.mix), batch.labels, []
        for pixels in batch.views or [batch.pixels]:
            images = as_floats(pixels)
            if mixer:  # Labelled images mix only with each other, so that their labels are known.
                images = torch.cat([mixer(own) for own in images.tensor_split([len(labels)]) if len(own)])
            views.append(images)
        weighted = [(labels, 1 - mixer.share), (labels.roll(1, 0), mixer.share)] if mixer else [(labels, 1.0)]
        return Shown(views[0], weighted, views[-1])

    def added_loss(self, step: Step) -> AddedLoss:
        current = self.by_task[self._progress.phase.task]
        student = Outputs(self._taps, step.features, step.logits)
        images = step.images if step.for_teacher is None else step.for_teacher
        phase, epoch = self._progress.locate()
        with_features = epoch / phase.epochs < current.plan.features_until
        value, terms = current.distiller(
            partial(current.teacher, images), student, step.labels, with_features
        )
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

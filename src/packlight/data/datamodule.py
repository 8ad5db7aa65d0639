"""The LightningDataModule: the `data` section of a config."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, get_args

import cloudpickle
import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import Tensor

from packlight.data.batches import (
    Augment,
    Batch,
    Batches,
    Shard,
    batches_per_pass,
    plan_evaluation,
    plan_steps,
    plan_training,
)
from packlight.data.cache_space import DISK_GB, Lease
from packlight.data.checks import describe
from packlight.data.layouts.reading import Choices
from packlight.data.opened import Stores, Task
from packlight.data.splitting import UNLABELLED, Apart, HoldOut
from packlight.data.store import Store
from packlight.data.tasks import Augmentation, Selection, TaskSpec, as_spec, in_order, select_tasks
from packlight.devices import sent
from packlight.errors import listing, refuse_empty, require
from packlight.images.augment import centre_crop
from packlight.images.transforms import Transforms
from packlight.networks.classifier import Preprocess, as_floats
from packlight.networks.head_fitting import evenly
from packlight.networks.state import State
from packlight.targets import TARGETS, USUAL, Target

log = logging.getLogger(__name__)
BATCH_SIZE = 64
_BUILT_IN = get_args(Augmentation)


class Scheduled(Protocol):
    """What the data needs to know of a run's progress."""

    def next_epoch(self) -> tuple[tuple[str, ...], tuple[object, ...]]: ...

    def next_batches(self, per_pass: int, per_step: int) -> range: ...

    def started_tasks(self) -> list[str]: ...


@dataclass(frozen=True)
class TaskInfo:
    """A task's classes, and how its images reach the network. `images` counts those that it trains on."""

    classes: list[str]
    preprocess: Preprocess
    batch_size: int = BATCH_SIZE
    augment: Sequence[str] = ()
    images: int = 0
    lopsided: Sequence[int] = ()  # Those of each class, if a rare one needs help to be found.
    target: str = USUAL
    moments: Sequence[float] | None = None  # Of the training labels, if its target needs any.

    def as_target(self, stored: State | None = None) -> Target:
        return TARGETS[self.target](self.classes, stored or {}, self.lopsided, self.moments)


class TaskData(LightningDataModule):
    """The tasks of a run and their images. The module's schedule says which task each epoch gets."""

    def __init__(
        self,
        tasks: list[TaskSpec] | None = None,
        order: list[str] | None = None,
        root: str | None = None,
        image_size: int | list[int] | None = None,
        resize: int | None = None,
        keep_aspect: bool | None = None,
        batch_size: int | None = None,
        augment: list[Augmentation] | None = None,
        holdout: float | None = None,
        split_seed: int | None = 0,
        memory_gb: float = 4.0,
        disk_gb: float = DISK_GB,
        on_device: bool | None = None,
        workers: int | None = None,
        skip_unreadable: bool = False,
    ) -> None:
        """The tasks of a run and their images.

        Args:
            tasks: The tasks in order, each like {name: birds, root: data/birds}. Null is three digit tasks.
            order: The names of the tasks to run, in their order. Null is all, as listed.
            root: The folder that tasks' roots are relative to, and the root of a task that names none.
            image_size: The side of the network's input, or [height, width]. Given a side, a task of long,
                narrow images gets as many pixels in their shape. Null is the side of the pack or of the
                pretrained weights, and else 32.
            resize: Scale images to this side before cropping them to image_size. If this and keep_aspect are
                null, a published data set gets the crop of pretrained weights at their own size. Otherwise
                null is image_size.
            keep_aspect: Take an image's central square, in place of squeezing all of it into one.
            batch_size: The most images in a batch, on each device. Null is 64. If pretrained, a task trains
                with a hundredth of its images in a batch, from 16 (8 with stages) to 64.
            augment: Any of crop (by up to an eighth), shift (a sixteenth), flip and resized_crop. Null is
                crop, or shift on a base with stages, with flip only for the published sets of photos. From
                Python, also any torchvision transform.
            holdout: Validate on this fraction of the training images, even where val or test exist. Tune
                with it.
            split_seed: Decides which images are held out and which per_class keeps.
            memory_gb: Splits are decoded into memory until this is used up.
            disk_gb: The limit of the cache on disk, which holds the others and unpacked archives.
            on_device: Keep the images on the accelerator, and augment them there. All must fit memory_gb.
                Null does so on a CUDA device, if they take at most a tenth of its memory.
            workers: Processes that decode streamed images. Null is torch's thread count, at most 8.
            skip_unreadable: Leave out files that cannot be decoded, in place of stopping.
        """
        super().__init__()
        self.arguments = {
            name: value for name, value in locals().items() if name not in ("self", "__class__")
        }
        refuse_empty("data", TaskData.__init__, self.arguments)
        for name, least in (("batch_size", 1), ("workers", 0)):
            value = self.arguments[name]
            require(value is None or value >= least, f"data.{name} must be {least} or more, not {value}.")
        if isinstance(image_size, Sequence):
            self.arguments["image_size"] = list(image_size)
        sides = np.array([1, 1] if image_size is None else image_size)
        require(
            sides.shape in ((), (2,)) and sides.min() >= 1,
            f"data.image_size must be 1 or more, or two such numbers as [height, width], not {image_size}.",
        )
        require(holdout is None or 0 < holdout < 1, f"data.holdout must be between 0 and 1, not {holdout}.")
        require(tasks is not None or root is None, "data.root is set, but data.tasks is not: list the tasks.")
        specs = [TaskSpec("digits", "digits", split=3)] if tasks is None else tasks
        self.specs = list(map(as_spec, specs))
        self.workers = min(torch.get_num_threads(), 8) if workers is None else workers
        self.tasks: dict[str, Task] = {}
        self.selected: list[Selection] = []
        self._rule: HoldOut | None = None
        self._served: object = None
        self._lease = Lease(disk_gb * 1e9)

    def __getstate__(self) -> tuple[Any, bytes]:
        """For ranks that are spawned. Plain pickle would refuse a lambda among a user's transforms."""
        own = {name: value for name, value in vars(self).items() if name not in ("trainer", "_progress")}
        return self.trainer, cloudpickle.dumps(own)

    def __setstate__(self, state: tuple[Any, bytes]) -> None:
        vars(self).update(cloudpickle.loads(state[1]), trainer=state[0])

    @property
    def shape(self) -> list[int] | None:
        """The height and width that `image_size` gives, if it is not just a side."""
        size = self.arguments["image_size"]
        return size if isinstance(size, list) else None

    def select(
        self, apart: Apart = (True, True), known: Mapping[str, TaskInfo] | None = None
    ) -> list[Selection]:
        """List the images of each task, as they are now, and decode none. `known` ones keep their target."""
        targets = {name: task.target for name, task in (known or {}).items()}
        given = self.arguments
        self._rule, self._served = HoldOut(given["holdout"], given["split_seed"], *apart), None
        with self._lease.active():
            self.selected = in_order(
                select_tasks(self.specs, given["root"], self._rule, targets), given["order"]
            )
        self._specs_by_task = {task.name: task.spec for task in self.selected}
        return self.selected

    def setting(self, task: Selection, name: str) -> Any:
        """A setting of the task's entry, or else of the data. It is None if neither has it."""
        own = getattr(task.spec, name, None)
        return self.arguments[name] if own is None else own

    def serve(
        self,
        progress: Scheduled,
        known: Mapping[str, TaskInfo],
        apart: Apart = (True, True),
        held_split: bool = False,
    ) -> None:
        """Give batches to the run at `progress`, in the classes and preprocessing of its `known` tasks."""
        self._progress, given = progress, self.arguments
        if self._rule is None or self._rule[2:] != apart:
            self.select(apart, known)
        if self._served != (known, held_split):
            self.tasks = {task.name: self._matched(task, known, held_split) for task in self.selected}
            limits = given["memory_gb"] * 1e9, self._lease
            self.stores = Stores(self.tasks, *limits, given["on_device"], given["skip_unreadable"])
            self._served = known, held_split

    def _matched(self, task: Selection, known: Mapping[str, TaskInfo], held_split: bool) -> Task:
        require(task.name in known, f"the module has no task {task.name!r}. It has {listing(known, 50)}.")
        info, way = known[task.name], known[task.name].preprocess
        size = list(way.input_shape) if self.shape else way.size
        for name, used in {"resize": way.resize, "keep_aspect": way.keep_aspect, "image_size": size}.items():
            if self.setting(task, name) not in (None, used):
                log.warning(
                    "Ignoring data.%s, because the network of task %r takes %s.", name, task.name, used
                )
        require(
            task.found.target == info.target,
            f"task {task.name!r} was trained with the target {info.target}, and not {task.found.target}.",
        )
        places = {name: place for place, name in enumerate(info.classes)}
        unknown = [name for name in task.classes if name not in places]
        require(not unknown, f"task {task.name!r} was trained without the classes {listing(unknown)}.")
        splits = task.splits.relabelled([places[name] for name in task.classes], len(places))
        splits = splits.with_held_split(info.classes) if held_split and info.as_target().learns else splits
        augment = self.setting(task, "augment")
        steps = [one for one in info.augment if one in _BUILT_IN] if augment is None else as_steps(augment)
        batch_size = self.arguments["batch_size"] or info.batch_size or BATCH_SIZE
        return Task(info.classes, splits, way, batch_size, _augment(steps, way), info.target)

    def teach(self, teacher_sizes: dict[str, int]) -> None:
        """Say which tasks have a teacher, and its image size, before their training images are opened."""
        for name, task in self.tasks.items():
            task.teacher_size = teacher_sizes.get(name)
            if UNLABELLED in task.splits.images and task.teacher_size is None and not task.stores:
                log.warning("Ignoring the unlabelled images of task %r, because it has no teacher.", name)

    def choices(self, name: str) -> Choices:
        """How the task's entry says that its images are read."""
        return Choices.of(self._specs_by_task[name])

    def described(self) -> dict[str, dict[str, Any]]:
        """What `packlight check` says of each task that is listed, but for unreadable files."""
        return {task.name: describe(task) for task in self.selected}

    def smallest_batch(self, name: str, world_size: int) -> int:
        """The fewest images that a training batch of this task has."""
        images, size = len(self.tasks[name].stores["train"]), self.tasks[name].batch_size
        return math.ceil(images / world_size) // batches_per_pass(images, size, world_size)

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return batch.to(device)  # Lightning's own walks through the batch by reflection, at every step.

    def _store(self, name: str, split: str) -> Store:
        assert self.trainer is not None
        return self.stores.get(name, split, self.trainer.strategy.root_device)

    def train_dataloader(self) -> Batches:
        assert self.trainer is not None
        (names, (*key, _)), shard = self._progress.next_epoch(), self._shard
        tasks = {name: (self._store(name, "train"), self.tasks[name].augment) for name in names}
        images = sum(len(store) for store, _ in tasks.values())
        size, each = max(self.tasks[name].batch_size for name in names), self.trainer.accumulate_grad_batches
        per_pass = batches_per_pass(images, size, shard.world_size)
        unlabelled = self._store(names[0], UNLABELLED) if UNLABELLED in self.tasks[names[0]].stores else None
        plan_pass = partial(plan_training, tasks, size, shard, unlabelled=unlabelled)
        numbers = self._progress.next_batches(per_pass, each)
        return Batches(plan_steps(lambda number: plan_pass((*key, number)), per_pass, numbers), self.workers)

    def val_dataloader(self) -> Batches:
        return self.evaluation_batches(self._tasks_to_score(), "val")

    def test_dataloader(self) -> Batches:
        return self.evaluation_batches(self._tasks_to_score(), "test")

    def predict_dataloader(self) -> Batches:
        return self.test_dataloader()

    def _tasks_to_score(self) -> Sequence[str]:
        """In `fit`, the task in training. Otherwise, every task that has been started."""
        assert self.trainer is not None
        if self.trainer.state.fn == "fit":
            return self._progress.next_epoch()[0]
        started = [name for name in self._progress.started_tasks() if name in self.tasks]
        require(started, f"the run has not yet started to train {listing(self.tasks)}.")
        return started

    def sample_images(self, tasks: Sequence[str], split: str, device: torch.device) -> Iterator[Tensor]:
        """Batches of up to 1,000 unaugmented images from across a split, the same on every rank."""
        for name in tasks:
            spread = evenly(len(self.tasks[name].stores[split]), 1000 // len(tasks))
            yield from self.images_at(name, split, spread, device)

    def images_at(
        self, name: str, split: str, indices: Tensor, device: torch.device, way: Preprocess | None = None
    ) -> Iterator[Tensor]:
        """These images of a task's split, unaugmented, in batches of float RGB in [0, 1].

        With another `way` than the task's, they are decoded again.
        """
        store = self._store(name, split)
        store = Store(store.samples, way) if way and way != store.preprocess else store
        for batch in indices.split(self.tasks[name].batch_size):
            yield as_floats(sent(centre_crop(store.pixels(batch), store.preprocess), device))

    def evaluation_batches(self, names: Iterable[str], split: str) -> Batches:
        """This rank's part of a split, unaugmented, task after task."""
        plans = []
        for name in names:
            plans += plan_evaluation(name, self._store(name, split), self.tasks[name].batch_size, self._shard)
        return Batches(plans, self.workers)

    @property
    def _shard(self) -> Shard:
        assert self.trainer is not None
        return Shard(self.trainer.global_rank, self.trainer.world_size)


def as_steps(augment: Any) -> list[Any]:
    """The steps of an `augment` setting, which may be a single one."""
    return [augment] if callable(augment) or isinstance(augment, str) else list(augment)


def _augment(steps: list[Any], preprocess: Preprocess) -> Augment:
    """Our own steps by name, and then the user's transforms as one."""
    names, own = [step for step in steps if not callable(step)], list(filter(callable, steps))
    unknown = [name for name in names if name not in _BUILT_IN]
    require(not unknown, f"`augment` takes {listing(_BUILT_IN)} and transforms, not {listing(unknown)}.")
    return [*names, Transforms.tried(own, preprocess)] if own else names


def data_of(trainer: Trainer) -> TaskData:
    """The data that a trainer is running on."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    require(isinstance(data, TaskData), "give the trainer a packlight.TaskData as its datamodule.")
    return data

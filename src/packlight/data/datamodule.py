"""The LightningDataModule: the `data` section of a config."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, get_args

import cloudpickle
import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import Tensor

from packlight.data.batches import (
    Augment,
    Batch,
    Batches,
    Plan,
    Shard,
    batches_per_pass,
    plan_evaluation,
    plan_steps,
    plan_training,
    with_unlabelled,
)
from packlight.data.checks import describe
from packlight.data.fingerprint import fingerprint
from packlight.data.samples import Samples
from packlight.data.store import Store, open_store
from packlight.data.tasks import (
    HELD_SPLIT,
    UNLABELLED,
    Augmentation,
    Selection,
    TaskSpec,
    as_spec,
    in_order,
    select_tasks,
)
from packlight.devices import sent
from packlight.errors import PacklightError, listing, refuse_empty, require
from packlight.images.augment import centre_crop
from packlight.images.transforms import Transforms
from packlight.networks.classifier import Preprocess, as_floats

log = logging.getLogger(__name__)

_USUAL_BATCH, _SMALL_BATCH = 64, 16
_DEVICE_SHARE = 0.1  # Of a GPU's memory, for images that nobody asked to keep there.


class Scheduled(Protocol):
    """What the data needs to know of a run's progress."""

    def next_epoch(self) -> tuple[tuple[str, ...], tuple[object, ...]]: ...

    def next_batches(self, per_pass: int, per_step: int) -> range: ...

    def started_tasks(self) -> list[str]: ...


class Feeding(NamedTuple):
    """What a module asks of the data, where the data's own settings leave it open."""

    small_batches: bool = False  # For tasks with few images.
    flips_any_image: bool = False  # Even where a mirrored image may have another class.
    held_split: bool = False


class TaskInfo(NamedTuple):
    """What a network must know of a task, without its images."""

    classes: list[str]
    preprocess: Preprocess


@dataclass
class Task:
    """A task's images, how they are prepared, and the splits that have been opened."""

    images: Selection
    preprocess: Preprocess
    augment: Augment
    stores: dict[str, Store] = field(default_factory=dict)
    on_demand: set[str] = field(default_factory=set)  # Splits that are in memory only while they are used.
    fingerprint: str = ""
    teacher_size: int | None = None

    @property
    def larger_view(self) -> Preprocess | None:
        """For a teacher that takes more pixels. A user's transform cannot be repeated at another size."""
        if (self.teacher_size or 0) <= self.preprocess.size or any(map(callable, self.augment)):
            return None
        return self.preprocess.at(self.teacher_size or 0)

    @property
    def nbytes(self) -> int:
        return sum(store.nbytes for store in self.stores.values())

    @property
    def needs_host(self) -> bool:
        """Whether workers or a user's transforms make its batches."""
        streams = any(store.streams for split, store in self.stores.items() if split not in self.on_demand)
        return streams or any(map(callable, self.augment))

    @property
    def classes(self) -> list[str]:
        return self.images.classes

    @property
    def info(self) -> TaskInfo:
        return TaskInfo(self.classes, self.preprocess)


class TaskData(LightningDataModule):
    """The tasks of a run and their images. The module's schedule says which task each epoch gets."""

    def __init__(
        self,
        tasks: list[TaskSpec] | None = None,
        order: list[str] | None = None,
        root: str | None = None,
        image_size: int | None = None,
        resize: int | None = None,
        keep_aspect: bool | None = None,
        batch_size: int | None = None,
        augment: list[Augmentation] | None = None,
        holdout: float | None = None,
        split_seed: int | None = 0,
        memory_gb: float = 4.0,
        disk_gb: float = 20.0,
        on_device: bool | None = None,
        workers: int | None = None,
        skip_unreadable: bool = False,
    ) -> None:
        """The tasks of a run and their images.

        Args:
            tasks: The tasks in order, each like {name: birds, root: data/birds}. Null is three digit tasks.
            order: The names of the tasks to run, in their order. Null is all, as listed.
            root: The folder that tasks' roots are relative to, and the root of a task that names none.
            image_size: The side of the network's input. Null is that of the pack or of the pretrained
                weights, and else 32.
            resize: Scale images to this side before cropping them to image_size. If this and keep_aspect are
                null, pretrained weights at their own size bring their own crop. Otherwise null is image_size.
            keep_aspect: Take an image's central square, in place of squeezing all of it into one.
            batch_size: The most images in a batch, on each device. Null is 64. On a base, a task trains
                with a hundredth of its images in a batch, from 16 to 64.
            augment: Any of crop, flip and resized_crop. Null is crop, with flip only for the published
                sets of photos. From Python, also any torchvision transform.
            holdout: Validate on this fraction of the training images, even where val or test exist. Tune
                with it.
            split_seed: Decides which images are held out and which per_class keeps.
            memory_gb: Splits are decoded into memory until this is used up.
            disk_gb: The others are decoded into a cache on disk while it stays within this. The rest stream.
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
        require(
            batch_size is None or batch_size >= 1, f"data.batch_size must be 1 or more, not {batch_size}."
        )
        require(
            image_size is None or image_size >= 1, f"data.image_size must be 1 or more, not {image_size}."
        )
        require(holdout is None or 0 < holdout < 1, f"data.holdout must be between 0 and 1, not {holdout}.")
        require(workers is None or workers >= 0, f"data.workers must be 0 or more, not {workers}.")
        require(tasks is not None or root is None, "data.root is set, but data.tasks is not: list the tasks.")
        specs = [TaskSpec("digits", "digits", split=3)] if tasks is None else tasks
        self.specs = list(map(as_spec, specs))
        self.order, self.root, self.holdout, self.split_seed = order, root, holdout, split_seed
        self.image_size, self.resize, self.keep_aspect = image_size, resize, keep_aspect
        self.batch_size, self._fixed_batch = batch_size or _USUAL_BATCH, batch_size is not None
        self.augment, self.skip_unreadable, self._feeding = augment, skip_unreadable, Feeding()
        self.workers = min(torch.get_num_threads(), 8) if workers is None else workers
        self._memory, self._cache_limit, self.on_device = memory_gb * 1e9, disk_gb * 1e9, on_device
        self.tasks: dict[str, Task] = {}
        self._in_use: Task | None = None

    def __getstate__(self) -> tuple[Any, bytes]:
        """For ranks that are spawned. Plain pickle would refuse a lambda among a user's transforms."""
        own = {name: value for name, value in vars(self).items() if name not in ("trainer", "_progress")}
        return self.trainer, cloudpickle.dumps(own)

    def __setstate__(self, state: tuple[Any, bytes]) -> None:
        vars(self).update(cloudpickle.loads(state[1]), trainer=state[0])

    def select(self) -> list[Selection]:
        """The images of each task. None is decoded yet."""
        return in_order(select_tasks(self.specs, self.root, self.holdout, self.split_seed), self.order)

    def list_tasks(
        self, preprocess: Preprocess, selected: list[Selection] | None = None, feeding: Feeding | None = None
    ) -> dict[str, TaskInfo]:
        """Fill `tasks`, given the input that the backbone wants."""
        self._feeding = feeding or Feeding()
        chosen = self.select() if selected is None else selected
        self._fill({images.name: self._task(images, self._prepared(images, preprocess)) for images in chosen})
        return {name: task.info for name, task in self.tasks.items()}

    def serve(
        self, progress: Scheduled, known: dict[str, TaskInfo], all_of_them: bool, feeding: Feeding
    ) -> None:
        """Give batches to the run at `progress`, in the classes and preprocessing of its `known` tasks."""
        self._progress, before, self._feeding = progress, self._feeding, feeding
        if (
            not self.tasks
            or feeding != before
            or any(known.get(name) != task.info for name, task in self.tasks.items())
        ):
            self._fill({images.name: self._matched(images, known) for images in self.select()})
        require(
            not all_of_them or self.tasks.keys() == known.keys(),
            f"the module trains the tasks {listing(known)}, and the data has only {listing(self.tasks)}.",
        )

    def _fill(self, tasks: dict[str, Task]) -> None:
        self.tasks, self._memory_left = tasks, self._memory

    def _prepared(self, images: Selection, usual: Preprocess) -> Preprocess:
        spec = images.spec
        if (spec.resize, self.resize, spec.keep_aspect, self.keep_aspect) == (None,) * 4:
            return usual
        resize = next(side for side in (spec.resize, self.resize, usual.size) if side is not None)
        require(
            resize >= usual.size,
            f"task {images.name!r}: resize ({resize}) is below image_size ({usual.size}).",
        )
        keep_aspect = self.keep_aspect if spec.keep_aspect is None else spec.keep_aspect
        return replace(usual, resize=resize, keep_aspect=bool(keep_aspect), torchvision_crop=False)

    def _matched(self, images: Selection, known: dict[str, TaskInfo]) -> Task:
        require(images.name in known, f"the module has no task {images.name!r}. It has {listing(known, 50)}.")
        (classes, way), spec = known[images.name], images.spec
        for name, given, used in (
            ("image_size", self.image_size, way.size),
            ("resize", spec.resize or self.resize, way.resize),
            (
                "keep_aspect",
                (self.keep_aspect or None) if spec.keep_aspect is None else spec.keep_aspect,
                way.keep_aspect,
            ),
        ):
            if given not in (None, used):
                log.warning("Ignoring data.%s, because task %r was trained with %s.", name, images.name, used)
        return self._task(images.labelled_as(classes), way)

    def _task(self, images: Selection, preprocess: Preprocess) -> Task:
        flips = self._feeding.flips_any_image if images.mirrorable is None else images.mirrorable
        usual: list[Augmentation] = ["crop", "flip"] if flips else ["crop"]
        if self._feeding.held_split:
            images = images.with_held_split(self.split_seed)
        choices = (images.spec.augment, self.augment, usual)
        return Task(images, preprocess, _augment(next(one for one in choices if one is not None), preprocess))

    def open(self, *splits: str, one_at_a_time: bool = False) -> None:
        """Decode or check every image of these splits, once. One message names all that are unreadable.

        With `one_at_a_time`, memory holds only the task that is in use, which is decoded again then.
        """
        faults: list[str] = []
        vars(self).pop("_stays_on_device", None)
        for task in self.tasks.values():
            wanted = {split: task.images.splits[split] for split in splits}
            if "train" in splits and task.teacher_size is not None and task.images.unlabelled:
                wanted[UNLABELLED] = task.images.unlabelled
            for split in (split for split in wanted if split not in task.stores):
                trains = split in ("train", UNLABELLED)
                from_originals, larger = (
                    trains and "resized_crop" in task.augment,
                    trains and task.larger_view,
                )
                is_lent = one_at_a_time and not larger
                store, found = self._opened(wanted[split], task.preprocess, from_originals, is_lent)
                if larger:
                    store = replace(
                        store, larger=self._opened(store.samples, larger, from_originals, False)[0]
                    )
                if is_lent and store.decoded is not None:
                    store = replace(store, decoded=None)
                    task.on_demand.add(split)
                task.stores[split], faults = store, faults + found
        if faults:
            self._report(list(dict.fromkeys(faults)))

    def _opened(
        self, samples: Samples, way: Preprocess, from_originals: bool, is_lent: bool
    ) -> tuple[Store, list[str]]:
        """`is_lent` says that its memory will be given back until the task is in use."""
        needed = len(samples) * way.image_bytes
        in_memory = needed <= self._memory_left and not from_originals
        self._memory_left -= needed * (in_memory and not is_lent)
        require(
            in_memory or not self.on_device,
            "data.on_device needs all images in memory: raise data.memory_gb, and drop resized_crop.",
        )
        return open_store(samples, way, in_memory, 0 if from_originals else self._cache_limit)

    def teach(self, teacher_sizes: dict[str, int]) -> None:
        """Say which tasks have a teacher, and its image size, before their training images are opened."""
        for name, task in self.tasks.items():
            if task.teacher_size != teacher_sizes.get(name):
                task.teacher_size, task.stores, task.on_demand = teacher_sizes.get(name), {}, set()
            if task.images.unlabelled and task.teacher_size is None and not task.stores:
                log.warning("Ignoring the unlabelled images of task %r, because it has no teacher.", name)

    def described(self) -> dict[str, dict[str, Any]]:
        """What `packlight check` says of each task that is listed, but for unreadable files."""
        return {name: describe(task.images) for name, task in self.tasks.items() if task.images.found}

    def fingerprints(self) -> dict[str, str]:
        """By task, a hash of the images and labels that it trains and validates on. Both must be open."""
        for task in self.tasks.values():
            task.fingerprint = task.fingerprint or fingerprint(
                *(
                    task.stores[s].samples
                    for s in ("train", "val", HELD_SPLIT, UNLABELLED)
                    if s in task.stores
                )
            )
        return {name: task.fingerprint for name, task in self.tasks.items()}

    def _report(self, faults: list[str]) -> None:
        report = "\n".join(faults[:20]) + (f"\nand {len(faults) - 20} more" if len(faults) > 20 else "")
        emptied = [name for name, task in self.tasks.items() if not all(task.stores.values())]
        if emptied or not self.skip_unreadable:
            for task in self.tasks.values():
                task.stores.clear()
            cure = "Mend or remove such files, or set --data.skip_unreadable true."
            raise PacklightError(
                f"{report}\n" + (f"A split of {listing(emptied)} has no readable image." if emptied else cure)
            )
        log.warning("Skipping %d unreadable file(s):\n%s", len(faults), report)

    def smallest_batch(self, name: str, world_size: int) -> int:
        """The fewest images that a training batch of this task has."""
        images = len(self.tasks[name].stores["train"])
        return math.ceil(images / world_size) // batches_per_pass(
            images, self._training_batch(images), world_size
        )

    def largest_batch(self) -> int:
        """What `batch_size` comes to in training, for the task with the most images."""
        return self._training_batch(
            max(len(task.images.splits.get("train", ())) for task in self.tasks.values())
        )

    def _training_batch(self, images: int) -> int:
        if self._fixed_batch or not self._feeding.small_batches:
            return self.batch_size
        return min(max(images // 100, _SMALL_BATCH), _USUAL_BATCH)

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return batch.to(device)  # Lightning's own walks through the batch by reflection, at every step.

    def _store(self, name: str, split: str) -> Store:
        task, stores = self.tasks[name], self.tasks[name].stores
        if split in task.on_demand and stores[split].decoded is None:
            if self._in_use and self._in_use is not task:
                for other in self._in_use.on_demand:
                    self._in_use.stores[other] = replace(self._in_use.stores[other], decoded=None)
            decoded, faults = open_store(stores[split].samples, task.preprocess, in_memory=True)
            require(not faults, f"an image has changed during the run: {''.join(faults[:1])}")
            stores[split], self._in_use = decoded, task
        if self._stays_on_device:
            assert self.trainer is not None
            stores[split] = stores[split].to(self.trainer.strategy.root_device)
        return stores[split]

    @cached_property
    def _stays_on_device(self) -> bool:
        device = self.trainer and self.trainer.strategy.root_device
        if self.on_device is not None or not device or device.type != "cuda":
            return bool(self.on_device)
        tasks = self.tasks.values()
        needed = sum(task.nbytes for task in tasks if not task.on_demand)
        needed += max((task.nbytes for task in tasks if task.on_demand), default=0)
        room = _DEVICE_SHARE * torch.cuda.get_device_properties(device).total_memory
        return needed <= room and not any(task.needs_host for task in tasks)

    def train_dataloader(self) -> Batches:
        assert self.trainer is not None
        (names, (*key, _)), shard = self._progress.next_epoch(), self._shard
        tasks = {name: (self._store(name, "train"), self.tasks[name].augment) for name in names}
        images = sum(len(store) for store, _ in tasks.values())
        size, each = self._training_batch(images), self.trainer.accumulate_grad_batches
        per_pass = batches_per_pass(images, size, shard.world_size)

        unlabelled = self._store(names[0], UNLABELLED) if UNLABELLED in self.tasks[names[0]].stores else None

        def plan_pass(number: int) -> list[Plan]:
            return with_unlabelled(plan_training(tasks, size, shard, (*key, number)), unlabelled)

        return Batches(
            plan_steps(plan_pass, per_pass, self._progress.next_batches(per_pass, each)), self.workers
        )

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
            total = len(self.tasks[name].stores[split])
            spread = torch.linspace(0, total - 1, min(total, 1000 // len(tasks)), dtype=torch.float64)
            yield from self.images_at(name, split, spread.round().long(), device)

    def images_at(self, name: str, split: str, indices: Tensor, device: torch.device) -> Iterator[Tensor]:
        """These images of a task's split, unaugmented, in batches of float RGB in [0, 1]."""
        store = self._store(name, split)
        for batch in indices.split(self.batch_size):
            yield as_floats(sent(centre_crop(store.pixels(batch), store.preprocess.size), device))

    def evaluation_batches(self, names: Iterable[str], split: str) -> Batches:
        """This rank's part of a split, unaugmented, task after task."""
        plans = [
            plan
            for name in names
            for plan in plan_evaluation(name, self._store(name, split), self.batch_size, self._shard)
        ]
        return Batches(plans, self.workers)

    @property
    def _shard(self) -> Shard:
        assert self.trainer is not None
        return Shard(self.trainer.global_rank, self.trainer.world_size)


def _augment(given: Any, preprocess: Preprocess) -> Augment:
    """Our own steps by name, and then the user's transforms as one."""
    steps = [given] if callable(given) or isinstance(given, str) else list(given)
    names, own = [step for step in steps if not callable(step)], list(filter(callable, steps))
    unknown = [name for name in names if name not in get_args(Augmentation)]
    require(
        not unknown,
        f"`augment` takes {listing(get_args(Augmentation))} and transforms, not {listing(unknown)}.",
    )
    return [*names, Transforms.tried(own, preprocess)] if own else names


def data_of(trainer: Trainer) -> TaskData:
    """The data that a trainer is running on."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    require(isinstance(data, TaskData), "give the trainer a packlight.TaskData as its datamodule.")
    return data

"""The opened splits of a run's tasks: which are decoded in memory, on the device or on disk."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from packlight.data.batches import Augment
from packlight.data.cache_space import Lease
from packlight.data.fingerprint import fingerprint
from packlight.data.samples import Samples
from packlight.data.splitting import CALIBRATION, HELD_SPLIT, UNLABELLED, Splits
from packlight.data.store import Store, open_store
from packlight.errors import PacklightError, listing, require
from packlight.images.decoding import UnreadableImageError
from packlight.networks.classifier import Preprocess

log = logging.getLogger(__name__)
_FOR_TRAINING = (HELD_SPLIT, UNLABELLED, CALIBRATION)
_DEVICE_SHARE = 0.1  # Of a GPU's memory, for images that nobody asked to keep there.


@dataclass
class Task:
    """A task's images, how they are prepared, and the splits that have been opened."""

    classes: list[str]
    splits: Splits
    preprocess: Preprocess
    batch_size: int
    augment: Augment
    target: str
    teacher_size: int | None = None  # The side of the images that its teacher gets, if it has one.
    stores: dict[str, Store] = field(default_factory=dict)
    on_demand: set[str] = field(default_factory=set)  # Splits that are in memory only while they are used.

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

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the images and labels that it trains and validates on. They must be open."""
        return self._hashed("train", "val", *_FOR_TRAINING)

    @cached_property
    def training_fingerprint(self) -> str:
        """The same without a `val` or `test` split of the user's, on which no weight depends."""
        return self.fingerprint if self.splits.holds_out else self._hashed("train", *_FOR_TRAINING)

    def _hashed(self, *splits: str) -> str:
        return fingerprint(*(self.stores[split].samples for split in splits if split in self.stores))


@dataclass
class Stores:
    """Opens the splits of `tasks` within the limits that `TaskData` was given."""

    tasks: dict[str, Task]
    memory_left: float
    lease: Lease
    on_device: bool | None
    skip_unreadable: bool
    _in_use: Task | None = None
    _stays_on: dict[torch.device, bool] = field(default_factory=dict)

    def open(self, *splits: str, one_at_a_time: bool = False) -> None:
        """Decode or check every image of these splits, once. One message names all that are unreadable.

        With `one_at_a_time`, memory holds only the task that is in use, which is decoded again then.
        """
        faults: list[str] = []
        self._stays_on.clear()
        for task in self.tasks.values():
            more = [CALIBRATION, *([UNLABELLED] if task.teacher_size else [])] if "train" in splits else []
            for split in filter(task.splits.images.__contains__, (*splits, *more)):
                if split not in task.stores:
                    faults += self._open_split(task, split, one_at_a_time)
        if faults:
            self._report(list(dict.fromkeys(faults)))

    def _open_split(self, task: Task, split: str, one_at_a_time: bool) -> list[str]:
        trains = split in ("train", UNLABELLED)
        from_originals, larger = trains and "resized_crop" in task.augment, trains and task.larger_view
        on_demand = one_at_a_time and not larger
        store, faults = self._opened(task.splits[split], task.preprocess, from_originals, on_demand)
        if larger:
            store = replace(store, larger=self._opened(store.samples, larger, from_originals, False)[0])
        if on_demand and store.decoded is not None:
            store = replace(store, decoded=None)
            task.on_demand.add(split)
        task.stores[split] = store
        return faults

    def _opened(
        self, samples: Samples, way: Preprocess, from_originals: bool, on_demand: bool
    ) -> tuple[Store, list[str]]:
        needed = len(samples) * way.image_bytes
        in_memory = needed <= self.memory_left and not from_originals
        self.memory_left -= needed * (in_memory and not on_demand)
        require(
            in_memory or not self.on_device,
            "data.on_device needs all images in memory: raise data.memory_gb, and drop resized_crop.",
        )
        with self.lease.active():
            return open_store(samples, way, in_memory, 0 if from_originals else self.lease.limit)

    def _report(self, faults: Sequence[str]) -> None:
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

    def get(self, name: str, split: str, device: torch.device) -> Store:
        """An opened split, ready for batches that go to `device`."""
        task, stores = self.tasks[name], self.tasks[name].stores
        if split in task.on_demand and stores[split].decoded is None:
            if self._in_use and self._in_use is not task:
                for other in self._in_use.on_demand:
                    self._in_use.stores[other] = replace(self._in_use.stores[other], decoded=None)
            decoded, faults = open_store(stores[split].samples, task.preprocess, in_memory=True)
            if faults:
                raise UnreadableImageError(f"an image has changed during the run: {faults[0]}")
            stores[split], self._in_use = decoded, task
        if self.stay_on(device):
            stores[split] = stores[split].to(device)
        return stores[split]

    def stay_on(self, device: torch.device) -> bool:
        """Whether the images are kept on `device`, and augmented there."""
        if self.on_device is not None or device.type != "cuda":
            return bool(self.on_device)
        if device not in self._stays_on:
            tasks = self.tasks.values()
            needed = sum(task.nbytes for task in tasks if not task.on_demand)
            needed += max((task.nbytes for task in tasks if task.on_demand), default=0)
            room = _DEVICE_SHARE * torch.cuda.get_device_properties(device).total_memory
            self._stays_on[device] = needed <= room and not any(task.needs_host for task in tasks)
        return self._stays_on[device]

"""Where a split's pixels come from: decoded once into memory or onto disk, or from its files each time."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from packlight.data.cache import CacheEntry
from packlight.data.samples import Samples
from packlight.devices import sent
from packlight.images.decoding import Item, UnreadableImageError, open_image, scaled_pixels
from packlight.networks.classifier import Preprocess

_CHUNK = 64


@dataclass(frozen=True)
class Store:
    """The readable images of one split. They are in `decoded`, or in the file `cached`, or in neither."""

    samples: Samples
    preprocess: Preprocess
    decoded: Tensor | None = None
    cached: Path | None = None
    larger: "Store | None" = None  # The same images, for a teacher that takes more pixels.

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def streams(self) -> bool:
        """Whether a batch waits for the disk."""
        return self.samples.are_files and (self.decoded is None or bool(self.larger and self.larger.streams))

    @property
    def nbytes(self) -> int:
        """Of its decoded pixels, wherever they are."""
        return len(self) * self.preprocess.image_bytes + (self.larger.nbytes if self.larger else 0)

    def pixels(self, indices: Tensor) -> Tensor:
        """uint8, N x H x W x 3, before any crop."""
        if self.decoded is not None:
            return self.decoded.index_select(0, sent(indices, self.decoded.device))
        batch = np.empty((len(indices), *self.preprocess.scaled_shape, 3), np.uint8)
        if not self._fill_from_cache(batch, indices.tolist()):
            for image, item in zip(batch, self.samples.items[indices.numpy()], strict=True):
                image[:] = scaled_pixels(item, self.preprocess)
        return torch.from_numpy(batch)

    def _fill_from_cache(self, batch: np.ndarray, indices: list[int]) -> bool:
        """Return whether the cached file had all these images. It may be deleted or cut at any time."""
        if self.cached is not None:
            # Not a memory map, whose pages would count towards the process's memory.
            with suppress(OSError), self.cached.open("rb") as file:
                filled = 0
                for image, index in zip(batch, indices, strict=True):
                    file.seek(index * image.nbytes)
                    filled += file.readinto(image.data)
                return filled == batch.nbytes
        return False

    def to(self, device: torch.device) -> "Store":
        """The same, with what is in memory on `device`."""
        decoded = None if self.decoded is None else self.decoded.to(device)
        return replace(self, decoded=decoded, larger=self.larger and self.larger.to(device))


def open_store(
    samples: Samples, preprocess: Preprocess, in_memory: bool, cache_limit: float = 0
) -> tuple[Store, list[str]]:
    """The readable images, and a message for each other one. All are decoded now, so none fails mid-run.

    Without `in_memory`, the pixels go to the cache on disk if that stays within `cache_limit` bytes.
    """
    store, faults = Store(samples, preprocess), {}
    if in_memory:
        buffer = bytearray()
        faults = _visit(samples, lambda item: scaled_pixels(item, preprocess).tobytes(), buffer.extend)
        pixels = np.frombuffer(buffer, np.uint8).reshape(-1, *preprocess.scaled_shape, 3)
        store = replace(store, decoded=torch.from_numpy(pixels))
    elif samples.are_files:
        cached, faults = _through_cache(samples, preprocess, cache_limit)
        store = replace(store, cached=cached)
    if faults:
        store = replace(store, samples=samples.take(np.delete(np.arange(len(samples)), list(faults))))
    return store, list(faults.values())


def _through_cache(samples: Samples, way: Preprocess, limit: float) -> tuple[Path | None, dict[int, str]]:
    entry, each = CacheEntry(samples, replace(way, mean=(), std=())), way.image_bytes
    suspects = entry.suspects()  # They are tried again, since a read error may have passed.
    faults = None if suspects is None else _unreadable(samples, way, suspects)
    if limit and faults is not None and entry.has_pixels(faults, (len(samples) - len(faults)) * each):
        return entry.pixels_without(faults), faults
    if limit and entry.make_room(len(samples) * each, limit):
        faults = {}
        with entry.writing_pixels(faults) as file:
            faults |= _visit(samples, lambda item: scaled_pixels(item, way).tobytes(), file.write)
        entry.keep_suspects(faults)
        return entry.pixels_without(faults), faults
    if faults is None:
        faults = _unreadable(samples, way, range(len(samples)))
        entry.keep_suspects(faults)
    return None, faults


def _unreadable(samples: Samples, way: Preprocess, among: Sequence[int]) -> dict[int, str]:
    tried = samples.take(np.array(among, np.int64))
    errors = _visit(tried, lambda item: open_image(item, way.resize).size, lambda _: None)
    return {among[number]: error for number, error in errors.items()}


def _visit(samples: Samples, read: Callable[[Item], object], keep: Callable[..., object]) -> dict[int, str]:
    """Hand what `read` makes of each image to `keep`, in order. Returns the error of each unreadable one."""

    def attempt(item: Item) -> object:
        try:
            return read(item)
        except UnreadableImageError as error:
            return error.with_traceback(None)

    faults, threads = {}, torch.get_num_threads() if samples.are_files and not samples.are_held else 1
    with (
        ThreadPoolExecutor(threads) as pool,
        tqdm(total=len(samples), desc="Reading images", delay=2, leave=False, disable=None) as bar,
    ):
        for start in range(0, len(samples), threads * _CHUNK):  # A round at a time, to bound the memory.
            chunks = np.array_split(samples.items[start : start + threads * _CHUNK], threads)
            results = [r for chunk in pool.map(lambda chunk: [*map(attempt, chunk)], chunks) for r in chunk]
            for index, result in enumerate(results, start):
                if isinstance(result, UnreadableImageError):
                    faults[index] = str(result)
                else:
                    keep(result)
            bar.update(len(results))
    return faults

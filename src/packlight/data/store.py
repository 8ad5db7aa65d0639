"""Where a split's pixels come from: decoded once into memory, or from its files batch by batch."""

import hashlib
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from packlight.data.images import UnreadableImageError, open_image, square_pixels
from packlight.data.samples import Samples
from packlight.errors import PacklightError
from packlight.files import write_atomically
from packlight.networks.classifier import Preprocess

_CHUNK = 64


@dataclass(frozen=True)
class Store:
    """The readable images of one split. `decoded` is None where they stream."""

    samples: Samples
    preprocess: Preprocess
    decoded: Tensor | None

    def __len__(self) -> int:
        return len(self.samples)

    def pixels(self, indices: Tensor) -> Tensor:
        """uint8, N x `resize` x `resize` x 3."""
        if self.decoded is not None:
            return self.decoded.index_select(0, indices)
        items = self.samples.items[indices.numpy()]
        return torch.from_numpy(np.stack([square_pixels(item, self.preprocess) for item in items]))


def open_store(samples: Samples, preprocess: Preprocess, in_memory: bool) -> tuple[Store, list[str]]:
    """The readable images, and a message for each other one. All are decoded now, so none fails mid-run."""
    decoded = None
    if in_memory:
        decoded = pixels = np.empty((len(samples), preprocess.resize, preprocess.resize, 3), np.uint8)
        faults = _visit(samples, lambda i: np.copyto(pixels[i], square_pixels(samples.items[i], preprocess)))
    else:
        faults = _check_files(samples) if samples.are_files else {}
    if faults:
        readable = np.delete(np.arange(len(samples)), list(faults))
        samples, decoded = samples.take(readable), None if decoded is None else decoded[readable]
    return Store(samples, preprocess, None if decoded is None else torch.from_numpy(decoded)), [
        *faults.values()
    ]


def _visit(samples: Samples, read: Callable[[int], object]) -> dict[int, str]:
    """Call `read` on every index, and return the error of each image that it could not read."""

    def read_chunk(start: int) -> dict[int, str]:
        faults = {}
        for index in range(start, min(start + _CHUNK, len(samples))):
            try:
                read(index)
            except UnreadableImageError as error:
                faults[index] = str(error)
        return faults

    faults: dict[int, str] = {}
    pool = ThreadPoolExecutor(torch.get_num_threads() if samples.are_files else 1)
    try:
        with tqdm(total=len(samples), desc="Reading images", delay=2, leave=False, disable=None) as bar:
            for found in pool.map(read_chunk, range(0, len(samples), _CHUNK)):
                faults |= found
                bar.update(_CHUNK)
    finally:
        pool.shutdown(cancel_futures=True)
    return faults


def _check_files(samples: Samples) -> dict[int, str]:
    """Decode streamed files, unless these very files, unchanged, have been through it before."""
    digest = hashlib.sha256()
    for path in samples.items:
        digest.update(os.fsencode(path) + b"\0")
        with suppress(OSError):
            status = Path(path).stat()
            digest.update(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    verdict = cache / "packlight" / f"checked-{digest.hexdigest()}.json"
    with suppress(OSError, ValueError):
        return dict(json.loads(verdict.read_bytes()))
    faults = _visit(samples, lambda index: open_image(samples.items[index]))
    with suppress(PacklightError):  # Without a writable cache the check is only repeated.
        write_atomically(verdict, json.dumps(list(faults.items())))
    return faults

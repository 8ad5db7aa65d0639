"""A hash of images and their labels that does not depend on where the files are."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from packlight.data.cache import CacheEntry
from packlight.data.samples import Samples
from packlight.errors import PacklightError
from packlight.files import write_atomically
from packlight.images.arrays import Held
from packlight.images.decoding import Region

_MANY = 5000  # From this many files on, their hash is kept until one of them changes.


def fingerprint(*splits: Samples) -> str:
    digest = hashlib.sha256()
    for samples in splits:
        digest.update(ascii((samples.items.shape, samples.labels.tolist())).encode())
        digest.update(_of_files(samples) if samples.are_files else np.ascontiguousarray(samples.items).data)
    return digest.hexdigest()[:32]


def _of_files(samples: Samples) -> bytes:
    if len(samples) < _MANY:
        return b"".join(map(_of_file, samples.items))
    kept = CacheEntry(samples, "content").pixels.with_suffix(".sha256")
    with suppress(OSError):
        return kept.read_bytes()
    digest = hashlib.sha256()
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in range(0, len(samples), _MANY):  # A round at a time, to bound the memory.
            digest.update(b"".join(pool.map(_of_file, samples.items[start : start + _MANY])))
    with suppress(PacklightError):  # Without a writable cache the files are only read again.
        write_atomically(kept, digest.digest())
    return digest.digest()


def _of_file(item: str | Region | Held) -> bytes:
    if isinstance(item, Held):
        return item.digest
    box = ascii(item.box).encode() if isinstance(item, Region) else b""
    return hashlib.sha256(Path(item).read_bytes() + box).digest()

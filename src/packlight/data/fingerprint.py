"""Hashes of images and their labels that do not depend on where the files are."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from packlight.data.cache import CacheEntry
from packlight.data.samples import Samples, Source
from packlight.errors import PacklightError
from packlight.files import write_atomically
from packlight.images.arrays import Held
from packlight.images.decoding import Region

MANY = 5000  # From this many files on, their hashes are kept until one of them changes.
_LENGTH = hashlib.sha256().digest_size


def fingerprint(*splits: Samples) -> str:
    digest = hashlib.sha256()
    for samples in splits:
        digest.update(ascii((samples.items.shape, samples.truth.tolist())).encode())
        if samples.are_files:
            content = b"".join(digests_of(samples))
            digest.update(content if len(samples) < MANY else hashlib.sha256(content).digest())
        else:
            digest.update(np.ascontiguousarray(samples.items).data)
    return digest.hexdigest()[:32]


def with_digests(samples: Samples) -> Samples:
    return replace(samples, digests=np.array(digests_of(samples), object))


def with_digests_of_all(source: Source) -> Source:
    return replace(source, splits={split: with_digests(own) for split, own in source.splits.items()})


def digests_of(samples: Samples) -> list[bytes]:
    """A hash of each image's file. Copies have the same one."""
    if samples.digests is not None:
        return samples.digests.tolist()
    if len(samples) < MANY:
        return list(map(_of_file, samples.items))
    kept, content = CacheEntry(samples, "digests").pixels.with_suffix(".sha256"), b""
    with suppress(OSError):
        content = kept.read_bytes()
    if len(content) != _LENGTH * len(samples):
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            rounds = np.array_split(samples.items, len(samples) // MANY)  # They bound the memory.
            found = [digest for items in rounds for digest in pool.map(_of_file, items)]
        if all(len(digest) == _LENGTH for digest in found):
            with suppress(PacklightError):  # Without a writable cache the files are only read again.
                write_atomically(kept, b"".join(found))
        return found
    return [content[start : start + _LENGTH] for start in range(0, len(content), _LENGTH)]


def _of_file(item: str | Region | Held) -> bytes:
    """A file that cannot be read gets a shorter hash, of its path. Decoding it names the cause."""
    if isinstance(item, Held):
        return item.digest
    with suppress(OSError):
        if Path(item).is_file():
            with Path(item).open("rb") as file:
                digest = hashlib.file_digest(file, "sha256")
            digest.update(ascii(item.box).encode() if isinstance(item, Region) else b"")
            return digest.digest()
    return hashlib.sha256(ascii(item).encode()).digest()[:-1]

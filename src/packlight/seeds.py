"""Random streams that depend on what they are for, and not on what ran before."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive_seed(*key: object) -> int:
    """A 63-bit seed that is the same for the same key in every process."""
    return int.from_bytes(hashlib.sha256(ascii(key).encode()).digest()[:8]) >> 1


def generator(*key: object) -> torch.Generator:
    """A CPU generator seeded by `key`."""
    return torch.Generator().manual_seed(derive_seed(*key))


@contextmanager
def seeded(*key: object) -> Iterator[None]:
    """Seed torch's CPU generator by `key`, and put it back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(*key))
        yield

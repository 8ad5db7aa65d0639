"""Random streams that depend on what they are for, and not on what ran before."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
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


@contextmanager
def seeded_everywhere(*key: object) -> Iterator[None]:
    """Like `seeded`, for a user's code, which may draw from Python's and NumPy's generators too."""
    before = random.getstate(), np.random.get_state()
    random.seed(derive_seed(*key))
    np.random.seed(derive_seed(*key) % 2**32)
    try:
        with seeded(*key):
            yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])

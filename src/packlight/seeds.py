"""Random streams that depend on what they are for, and not on what ran before."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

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
    """Seed torch's generators by `key`, the CPU's and the current GPU's, and put them back afterwards."""
    seed = derive_seed(*key)
    with torch.random.fork_rng(devices=[]), ExitStack() as afterwards:
        torch.default_generator.manual_seed(seed)
        if gpu := _gpu_in_use():
            afterwards.callback(gpu.set_rng_state, gpu.get_rng_state())
            gpu.manual_seed(seed)
        yield


def _gpu_in_use() -> Any:
    """Its module, such as `torch.cuda`. Asking must not start CUDA, or no rank could be forked afterwards."""
    device = torch.accelerator.current_accelerator()
    module = device and torch.get_device_module(device)
    return module if module and getattr(module, "is_initialized", module.is_available)() else None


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

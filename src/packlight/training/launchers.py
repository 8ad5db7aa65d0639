"""Several ranks: what they share, and what differs between the ways in which Lightning starts them."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from packlight.errors import require

HANDED_BACK = "packlight"  # The entry that a worker adds to the state dict which it hands back.

_SHARDS = "splits each weight among the ranks, and pruning, masks and seals need it whole on every one"
_REFUSED = {"fsdp": _SHARDS, "deepspeed": _SHARDS, "modelparallel": _SHARDS, "xla": "has never been tried"}


def check_strategy(name: str) -> None:
    """Refuse a strategy, given the name of its class or its name in Lightning's registry."""
    for kind, reason in _REFUSED.items():
        require(
            not re.match(f"(single_|singledevice)?{kind}", name.lower()),
            f"trainer.strategy {name} is not supported, because it {reason}. Use ddp for several devices.",
        )


def writes_files(trainer: Trainer) -> bool:
    """Whether this process keeps the run's folder. Of all ranks on all nodes, only the first does."""
    return trainer.is_global_zero and not trainer.fast_dev_run  # type: ignore[attr-defined]


def share_buffers(trainer: Trainer) -> None:
    """Give all ranks the first one's buffers. DDP is told not to, because no training step needs them."""
    if trainer.world_size > 1 and trainer.model is not None:
        for buffer in trainer.model.buffers():
            torch.distributed.broadcast(buffer, src=0)


def start_method(trainer: Trainer) -> str | None:
    """multiprocessing's, where the ranks are workers of this process, as in ddp_spawn and ddp_notebook."""
    method = getattr(trainer.strategy, "_start_method", "popen")
    return None if method == "popen" else method


@contextmanager
def one_thread() -> Iterator[None]:
    """For work before a fork. Once OpenMP has started threads, it hangs in a forked process."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class HandBack(Callback):
    """Workers return only a state dict to the process that started them, so `entry` must travel in it."""

    def __init__(self, entry: Callable[[], dict[str, Any]]) -> None:
        self._entry = entry

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and start_method(trainer):
            entry = self._entry()
            pl_module.register_state_dict_post_hook(lambda _, state, *__: state.update({HANDED_BACK: entry}))

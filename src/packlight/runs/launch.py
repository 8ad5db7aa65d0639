"""What a run does differently under torchrun or SLURM, or when it starts its ranks as workers."""

import logging
import multiprocessing
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from jsonargparse import Namespace
from lightning.pytorch import Callback, Trainer
from torch.multiprocessing import ProcessRaisedException

from packlight.errors import PacklightError, require
from packlight.runs.hardware import default_precision, keep_freed_memory
from packlight.runs.messages import quiet_lightning, shown
from packlight.training.launchers import check_strategy, one_thread, start_method

_RESTARTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
_FOR_THE_WORKERS_LIFE = ExitStack()


def is_restart() -> bool:
    """Whether SLURM has requeued this job, or torchrun has started its workers again."""
    return any(os.environ.get(name, "0") != "0" for name in _RESTARTS)


def usual_precision(accelerator: Any, strategy: Any) -> str:
    """The default precision. Asking starts CUDA, after which no rank can be forked, so a fork asks."""
    if not (re.search("fork|notebook", str(strategy)) and torch.cuda.device_count()):
        return default_precision(accelerator)
    with multiprocessing.get_context("fork").Pool(1) as apart:
        return apart.apply(default_precision, (accelerator,))


def fit_to_launcher(trainer: Namespace) -> None:
    """Refuse a strategy before Lightning asks for its hardware, and take torchrun's counts as defaults."""
    check_strategy(getattr(trainer.strategy, "class_path", str(trainer.strategy)).rpartition(".")[2])
    if counts := _torchrun():
        here, everywhere = counts
        trainer.devices = here if trainer.devices == "auto" else trainer.devices
        trainer.num_nodes = everywhere // here if trainer.num_nodes == 1 else trainer.num_nodes


def check_ranks(trainer: Trainer, devices: object) -> None:
    """Refuse a launcher that has started another number of processes than `devices` asks for."""
    asked, counts = trainer.num_devices * trainer.num_nodes, _torchrun()
    started = counts[1] if counts else trainer.world_size
    require(
        asked == started or devices == "auto",
        f"the launcher started {started} process(es), and trainer.devices and num_nodes come to {asked}. "
        "Start one for each device: with srun --ntasks-per-node, or torchrun --nproc-per-node.",
    )


def _torchrun() -> tuple[int, int] | None:
    """Its processes on this node, and on all."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    return int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])


@contextmanager
def before_workers(trainer: Trainer) -> Iterator[None]:
    """For checks that the workers will repeat. The first of them prints the notices."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with nullcontext() if start_method(trainer) == "spawn" else one_thread():
            yield
    finally:
        logging.disable(before)


@contextmanager
def workers_errors() -> Iterator[None]:
    """A worker's error arrives as the text of its traceback."""
    try:
        yield
    except ProcessRaisedException as error:
        _, *messages = re.split(r"^packlight\.[\w.]+Error: ", str(error), flags=re.MULTILINE)
        if not messages or "\nTraceback" in messages[-1]:
            raise
        raise PacklightError(messages[-1].strip()) from None


class WorkerSetup(Callback):
    """Sets a spawned worker's logs and allocator when it is unpickled there, which is before any hook."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, ()


def _arrive() -> Callback:
    _FOR_THE_WORKERS_LIFE.enter_context(shown())
    _FOR_THE_WORKERS_LIFE.enter_context(quiet_lightning())
    keep_freed_memory()
    return Callback()

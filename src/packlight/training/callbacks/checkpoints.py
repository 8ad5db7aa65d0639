"""Checkpoints: written whole or not at all, and only between epochs, where resuming is exact."""

from __future__ import annotations

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from packlight.errors import PacklightError, require
from packlight.files import write_atomically
from packlight.report import run_files

if TYPE_CHECKING:
    from packlight.training.module import TaskModule

CHECKPOINT_VERSION = 2


class Checkpoints(Callback):
    """Writes `last.ckpt` before the first epoch and after each, and `best.ckpt` if the module wants one."""

    def setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # Lightning's own writer goes through the temp folder, and swallows a PermissionError.
        trainer.strategy.checkpoint_io = _AtomicIO()

    def on_train_start(self, trainer: Trainer, module: TaskModule) -> None:  # type: ignore[override]
        if module.position.epochs == 0:
            _save(trainer, run_files.LAST_CHECKPOINT)

    def on_train_epoch_end(self, trainer: Trainer, module: TaskModule) -> None:  # type: ignore[override]
        if module.position.mid_epoch:
            return
        top1 = module.record.epochs[-1].get("val_top1", -1.0)
        if module.keeps_best and top1 > module.record.best_top1:
            module.record.best_top1 = top1
            _save(trainer, run_files.BEST_CHECKPOINT)
        _save(trainer, run_files.LAST_CHECKPOINT)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """packlight's part of a checkpoint. Only tensors and plain values are unpickled."""
    require(
        path.is_file(), f"there is no checkpoint file {path}. A run's is its {run_files.LAST_CHECKPOINT}."
    )
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise PacklightError(
            f"{path} is damaged or is not a checkpoint. Give a run's {run_files.LAST_CHECKPOINT}."
        ) from error
    return saved_state(checkpoint)


def saved_state(checkpoint: Any) -> dict[str, Any]:
    """packlight's part of a loaded checkpoint, if this version can read it."""
    require(
        isinstance(checkpoint, dict) and "packlight" in checkpoint,
        "this file is not a checkpoint that packlight wrote.",
    )
    version = checkpoint["packlight"]["format_version"]
    require(
        version <= CHECKPOINT_VERSION,
        f"the checkpoint has format {version}, and this packlight reads up to {CHECKPOINT_VERSION}. "
        "Upgrade packlight.",
    )
    return checkpoint["packlight"]


def _save(trainer: Trainer, name: str) -> None:
    if not trainer.fast_dev_run:  # type: ignore[attr-defined]
        trainer.save_checkpoint(Path(trainer.default_root_dir, name), weights_only=False)


class _AtomicIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        content = io.BytesIO()
        torch.save(checkpoint, content)
        write_atomically(Path(path), content.getbuffer())

"""Checkpoints: written whole or not at all, and only between epochs, where resuming is exact."""

import io
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from packlight.files import write_atomically
from packlight.report import run_files
from packlight.report.record import Record
from packlight.training.schedule import Progress


class Checkpoints(Callback):
    """Writes `last.ckpt` before the first epoch and after each, and with `keeps_best` also `best.ckpt`."""

    def __init__(self, progress: Progress, record: Record, keeps_best: bool) -> None:
        self._progress, self._record, self._keeps_best = progress, record, keeps_best

    def setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # Lightning's own writer goes through the temp folder, and swallows a PermissionError.
        trainer.strategy.checkpoint_io = _AtomicIO()

    def on_train_start(self, trainer: Trainer, _: LightningModule) -> None:
        if self._progress.position.epochs == 0:
            _save(trainer, run_files.LAST_CHECKPOINT)

    def on_train_epoch_end(self, trainer: Trainer, _: LightningModule) -> None:
        if self._progress.position.mid_epoch:
            return
        top1 = self._record.epochs[-1].get("val_top1", -1.0)
        if self._keeps_best and top1 > self._record.best_top1:
            self._record.best_top1 = top1
            _save(trainer, run_files.BEST_CHECKPOINT)
        _save(trainer, run_files.LAST_CHECKPOINT)


def _save(trainer: Trainer, name: str) -> None:
    if not trainer.fast_dev_run:  # type: ignore[attr-defined]
        trainer.save_checkpoint(Path(trainer.default_root_dir, name), weights_only=False)


class _AtomicIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        content = io.BytesIO()
        torch.save(checkpoint, content)
        write_atomically(Path(path), content.getbuffer())

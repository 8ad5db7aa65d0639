"""Checkpoints: written whole or not at all, and only between epochs, where resuming is exact."""

import io
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from packlight.errors import require
from packlight.files import is_url, write_atomically
from packlight.packnet.ownership import MAX_TASKS
from packlight.results import run_files
from packlight.results.record import Record
from packlight.training.journal import LONG, Journal
from packlight.training.launchers import writes_files
from packlight.training.schedule import Progress


class Checkpoints(Callback):
    """Writes `last.ckpt` before the first epoch and after each, and with `best_by` also `best.ckpt`."""

    def __init__(
        self, progress: Progress, record: Record, best_by: str | None, journal: Journal | None
    ) -> None:
        self._journal = journal
        self._progress, self._record, self._best_by = progress, record, best_by

    def setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        plugin = trainer.strategy.checkpoint_io
        require(
            not (self._journal and isinstance(plugin, AsyncCheckpointIO)),
            f"{type(plugin).__name__} cannot serve a pack of more than {LONG} tasks, whose last.ckpt must be "
            "on disk before its old journal is removed. Leave it out of trainer.plugins.",
        )
        if type(plugin) is TorchCheckpointIO:  # A user's own is kept.
            trainer.strategy.checkpoint_io = _AtomicIO()

    def on_train_start(self, trainer: Trainer, _: LightningModule) -> None:
        if self._journal:
            self._journal.begin(Path(trainer.default_root_dir) if writes_files(trainer) else None)
            trainer.strategy.barrier()  # The other ranks have let go of the earlier journal.
        if self._progress.position.epochs == 0:
            self._save_last(trainer)

    def on_train_epoch_end(self, trainer: Trainer, _: LightningModule) -> None:
        if self._progress.position.mid_epoch:
            return
        top1 = self._record.epochs[-1].get(self._best_by or "", -1.0)
        if top1 > self._record.best_top1:
            self._record.best_top1 = top1
            _save(trainer, run_files.BEST_CHECKPOINT)
        self._save_last(trainer)

    def on_train_end(self, trainer: Trainer, _: LightningModule) -> None:
        # Up to the limit of release 0.1, a run's last checkpoint stands alone, as it did there.
        if self._journal and not self._progress.position.mid_epoch and self._journal.tasks <= MAX_TASKS:
            _save(trainer, run_files.LAST_CHECKPOINT)
            self._journal.remove()

    def _save_last(self, trainer: Trainer) -> None:
        with self._journal.writing() if self._journal else nullcontext():
            _save(trainer, run_files.LAST_CHECKPOINT)


def _save(trainer: Trainer, name: str) -> None:
    if not trainer.fast_dev_run:  # type: ignore[attr-defined]
        trainer.save_checkpoint(Path(trainer.default_root_dir, name), weights_only=False)


class _AtomicIO(TorchCheckpointIO):
    """Lightning's own writer goes through the temp folder, and swallows a PermissionError."""

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # On SLURM's signal Lightning saves in the middle of an epoch, and the requeued job asks for that.
        last = Path(path).with_name(run_files.LAST_CHECKPOINT)
        requeued = Path(path).match("hpc_ckpt_*.ckpt") and last.exists()
        return super().load_checkpoint(last if requeued else path, *args, **kwargs)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if is_url(path):  # As a user's own ModelCheckpoint may give.
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        content = io.BytesIO()
        torch.save(checkpoint, content)
        write_atomically(Path(path), content.getbuffer())

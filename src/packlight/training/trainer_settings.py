"""Fits a `Trainer` to a schedule, and refuses the settings that would break one."""

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from packlight.errors import require

_PLAIN_BATCHNORM = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def synchronises_batchnorm(trainer: Trainer) -> bool:
    """Whether `sync_batchnorm` is set. The trainer has no public attribute for it."""
    return getattr(trainer.strategy, "_layer_sync", None) is not None


def adapt_trainer(trainer: Trainer, backbone: nn.Module, epochs: int, validate_every: int) -> None:
    """Make `trainer` run `epochs` epochs, or stop earlier at its own `max_epochs`, to be resumed."""
    if not trainer.fast_dev_run:  # type: ignore[attr-defined]
        for setting, is_set in {
            "max_steps": trainer.max_steps != -1,
            "min_steps": trainer.min_steps,
            "val_check_interval": trainer.val_check_interval != 1.0
            or isinstance(trainer.val_check_interval, int),
            "overfit_batches": trainer.overfit_batches,  # type: ignore[attr-defined]
        }.items():
            require(
                not is_set,
                f"trainer.{setting} is not supported: tasks and phases are whole epochs. Set their length "
                "with --model.epochs, and an epoch's with --trainer.limit_train_batches.",
            )
    require(
        trainer.limit_train_batches, "trainer.limit_train_batches is 0, which leaves nothing to train on."
    )
    require(
        not any(isinstance(callback, EarlyStopping) for callback in trainer.callbacks),  # type: ignore[attr-defined]
        "EarlyStopping would end the whole run and not one phase. Set --model.epochs.",
    )
    require(
        not synchronises_batchnorm(trainer)
        or all(
            type(layer) in _PLAIN_BATCHNORM for layer in backbone.modules() if isinstance(layer, _BatchNorm)
        ),
        "trainer.sync_batchnorm would drop the activations that this backbone keeps in its BatchNorm layers.",
    )
    limit = trainer.max_epochs
    trainer.fit_loop.max_epochs = epochs if limit is None or limit < 0 else min(limit, epochs)
    trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]
    trainer.num_sanity_val_steps = 0
    if trainer.check_val_every_n_epoch is None:
        trainer.check_val_every_n_epoch = validate_every

"""Fits a `Trainer` to a schedule, and refuses the settings that would break one."""

import copy
import logging

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from packlight.data.datamodule import TaskData
from packlight.errors import PacklightError, require
from packlight.training.multihead import Multihead
from packlight.training.optimizers import optimizer_class
from packlight.training.schedule import Schedule

log = logging.getLogger(__name__)

_LIGHTNINGS_LIMIT = 1000  # Of epochs, for a trainer that sets none.
_PLAIN_BATCHNORM = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def synchronises_batchnorm(trainer: Trainer) -> bool:
    """Whether `sync_batchnorm` is set. The trainer has no public attribute for it."""
    return getattr(trainer.strategy, "_layer_sync", None) is not None


def adapt_trainer(
    trainer: Trainer, backbone: nn.Module, schedule: Schedule, data: TaskData, cuda_graphs: bool
) -> None:
    """Make `trainer` run the schedule, or stop earlier at its own `max_epochs`, to be resumed."""
    require(schedule.epochs, "there is nothing to train: every phase has 0 epochs.")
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
                "with --model.steps or --model.epochs, and an epoch's with --trainer.limit_train_batches.",
            )
    require(
        trainer.limit_train_batches, "trainer.limit_train_batches is 0, which leaves nothing to train on."
    )
    require(
        not any(isinstance(callback, EarlyStopping) for callback in trainer.callbacks),  # type: ignore[attr-defined]
        "EarlyStopping would end the whole run and not one phase. Set --model.patience.",
    )
    require(
        not synchronises_batchnorm(trainer)
        or all(
            type(layer) in _PLAIN_BATCHNORM for layer in backbone.modules() if isinstance(layer, _BatchNorm)
        ),
        "trainer.sync_batchnorm would drop the activations that this backbone keeps in its BatchNorm layers.",
    )
    require(
        not cuda_graphs
        or (trainer.strategy.root_device.type == "cuda" and trainer.accumulate_grad_batches == 1),
        "cuda_graphs needs a CUDA device, and no gradient accumulation.",
    )
    require(
        not getattr(trainer.precision_plugin, "scaler", None)
        or not any(issubclass(optimizer_class(one.optimizer), torch.optim.LBFGS) for one in schedule.phases),
        "LBFGS cannot train with the loss scale of 16-mixed. Use bf16-mixed or 32-true.",
    )
    limit, epochs = trainer.max_epochs, schedule.epochs
    if limit == _LIGHTNINGS_LIMIT < epochs:
        log.warning(
            "The trainer will stop after %d of %d epochs. max_epochs=-1 runs them all.", limit, epochs
        )
    trainer.fit_loop.max_epochs = epochs if limit is None or limit < 0 else min(limit, epochs)
    trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]
    trainer.num_sanity_val_steps = 0
    if trainer.check_val_every_n_epoch is None:
        # Validating after each short epoch on a large split would take longer than training.
        val, train = (
            sum(len(t.images.splits[split]) for t in data.tasks.values()) for split in ("val", "train")
        )
        trainer.check_val_every_n_epoch = max(1, val // train)


def check_smallest_batch(multihead: Multihead, data: TaskData, world_size: int) -> None:
    """Refuse batches of one image, where the backbone's BatchNorm cannot train on them."""
    if all(data.smallest_batch(task, world_size) > 1 for task in data.tasks):
        return
    try:
        with torch.no_grad():
            copy.deepcopy(multihead.backbone).train()(multihead.blank_images(1))
    except ValueError:
        raise PacklightError(
            "this backbone's BatchNorm cannot train on a batch of one image. Raise data.batch_size."
        ) from None

"""Fits a `Trainer` to a schedule, and refuses the settings that would break one."""

import logging

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from packlight.data.datamodule import TaskData
from packlight.errors import PacklightError, require
from packlight.files import user_path
from packlight.networks.state import call_with, evaluating, places_of
from packlight.seeds import seeded
from packlight.training.launchers import check_strategy
from packlight.training.multihead import Multihead
from packlight.training.optimizers import optimizer_class
from packlight.training.schedule import Schedule

log = logging.getLogger(__name__)

_LIGHTNINGS_LIMIT = 1000  # Of epochs, for a trainer that sets none.
# The settings that would break a schedule, each with the values that mean "not set".
REFUSED = {"max_steps": (-1,), "min_steps": (None, 0), "val_check_interval": (1.0,), "overfit_batches": (0,)}
_PLAIN_BATCHNORM = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def synchronises_batchnorm(trainer: Trainer) -> bool:
    """Whether `sync_batchnorm` is set. The trainer has no public attribute for it."""
    return getattr(trainer.strategy, "_layer_sync", None) is not None


def check_trainer(trainer: Trainer) -> None:
    """Refuse what serves neither training nor scoring."""
    for kind in type(trainer.strategy).__mro__:
        check_strategy(kind.__name__)
    user_path(trainer.default_root_dir)  # It refuses a URL, where nothing can be locked or replaced at once.
    require(
        trainer.precision != "64-true" or trainer.strategy.root_device.type != "mps",
        "Apple's MPS has no float64. Choose another trainer.precision, or trainer.accelerator cpu.",
    )


def adapt_trainer(
    trainer: Trainer, backbone: nn.Module, schedule: Schedule, data: TaskData, cuda_graphs: bool
) -> None:
    """Make `trainer` run the schedule, or stop earlier at its own `max_epochs`, to be resumed."""
    require(schedule.epochs, "there is nothing to train: every phase has 0 epochs.")
    if not trainer.fast_dev_run:  # type: ignore[attr-defined]
        for setting, unset in REFUSED.items():
            value = getattr(trainer, setting)
            require(
                value in unset and (setting != "val_check_interval" or isinstance(value, float)),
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
        val, train = (sum(len(t.splits[split]) for t in data.tasks.values()) for split in ("val", "train"))
        trainer.check_val_every_n_epoch = max(1, val // train)


def check_training_pass(multihead: Multihead, data: TaskData, world_size: int) -> None:
    """Refuse a backbone that fails only in training mode: on images of this size, or on a batch of one."""
    backbone, size = multihead.backbone, multihead.image_size

    def trial(count: int, with_batchnorm: bool) -> None:
        copies = {key: tensor.clone() for key, tensor in backbone.named_buffers()}
        with evaluating(backbone), seeded("trial"):
            for layer in backbone.train().modules():
                layer.training &= with_batchnorm or not isinstance(layer, _BatchNorm)
            call_with(backbone, places_of(backbone), copies, multihead.blank_images(count))

    try:  # A synchronised BatchNorm would ask for the other ranks.
        trial(2, with_batchnorm=False)
    except Exception as error:  # Other people's code.
        raise PacklightError(
            f"the backbone cannot train on images of {size} x {size} pixels; try another data.image_size. "
            f"It raised {error!r:.200}"
        ) from error
    try:
        if any(data.smallest_batch(task, world_size) == 1 for task in data.tasks):
            trial(1, with_batchnorm=True)
    except ValueError:
        raise PacklightError(
            "this backbone's BatchNorm cannot train on a batch of one image. Raise data.batch_size."
        ) from None

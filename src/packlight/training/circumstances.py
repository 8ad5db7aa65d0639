"""What results.json says of a run's data and trainer, so that a report averages only runs that are alike."""

from typing import Any

from lightning.pytorch import Trainer

from packlight.data.datamodule import TaskData
from packlight.training.arguments import plain_values
from packlight.training.trainer_settings import synchronises_batchnorm

_OF_TRAINER = (
    *("precision", "accumulate_grad_batches", "limit_train_batches", "limit_val_batches"),
    *("gradient_clip_val", "gradient_clip_algorithm"),
)


def circumstances(trainer: Trainer, data: TaskData, has_config: bool) -> dict[str, Any]:
    """A run from the command line has all of its settings in config.yaml, and needs few here."""
    always = {"devices": trainer.world_size, "batch_size": max(t.batch_size for t in data.tasks.values())}
    if has_config:
        return always
    chosen = {name: getattr(trainer, name) for name in _OF_TRAINER}
    chosen = {name: getattr(value, "value", value) for name, value in chosen.items()}  # One is an enum.
    return {
        **always,
        "data_arguments": plain_values(data.arguments),
        "trainer_arguments": {**chosen, "sync_batchnorm": synchronises_batchnorm(trainer)},
    }

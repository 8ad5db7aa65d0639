"""What Weights & Biases gets beside the curves: the config, the accuracy table and the pack."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger

from packlight.training.callbacks.results import fit_results, pack_paths

if TYPE_CHECKING:
    from packlight.training.module import TaskModule


class WandbRun(Callback):
    """Does nothing unless the trainer has a `WandbLogger`."""

    def on_fit_start(self, trainer: Trainer, module: TaskModule) -> None:  # type: ignore[override]
        for logger in _loggers(trainer):
            logger.log_hyperparams(module.config or {})

    def on_train_end(self, trainer: Trainer, module: TaskModule) -> None:  # type: ignore[override]
        packs = [path for path in pack_paths(module) if path.exists()]
        for logger in _loggers(trainer) if packs else ():
            results = fit_results(module)
            names = module.finished_tasks()
            rows = [[after, *map(row.get, names)] for after, row in results["accuracy_matrix"].items()]
            logger.log_table("accuracy", ["after", *names], rows, step=trainer.global_step)
            logger.experiment.summary.update(
                {key: results[key] for key in ("mean_top1", "backward_transfer")}
            )
            stored = packs[0] if len(packs) == 1 else packs[0].parent
            logger.experiment.log_artifact(stored, name=f"pack-{logger.experiment.id}", type="model")


def _loggers(trainer: Trainer) -> list[WandbLogger]:
    return [
        logger for logger in trainer.loggers if isinstance(logger, WandbLogger) and trainer.is_global_zero
    ]

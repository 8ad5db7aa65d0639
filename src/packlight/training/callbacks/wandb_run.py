"""What Weights & Biases gets beside the curves: the config, tables of the results, and the pack."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger

from packlight.report.flat_tables import flat_tables
from packlight.training.callbacks.results import ResultFiles


class WandbRun(Callback):
    """Does nothing unless the trainer has a `WandbLogger`."""

    def __init__(self, files: ResultFiles, config: dict[str, Any] | None) -> None:
        self._files, self._config = files, config

    def on_fit_start(self, trainer: Trainer, _: LightningModule) -> None:
        for logger in _loggers(trainer):
            logger.log_hyperparams(self._config or {})

    def on_train_end(self, trainer: Trainer, _: LightningModule) -> None:
        packs = self._files.packs()
        for logger in _loggers(trainer) if packs else ():
            results = self._files.results()
            for name, (columns, rows) in flat_tables(results).items():
                logger.log_table(name, columns, rows, step=trainer.global_step)
            totals = ("mean_top1", "mean_top1_without_task", "backward_transfer")
            logger.experiment.summary.update({key: results[key] for key in totals if key in results})
            stored = packs[0] if len(packs) == 1 else packs[0].parent
            logger.experiment.log_artifact(stored, name=f"pack-{logger.experiment.id}", type="model")


def _loggers(trainer: Trainer) -> list[WandbLogger]:
    return [
        logger for logger in trainer.loggers if isinstance(logger, WandbLogger) and trainer.is_global_zero
    ]

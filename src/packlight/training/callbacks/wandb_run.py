"""What Weights & Biases gets beside the curves: the config, tables of the results, and the pack."""

import os
from typing import Any
from weakref import WeakSet

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger

from packlight.report.flat_tables import flat_tables
from packlight.training.callbacks.results import ResultFiles

# Loggers for which nobody has chosen a run. Opening a checkpoint makes new callbacks, which must know them.
_WITHOUT_RUN = WeakSet[WandbLogger]()


class WandbRun(Callback):
    """Does nothing unless the trainer has a `WandbLogger`."""

    def __init__(self, trainer: Trainer, files: ResultFiles, config: dict[str, Any] | None) -> None:
        self._trainer, self._files, self._config = trainer, files, config
        _WITHOUT_RUN.update(filter(_has_no_run, _loggers(trainer)))

    def state_dict(self) -> dict[str, Any]:
        return {"id": loggers[0].experiment.id} if (loggers := _loggers(self._trainer)) else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on in the checkpoint's run. The command line has named it already, and so may a user."""
        for logger in _loggers(self._trainer):
            if logger in _WITHOUT_RUN and self._trainer.state.fn == "fit":
                logger.experiment.finish()  # Lightning starts a run before it opens the checkpoint.
                logger._experiment, logger._wandb_init["id"] = None, state_dict["id"]

    def on_fit_start(self, trainer: Trainer, _: LightningModule) -> None:
        for logger in _loggers(trainer):
            _WITHOUT_RUN.discard(logger)
            logger.log_hyperparams(self._config or {})

    def on_train_end(self, trainer: Trainer, _: LightningModule) -> None:
        packs = self._files.packs()
        for logger in _loggers(trainer) if packs else ():
            results = self._files.results()
            for name, (columns, rows) in flat_tables(results).items():
                logger.log_table(name, columns, rows, step=trainer.global_step)
            totals = ("mean_top1", "mean_interval", "mean_top1_without_task", "backward_transfer")
            logger.experiment.summary.update({key: results[key] for key in totals if key in results})
            stored = packs[0] if len(packs) == 1 else packs[0].parent
            logger.experiment.log_artifact(stored, name=f"pack-{logger.experiment.id}", type="model")


def _has_no_run(logger: WandbLogger) -> bool:
    import wandb

    return not (logger.version or wandb.run or os.environ.get("WANDB_RUN_ID"))


def _loggers(trainer: Trainer) -> list[WandbLogger]:
    return [
        logger for logger in trainer.loggers if isinstance(logger, WandbLogger) and trainer.is_global_zero
    ]

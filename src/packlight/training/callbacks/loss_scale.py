"""The loss scale of `16-mixed`."""

from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import LightningModule, Trainer

from packlight.training.part import BoundaryCallback

# By scaler, because a trainer that goes on from a checkpoint has a used one, and new callbacks.
_AT_FIRST = WeakKeyDictionary[Any, dict[str, Any]]()


class LossScale(BoundaryCallback):
    """Starts each task from the first scale. It decides which steps are skipped, so none may be inherited."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._scaler: Any = getattr(trainer.precision_plugin, "scaler", None)
        if self._scaler:
            _AT_FIRST.setdefault(self._scaler, self._scaler.state_dict())

    def on_task_start(self, _: Any, task: str) -> None:
        if self._scaler:
            self._scaler.load_state_dict(_AT_FIRST[self._scaler])

"""Times a real fit against rivals that take turns with it."""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from lightning.pytorch import Callback, Trainer
from timing import now, quiet_fit, seconds


class Turns(Callback):
    """Gives each rival an epoch before each epoch of a real fit, and times them all.

    `steps` is the fit's training steps with their loading. `epoch` adds validation, pruning and all files.
    """

    rivals: ClassVar[dict[str, Callable[[], object]]] = {}
    times: ClassVar[dict[str, list[float]]] = defaultdict(list)

    def on_train_epoch_start(self, trainer: Trainer, _: object) -> None:
        if trainer.current_epoch:
            self.on_train_end()
        for name, rival in self.rivals.items():
            self.times[name].append(seconds(rival))
        self._epoch_start = now()

    def on_train_batch_start(self, _trainer: Trainer, _module: object, _batch: object, index: int) -> None:
        if index == 0:
            self._steps_start = now()

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        if trainer.is_last_batch:
            self.times["steps"].append(now() - self._steps_start)

    def on_train_end(self, *_: object) -> None:
        self.times["epoch"].append(now() - self._epoch_start)

    @classmethod
    def during_fit(cls, folder: Path, flags: list[str], **rivals: Callable[[], object]) -> None:
        cls.rivals, cls.times = rivals, defaultdict(list)
        quiet_fit(folder, *flags, f"--trainer.callbacks={json.dumps([{'class_path': f'{__name__}.Turns'}])}")

    @classmethod
    def ratios(cls, first: str, second: str) -> list[float]:
        return [a / b for a, b in zip(cls.times[first], cls.times[second], strict=True)]

"""LightningCLI, for the `trainer` section of a run's settings."""

import json
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from packlight.runs.values import PARSER_OPTIONS
from packlight.training.callbacks.phase_bar import PhaseBar

_DEFAULTS = {
    "trainer.logger": False,
    "trainer.enable_checkpointing": False,
    "trainer.enable_model_summary": False,
    "trainer.max_epochs": -1,
    "trainer.check_val_every_n_epoch": None,
}


class TrainerCLI(LightningCLI):
    """Parses `--trainer` flags, with their callbacks, loggers and plugins, and later builds the Trainer.

    `model` and `data` do not pass through it, because they may hold Python objects, and its parser takes
    quadratic time over a long list of tasks.
    """

    def __init__(self, flags: list[str]) -> None:
        super().__init__(
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            seed_everything_default=False,
            parser_kwargs={"prog": "packlight fit", **PARSER_OPTIONS},
            args=flags,
            run=False,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults(_DEFAULTS)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """Lightning's own would warn that the process has other arguments than these."""
        self.config = parser.parse_args(args)

    def instantiate_classes(self) -> None:
        """Nothing is built until the run has chosen its folder and its precision."""

    def as_dict(self) -> dict[str, Any]:
        return json.loads(self.parser.dump(self.config, format="json", skip_unset=False))["trainer"]

    def build(self, **changes: Any) -> Trainer:
        self.config_init = self.parser.instantiate(self.config)
        given = vars(self.config_init.trainer) | changes
        callbacks = given["callbacks"] or []
        given["callbacks"] = callbacks = [*callbacks] if isinstance(callbacks, list | tuple) else [callbacks]
        has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        if given["enable_progress_bar"] is not False and not has_bar:
            callbacks.append(PhaseBar())
        if given["val_check_interval"] is not None:  # So that it is refused by name, not by Lightning.
            given["check_val_every_n_epoch"] = 1
        return self.instantiate_trainer(**given)

"""`fit`, `validate` and `test`: LightningCLI, with checks up front and a summary at the end."""

import json
import logging
import os
import pkgutil
import re
import secrets
import shlex
import sys
import warnings
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentError, Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException
from lightning.pytorch.utilities.rank_zero import rank_zero_only

import packlight
from packlight.cli import run_folder
from packlight.cli.configs import flag_value, inline_configs, split_flags
from packlight.cli.entries import with_whole_entries
from packlight.cli.hardware import default_precision, keep_freed_memory
from packlight.cli.nulls import refuse_nulls
from packlight.data.datamodule import TaskData
from packlight.data.tasks import DEFAULT_ROOT
from packlight.errors import PacklightError, require
from packlight.files import user_path
from packlight.report import run_files
from packlight.report.text import summary
from packlight.training.callbacks.phase_bar import PhaseBar
from packlight.training.checkpoint import read_checkpoint
from packlight.training.module import TaskModule
from packlight.training.teacher import names_a_pack

# DDP starts the other ranks by running the same command again. This tells them the first rank's folder.
_FOLDER_VARIABLE = "PACKLIGHT_RUN_FOLDER"
_TRAINER_DEFAULTS = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "max_epochs": -1,
    "check_val_every_n_epoch": None,
}
# Warnings about things that packlight does on purpose, or that only Lightning can change.
_NOT_ACTIONABLE = (
    r"Found \d+ module\(s\) in eval mode",
    r"The number of training batches",
    r"You're resuming from a checkpoint that ended before the epoch ended",
    r"It is recommended to use `self.log\(",
    r"LightningCLI's args parameter",
    r"`isinstance\(treespec, LeafSpec\)`",
)


def train(command: str, args: list[str]) -> int:
    """Run one of the three commands and return its exit status."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in _NOT_ACTIONABLE:
        warnings.filterwarnings("ignore", message)
    keep_freed_memory()
    try:
        TrainingCLI(command, split_flags(args))
    except ArgumentError as error:
        raise PacklightError(
            f"{_gist(error)}\n`packlight fit --help` and `--model.help CLASS` list the settings."
        ) from None
    except SIGTERMException:  # Lightning would exit with status 0.
        print("packlight: terminated. --ckpt_path with the run's last.ckpt continues it.", file=sys.stderr)
        return 143
    return 0


class TrainingCLI(LightningCLI):
    """LightningCLI for packlight's modules. A checkpoint's config serves where none is given."""

    model: TaskModule
    datamodule: TaskData

    def __init__(self, command: str, args: list[str]) -> None:
        self.command = command
        given = flag_value(args, "--ckpt_path")
        self.checkpoint = user_path(given) if given not in (None, "null") else None
        self.saved = read_checkpoint(self.checkpoint) if self.checkpoint else None
        inherited = []
        if self.saved and self.saved["config"] and not flag_value(args, "--config", "-c"):
            inherited = ["--config", json.dumps(_inheritable(self.saved["config"], command))]
        for name in packlight.__all__:
            getattr(packlight, name)  # Imported, so that `--model NAME` finds the class.
        super().__init__(
            TaskModule,
            TaskData,
            subclass_mode_model=True,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            seed_everything_default=0,
            trainer_defaults=_TRAINER_DEFAULTS,
            parser_kwargs={"prog": "packlight", "exit_on_error": False, command: {"exit_on_error": False}},
            args=[command, *inherited, *with_whole_entries(inline_configs(args))],
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the one that was asked for: a parser is slow to build."""
        hidden = (
            {"train_dataloaders", "val_dataloaders"} if self.command == "fit" else {"dataloaders", "verbose"}
        )
        return {self.command: {"model", "datamodule", "weights_only", *hidden}}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.set_defaults({"model": {"class_path": "packlight.PackNetTask"}})

    def _parse_ckpt_path(self) -> None:
        """Lightning would let the checkpoint's hyperparameters override the config and the flags."""

    def instantiate_classes(self) -> None:
        settings = self.config[self.command]
        if settings.ckpt_path and not self.checkpoint:  # It came from a config file.
            self.checkpoint = user_path(settings.ckpt_path)
            self.saved = read_checkpoint(self.checkpoint)
        require(self.checkpoint or self.command == "fit", f"{self.command} needs --ckpt_path RUN/last.ckpt.")
        self.folder = self._choose_folder(settings.trainer.default_root_dir)
        if settings.trainer.precision is None and not self.saved and not settings.trainer.plugins:
            if pkgutil.resolve_name(settings.model.class_path).suits_mixed_precision:
                settings.trainer.precision = default_precision(settings.trainer.accelerator)
        elif settings.trainer.precision is None and self.saved and self.saved["config"]:
            settings.trainer.precision = self.saved["config"]["trainer"]["precision"]
        settings.trainer.default_root_dir = None  # A run's folder can be moved, so no file names it.
        config = json.loads(self._parser(self.command).dump(settings, format="json", skip_unset=False))
        refuse_nulls(config)
        settings.trainer.default_root_dir = str(self.folder)
        run_id = (self.saved or {}).get("run_id") or os.environ.get("WANDB_RUN_ID") or secrets.token_hex(4)
        _point_wandb_at(settings.trainer.logger, self.folder, run_id)
        try:
            super().instantiate_classes()
        except (ValueError, MisconfigurationException) as error:
            raise PacklightError(_gist(error)) from error
        self.model.config, self.model.run_id = _portable(config), run_id

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        settings = self.config_init[self.command].trainer
        callbacks = settings.callbacks or []
        callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
        if settings.enable_progress_bar is not False and not any(
            isinstance(c, ProgressBar) for c in callbacks
        ):
            callbacks = [*callbacks, PhaseBar()]
        if settings.val_check_interval is not None:  # So that it is refused by name, not by Lightning.
            kwargs["check_val_every_n_epoch"] = 1
        return super().instantiate_trainer(callbacks=callbacks, **kwargs)

    def _choose_folder(self, setting: object) -> Path:
        if setting is not None:
            return user_path(str(setting))
        if self.checkpoint:
            return self.checkpoint.parent
        if _is_first_rank():
            return run_folder.unused_folder()
        require(_FOLDER_VARIABLE in os.environ, "with an outside launcher, set --trainer.default_root_dir.")
        return Path(os.environ[_FOLDER_VARIABLE])

    def _prepare(self) -> dict[str, Any]:
        """Find every fault while there is still one process, and return the trainer's arguments."""
        if self.saved:
            self.model.expect_checkpoint(self.saved)
        self.model.prepare(self.trainer, self.datamodule, self.command)
        if self.saved:
            self.model.check_checkpoint(self.saved, resuming=self.command == "fit")
        self.saved = None
        return {"datamodule": self.datamodule, "ckpt_path": self.checkpoint, "weights_only": True}

    def fit(self, **_: Any) -> None:
        writes = _is_first_rank() and not self.trainer.fast_dev_run  # type: ignore[attr-defined]
        if writes:
            run_folder.check_available(self.folder, self.checkpoint)
        arguments = self._prepare()
        if writes:
            run_folder.write_config(self.folder, self.model.config or {})
        os.environ[_FOLDER_VARIABLE] = str(self.folder)
        self.trainer.fit(self.model, **arguments)
        if writes:
            self._print_outcome()

    def validate(self, **_: Any) -> None:
        self.trainer.validate(self.model, verbose=False, **self._prepare())
        self._report_scores("val")

    def test(self, **_: Any) -> None:
        self.trainer.test(self.model, verbose=False, **self._prepare())
        self._report_scores("test")

    def _report_scores(self, split: str) -> None:
        if self.trainer.is_global_zero:
            path = self.folder / run_files.EVALUATION_RESULTS[split]
            print(f"{summary(json.loads(path.read_bytes()))}\n\nResults: {_short(path)}")

    def _print_outcome(self) -> None:
        path = self.folder / run_files.RESULTS
        if not path.exists():
            print("Stopped before the end of the first epoch. The same command starts the run again.")
            return
        results = json.loads(path.read_bytes())
        print(f"\n{summary(results)}\n")
        if not results["finished"]:
            last = shlex.quote(_short(self.folder / run_files.LAST_CHECKPOINT))
            done, planned = results["epochs"].values()
            print(f"Stopped after {done} of {planned} epochs. To go on: packlight fit --ckpt_path {last}")
        names = sorted(file.name for file in self.folder.iterdir() if not file.name.startswith("."))
        print(f"Files in {_short(self.folder)}: {', '.join(names)}")


def _gist(error: Exception) -> str:
    """jsonargparse's message on one line, without its account of each alternative of an optional type."""
    noise = (
        *("Does not validate", "Subtypes:", "Errors:", "Given value"),
        *("Expected a <class 'NoneType'>", "Expected a path but"),
    )
    lines = [line.strip().removeprefix("- ") for line in str(error).splitlines()]
    text = " ".join(dict.fromkeys(line for line in lines if line and not line.startswith(noise)))
    text = re.sub(r"Problem with given class_path '([^']*)'|Parser key \"([^\"]*)\"", r"\1\2", text)
    return re.sub(r"<class '([^']*)'>|typing\.", r"\1", text)


def _is_first_rank() -> bool:
    """Known from the launcher's environment, before the trainer has joined the other ranks."""
    return getattr(rank_zero_only, "rank", 0) == 0


def _short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _portable(config: dict[str, Any]) -> dict[str, Any]:
    """The config as a run keeps it: it works from any folder, and names the module by its public path."""
    config = {key: value for key, value in config.items() if key not in ("config", "ckpt_path")}
    data, model = config["data"], config["model"]
    on_disk = [task for task in data["tasks"] or [] if task["source"] != "digits"]
    if on_disk:  # Only the common root becomes absolute, so that --data.root can follow data that has moved.
        for task in on_disk if data["root"] is None else ():
            task["root"] = task["root"] or DEFAULT_ROOT
        data["root"] = str(user_path(data["root"] or "."))
    arguments = model["init_args"]
    if arguments.get("pack"):
        arguments["pack"] = str(user_path(arguments["pack"]))
    for taught in (arguments, *(arguments.get("teachers") or [])):
        if "teacher" in taught and names_a_pack(taught["teacher"]):
            taught["teacher"] = str(user_path(taught["teacher"]))
    if model["class_path"].startswith("packlight."):
        model["class_path"] = "packlight." + model["class_path"].rpartition(".")[2]
    return config


def _inheritable(config: dict[str, Any], command: str) -> dict[str, Any]:
    """A checkpoint's config without what belonged to that one invocation."""
    trainer = {k: v for k, v in config["trainer"].items() if k not in ("max_epochs", "max_time")}
    if command != "fit":  # Scoring needs none of the run's hardware, loggers or limits.
        trainer = {"precision": trainer["precision"]}
    return {**config, "trainer": trainer}


def _point_wandb_at(loggers: Any, folder: Path, run_id: str) -> None:
    """Keep W&B's files in the run's folder, and a resumed fit in the same W&B run."""
    for logger in loggers if isinstance(loggers, list) else [loggers]:
        if isinstance(logger, Namespace) and logger.class_path.endswith("WandbLogger"):
            arguments = logger.init_args
            arguments.id = arguments.id or run_id
            arguments.name = arguments.name or folder.name
            if arguments.save_dir == ".":
                arguments.save_dir = str(folder)

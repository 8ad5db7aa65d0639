"""`fit`, `validate` and `test`: LightningCLI parses and builds, and these run with checks up front."""

import copy
import gc
import json
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentError
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

import packlight
from packlight.cli import launch, run_config, run_folder, task_jobs
from packlight.cli.configs import flag_value, inline_configs, model_settings, split_flags, without_flags
from packlight.cli.entries import parse_long_lists_quickly, with_whole_entries
from packlight.cli.exact_text import with_exact_text
from packlight.cli.hardware import keep_freed_memory
from packlight.cli.messages import quieten_lightning
from packlight.cli.placement import HELP, Placement
from packlight.cli.task_plan import TaskPlan, check_divisible
from packlight.cli.yaml_text import keep_text_in_jsonargparse
from packlight.data.datamodule import TaskData
from packlight.errors import PacklightError, require
from packlight.files import user_path
from packlight.report import run_files
from packlight.report.data_text import as_text
from packlight.training.callbacks.locking import locked
from packlight.training.callbacks.phase_bar import PhaseBar
from packlight.training.checkpoint import read_checkpoint
from packlight.training.launchers import start_method, writes_files
from packlight.training.module import TaskModule

log = logging.getLogger(__name__)

_TRAINER_DEFAULTS = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "max_epochs": -1,
    "check_val_every_n_epoch": None,
}


def train(command: str, args: list[str]) -> int:
    """Run one of the three commands and return its exit status."""
    args = split_flags(args)
    placement = Placement.of(*(flag_value(args, flag) for flag in HELP)) if command == "fit" else None
    try:
        with _quiet_and_clear():
            if placement:
                _fit_side_by_side(without_flags(args, *HELP), placement)
            else:
                TrainingCLI(command, inline_configs(args)).run()
    except SIGTERMException:  # Lightning would exit with status 0.
        print("packlight: terminated. --ckpt_path with the run's last.ckpt continues it.", file=sys.stderr)
        return 143
    return 0


def check_job(args: list[str], placement: Placement) -> tuple[dict[str, Any], list[str]]:
    """Check every setting and image of a fit that will run as a job. Returns its config and its tasks."""
    with _quiet_and_clear():
        cli = TrainingCLI("fit", inline_configs(args), placement)
        cli.model.prepare(cli.trainer, cli.datamodule, "fit")
    config, tasks = cli.model.config or {}, list(cli.model.tasks)
    del cli
    gc.collect()  # The jobs need the memory of the decoded images.
    return config, tasks


def data_for(args: list[str]) -> TaskData:
    """The data of a fit with these arguments."""
    with _quiet_and_clear():
        return TrainingCLI("fit", inline_configs(split_flags(args))).datamodule


def _fit_side_by_side(args: list[str], placement: Placement) -> None:
    cli = TrainingCLI("fit", inline_configs(args), placement)
    require(not cli.checkpoint, "jobs have their own checkpoints. Repeat the command without --ckpt_path.")
    check_divisible(cli.model, cli.trainer, placement)
    placement.check_folder(cli.folder)
    task_jobs.check_available(cli.folder)
    cli.model.prepare(cli.trainer, cli.datamodule, "fit")
    _show(cli.datamodule)
    plan, folder, was_named = TaskPlan.of(cli.model, cli.trainer), cli.folder, cli.folder_was_named
    del cli
    gc.collect()
    task_jobs.fit_side_by_side(plan, folder, placement, was_named)


@contextmanager
def _quiet_and_clear() -> Iterator[None]:
    quieten_lightning()
    keep_freed_memory()
    try:
        yield
    except ArgumentError as error:
        raise PacklightError(
            f"{_gist(error)}\n`packlight fit --help` and `--model.help CLASS` list the settings."
        ) from None


class TrainingCLI(LightningCLI):
    """LightningCLI for packlight's modules. A checkpoint's config serves where none is given.

    With a `placement`, what it builds serves only to check a fit that will run as a job.
    """

    model: TaskModule
    datamodule: TaskData

    def __init__(self, command: str, args: list[str], placement: Placement | None = None) -> None:
        self.command, self._given, self._placement = command, model_settings(args), placement
        self._args = args
        self._shows_help = not {"--help", "-h"}.isdisjoint(args)
        keep_text_in_jsonargparse()
        parse_long_lists_quickly()
        if placement:
            warnings.filterwarnings("ignore", "The `srun` command is available")
        self._open_checkpoint(flag_value(args, "--ckpt_path"))
        if self.saved and self.saved["config"] and not flag_value(args, "--config", "-c"):
            args = ["--config", json.dumps(run_config.inheritable(self.saved["config"], command)), *args]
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
            parser_kwargs={"prog": f"packlight {command}", "exit_on_error": False},
            args=with_whole_entries(with_exact_text(args)),
            run=False,
        )

    def _open_checkpoint(self, given: object) -> None:
        self.checkpoint = None if given in (None, "null") else user_path(str(given))
        self.saved = read_checkpoint(self.checkpoint) if self.checkpoint else None

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--ckpt_path", type=Path | None, help="A run's last.ckpt, to resume or score.")
        if self._shows_help and self.command == "fit":  # They are read earlier, and no config can set them.
            for flag, (metavar, text) in HELP.items():
                parser.add_argument(flag, metavar=metavar, help=text)
        parser.set_defaults({"model": {"class_path": "packlight.PackNetTask"}})

    def instantiate_classes(self) -> None:
        if not self.checkpoint:  # It may come from a config file.
            self._open_checkpoint(self.config.ckpt_path)
        require(self.checkpoint or self.command == "fit", f"{self.command} needs --ckpt_path RUN/last.ckpt.")
        self.folder_was_named = self.config.trainer.default_root_dir is not None
        self.folder = run_folder.choose(self.config.trainer.default_root_dir, self.checkpoint, self._args)
        last = self.folder / run_files.LAST_CHECKPOINT
        if self.command == "fit" and not self._placement and launch.is_restart() and last.exists():
            self._open_checkpoint(last)
        launch.fit_to_launcher(self.config.trainer)
        on_slurm = bool(self._placement and self._placement.slurm is not None)
        run_config.choose_precision(self.config, self.saved, on_this_machine=not on_slurm)
        config = json.loads(self.parser.dump(self.config, format="json", skip_unset=False))
        if self._placement:
            run_config.only_for_checks(self.config, on_this_machine=not on_slurm)
        self.config.trainer.default_root_dir = str(self.folder)
        run_id = run_config.join_wandb_run(self.config.trainer.logger, self.folder, self.saved)
        try:
            super().instantiate_classes()
        except (ValueError, MisconfigurationException) as error:
            raise PacklightError(_gist(error)) from error
        if not self.trainer.is_global_zero:
            logging.getLogger("packlight").setLevel(logging.ERROR)
        self.model.config, self.model.run_id = run_config.portable(config), run_id
        for name in sorted(self._given - config["model"].get("init_args", {}).keys()):
            log.warning("Ignoring model.%s, because %s has no such setting.", name, type(self.model).__name__)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        settings = self.config_init.trainer
        given = settings.callbacks if isinstance(settings.callbacks, list) else [settings.callbacks]
        callbacks = [callback for callback in given if callback]
        if settings.enable_progress_bar is not False and not any(isinstance(c, ProgressBar) for c in given):
            callbacks.append(PhaseBar())
        if settings.val_check_interval is not None:  # So that it is refused by name, not by Lightning.
            kwargs["check_val_every_n_epoch"] = 1
        try:
            return super().instantiate_trainer(callbacks=callbacks, **kwargs)
        except RuntimeError as error:  # As when SLURM was given --ntasks without --ntasks-per-node.
            raise PacklightError(str(error)) from error

    def run(self) -> None:
        """Find every fault while there is still one process, and only then write or start other ranks."""
        fits, model, trainer = self.command == "fit", self.model, self.trainer
        writes = fits and writes_files(trainer)
        launch.check_ranks(trainer, self.config.trainer.devices)
        if writes:
            run_folder.check_available(self.folder, self.checkpoint)
        if self.saved:
            model.expect_checkpoint(self.saved)
        if start_method(trainer):
            # Workers get the unbuilt module, and build their own. A built one's tensors they would share.
            with launch.before_workers(trainer):
                self._check(*copy.deepcopy((model, self.datamodule)), show=writes)
            trainer.callbacks.append(launch.LikeTheCommand())  # type: ignore[attr-defined]
            gc.collect()
        else:
            self._check(model, self.datamodule, show=writes)
        self.saved = None  # It is large, and the trainer reads its own.
        arguments = {"datamodule": self.datamodule, "ckpt_path": self.checkpoint, "weights_only": True}
        model.folder_lock.held_outside = True
        with locked(self.folder) if writes else nullcontext(), launch.workers_errors():
            if writes:
                run_folder.check_available(self.folder, self.checkpoint)  # Another may have run meanwhile.
                run_folder.write_config(self.folder, model.config or {})
            getattr(trainer, self.command)(model, **arguments, **({} if fits else {"verbose": False}))
        if writes or (not fits and trainer.is_global_zero):
            print(run_folder.outcome(self.folder, self.command))

    def _check(self, model: TaskModule, data: TaskData, show: bool) -> None:
        model.prepare(self.trainer, data, self.command)
        if self.saved:
            model.check_checkpoint(self.saved, resuming=self.command == "fit")
        if show:
            _show(data)


def _show(data: TaskData) -> None:
    print(as_text(data.described()), end="\n\n", flush=True)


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

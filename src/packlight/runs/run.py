"""One `fit`, `validate` or `test`: it is built from its settings, checked, and only then started."""

import copy
import gc
import logging
import os
import secrets
import warnings
from collections.abc import Iterable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import seed_everything

from packlight.errors import require
from packlight.files import user_path
from packlight.results import run_files
from packlight.runs import launch, migration, run_folder, task_jobs
from packlight.runs.config import Config, import_path
from packlight.runs.divided_run import DividedRun, check_divisible
from packlight.runs.messages import on_ctrl_c, output, quiet_lightning
from packlight.runs.placement import Placement
from packlight.runs.settings import FOLDER, Setting, flattened
from packlight.runs.values import checked
from packlight.training.checkpoint import read_checkpoint
from packlight.training.launchers import start_method, writes_files
from packlight.training.module import TaskModule
from packlight.training.permission import check_stored_code, without_permission
from packlight.training.plan import Plan


@quiet_lightning()
def execute(command: str, settings: Iterable[Setting], placement: Placement | None = None) -> Path | None:
    """Run `fit`, `validate` or `test`. With a `placement`, the tasks of a fit go side by side.

    Returns the run's folder, or None if this process does not write to it.
    """
    run = Run(command, settings, placement)
    if not placement:
        run.check()
        run.start()
        return run.folder if writes_files(run.trainer) else None
    divided, folder, was_named = run.divide(placement), run.folder, run.config.folder is not None
    del run
    gc.collect()  # The jobs need the memory of the decoded images.
    task_jobs.fit_side_by_side(divided, folder, placement, was_named)
    return folder


class Run:
    """The module, data and trainer of one command, and its folder. Nothing is written before `start`.

    With a `placement`, they serve only to check a fit that will run as jobs.
    """

    def __init__(self, command: str, settings: Iterable[Setting], placement: Placement | None = None) -> None:
        self.command, settings = command, list(settings)
        self._open_checkpoint(dict(settings).get("ckpt_path"))
        if self._saved and self._saved["config"] and not dict(settings).get("config"):
            settings = _stored_settings(self._saved, command, settings) + settings
        self.config = config = Config(settings)
        if not self.checkpoint:  # A config file may name one.
            self._open_checkpoint(config.checkpoint)
        require(self.checkpoint or command == "fit", f"{command} needs --ckpt_path RUN/last.ckpt.")
        self.folder = run_folder.choose(config.folder, self.checkpoint, config.as_dict)
        last = self.folder / run_files.LAST_CHECKPOINT
        if command == "fit" and not placement and launch.is_restart() and last.exists():
            self._open_checkpoint(last)
        self._build(placement)
        if self._saved:
            self.module.expect_checkpoint(self._saved)

    def _open_checkpoint(self, given: str | os.PathLike[str] | None) -> None:
        self.checkpoint = None if given is None else user_path(given)
        self._saved = read_checkpoint(self.checkpoint) if self.checkpoint else None

    def _build(self, placement: Placement | None) -> None:
        config, on_slurm = self.config, bool(placement and placement.slurm is not None)
        if config.seed is not False:
            require(0 <= config.seed < 2**32, f"the seed must be from 0 to 2**32 - 1, not {config.seed}.")
            config.seed = seed_everything(None if config.seed is True else config.seed, workers=True)
        launch.fit_to_launcher(config.trainer)
        self._choose_precision(on_slurm)
        kept, for_trainer, for_module = config.portable(), dict[str, Any](), {}
        if placement:  # Ask for no hardware that only a job will have.
            config.require_plain("jobs")
            warnings.filterwarnings("ignore", "The `srun` command is available")
            for_trainer = {"devices": 1, "num_nodes": 1, "strategy": "auto"}
        if on_slurm:
            for_trainer["accelerator"] = "cpu"
            for_module = {"cuda_graphs": False} if config.model.get("cuda_graphs") else {}
        run_id = _join_wandb_run(config.trainer.logger, self.folder, self._saved)
        self.data, self.module = config.build_data(), config.build_module(**for_module)
        self.trainer = config.build_trainer(default_root_dir=str(self.folder), **for_trainer)
        self.module.config, self.module.run_id = kept, run_id
        self._writes = self.command == "fit" and writes_files(self.trainer)
        if not self.trainer.is_global_zero:
            logging.getLogger("packlight").setLevel(logging.ERROR)

    def _choose_precision(self, on_slurm: bool) -> None:
        """Where none is set, take the checkpoint's, or else the one that suits the hardware."""
        config, trainer = self.config, self.config.trainer
        suits = config.method.suits_mixed_precision and not config.trainer_setting("plugins")
        if trainer.precision is None and self._saved:
            trainer.precision = self._saved["config"] and self._saved["config"]["trainer"]["precision"]
        elif trainer.precision is None and suits:
            accelerator, strategy = map(config.trainer_setting, ("accelerator", "strategy"))
            trainer.precision = "32-true" if on_slurm else launch.usual_precision(accelerator, strategy)

    def prepare(self) -> TaskModule:
        """Check every setting and image, and return the module as it will start. Nothing is shown."""
        # Workers get the unbuilt module, and build their own. A built one's tensors they would share.
        in_workers = start_method(self.trainer)
        with launch.before_workers(self.trainer) if in_workers else nullcontext():
            module, data = copy.deepcopy((self.module, self.data)) if in_workers else (self.module, self.data)
            module.prepare(self.trainer, data, self.command)
        if self._saved:
            module.check_checkpoint(self._saved, resuming=self.command == "fit")
        return module

    def plan(self) -> Plan:
        """The plan that the command would follow. No teacher is loaded for it."""
        return self.module.plan_run(self.trainer, self.data, training=True)

    def check(self) -> None:
        """Find every fault while there is still one process, and announce a fit."""
        launch.check_ranks(self.trainer, self.config.trainer.devices)
        if self._writes:
            run_folder.check_available(self.folder, self.checkpoint)
            output.info("%s\n", self.prepare().overview())
        else:
            self.prepare()

    def divide(self, placement: Placement) -> DividedRun:
        """Check and announce a fit whose tasks will go side by side."""
        require(not self.checkpoint, "jobs have their own checkpoints. Leave out --ckpt_path.")
        check_divisible(self.module, self.trainer, placement)
        placement.check_folder(self.folder)
        task_jobs.check_available(self.folder)
        output.info("%s\n", self.prepare().overview())
        divided = DividedRun(self.module, self.trainer)
        divided.earlier = migration.earlier_images(self.folder, self.module, self.trainer)
        return divided

    def start(self) -> None:
        """Train or score, after `check`, and log the outcome."""
        fits, module, trainer = self.command == "fit", self.module, self.trainer
        self._saved = None  # It is large, and the trainer reads its own.
        if start_method(trainer):
            trainer.callbacks.append(launch.WorkerSetup())  # type: ignore[attr-defined]
            gc.collect()
        arguments = {"datamodule": self.data, "ckpt_path": self.checkpoint, "weights_only": True}
        arguments |= {} if fits else {"verbose": False}
        module.folder_lock.held_outside = True
        with ExitStack() as held, launch.workers_errors():
            if self._writes:
                held.enter_context(run_folder.claimed(self.folder, module.config or {}))
                run_folder.check_available(self.folder, self.checkpoint)  # Another may have run meanwhile.
                run_folder.write_config(self.folder, module.config or {})
            with on_ctrl_c(self._how_to_go_on):
                getattr(trainer, self.command)(module, **arguments)
        if self._writes or (not fits and trainer.is_global_zero):
            output.info("%s", run_folder.outcome(self.folder, self.command))

    def _how_to_go_on(self) -> str:
        can_resume = self._writes and (self.folder / run_files.LAST_CHECKPOINT).exists()
        return run_folder.how_to_resume(self.folder) if can_resume else ""


def _stored_settings(saved: dict[str, Any], command: str, given: list[Setting]) -> list[Setting]:
    """A checkpoint's settings that the command leaves open. This is the only place that adopts any."""
    config, own = saved["config"], dict(flattened(given))
    trainer = {k: v for k, v in config["trainer"].items() if k not in ("max_epochs", "max_time")}
    # Scoring needs none of the run's hardware, loggers or limits.
    config = {**config, "trainer": trainer if command == "fit" else {"precision": trainer["precision"]}}
    replaced = own.keys() - {"model"} | {FOLDER}
    stored = without_permission({k: v for k, v in flattened([("config", config)]) if k not in replaced})
    method = stored.pop("model")
    allowed = checked("model.allow_import", own.get("model.allow_import"), bool | None)
    named = import_path(own["model"]) if isinstance(own.get("model"), type) else own.get("model")
    check_stored_code({**stored, "class_path": method}, {"class_path": named}, allowed)
    return [("model", method), *stored.items()]


def _join_wandb_run(loggers: Any, folder: Path, saved: dict[str, Any] | None) -> str:
    """Keep W&B's files in the run's folder, and a resumed fit in the same W&B run. Returns its id."""
    run_id = (saved or {}).get("run_id") or os.environ.get("WANDB_RUN_ID") or secrets.token_hex(4)
    for logger in loggers if isinstance(loggers, list) else [loggers]:
        if isinstance(logger, Namespace) and logger.class_path.endswith("WandbLogger"):
            arguments = logger.init_args
            arguments.id, arguments.name = arguments.id or run_id, arguments.name or folder.name
            # The parser passes wandb's own default, None, under which a second fit overwrites the history.
            if not any(map(arguments.get, ("resume", "resume_from", "fork_from"))):
                arguments.resume = "allow"
            if arguments.save_dir == ".":
                arguments.save_dir = str(folder)
    return run_id

"""The config that a run keeps, and what a later command takes from it."""

import multiprocessing
import os
import pkgutil
import secrets
from pathlib import Path
from typing import Any

import torch
from jsonargparse import Namespace

from packlight.cli.hardware import default_precision
from packlight.cli.launch import forks
from packlight.data.tasks import DEFAULT_ROOT
from packlight.files import user_path
from packlight.training.teacher import names_a_pack


def portable(config: dict[str, Any]) -> dict[str, Any]:
    """The config as a run keeps it: it works from any folder, and names the module by its public path."""
    config = {key: value for key, value in config.items() if key not in ("config", "ckpt_path")}
    data, model = config["data"], config["model"]
    config["trainer"]["default_root_dir"] = None  # A run's folder can be moved, so no file names it.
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


def inheritable(config: dict[str, Any], command: str) -> dict[str, Any]:
    """A checkpoint's config without what belonged to that one invocation."""
    trainer = {k: v for k, v in config["trainer"].items() if k not in ("max_epochs", "max_time")}
    # Scoring needs none of the run's hardware, loggers or limits.
    return {**config, "trainer": trainer if command == "fit" else {"precision": trainer["precision"]}}


def choose_precision(config: Namespace, saved: dict[str, Any] | None, on_this_machine: bool) -> None:
    """Where none is set, take the checkpoint's, or else the one that suits the hardware."""
    trainer = config.trainer
    if trainer.precision is None and saved:
        trainer.precision = saved["config"] and saved["config"]["trainer"]["precision"]
    elif trainer.precision is None and not trainer.plugins:
        suits = pkgutil.resolve_name(config.model.class_path).suits_mixed_precision
        if suits:
            trainer.precision = _usual_precision(trainer) if on_this_machine else "32-true"


def _usual_precision(trainer: Namespace) -> str:
    if not (forks(trainer) and torch.cuda.device_count()):
        return default_precision(trainer.accelerator)
    with multiprocessing.get_context("fork").Pool(1) as apart:  # Asking starts CUDA.
        return apart.apply(default_precision, (trainer.accelerator,))


def only_for_checks(config: Namespace, on_this_machine: bool) -> None:
    """Ask for no hardware that only a job will have."""
    config.trainer.update(Namespace(devices=1, num_nodes=1, strategy="auto"))
    if not on_this_machine:
        config.trainer.accelerator = "cpu"
        if config.model.get("init_args.cuda_graphs"):
            config.model.init_args.cuda_graphs = False


def join_wandb_run(loggers: Any, folder: Path, saved: dict[str, Any] | None) -> str:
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

"""A checked run on a base, as plain values from which the config of any of its tasks follows."""

import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger

from packlight.data.samples import Samples
from packlight.errors import require
from packlight.methods.packnet_task import PackNetTask
from packlight.runs.placement import Placement, asks_for_one_device
from packlight.training.module import TaskModule

# They change where the files are or how fast a run goes, and no tensor.
_INCIDENTAL = ("data.root", "data.workers", "data.memory_gb", "data.disk_gb", "model.pack")
_GPU_COUNTS = ("gpus_per_node", "gpus_per_task", "num_gpus")


@dataclass(frozen=True)
class TaskPlan:
    config: dict[str, Any]
    entries: dict[str, str]  # By task, the name of its entry of `data.tasks`.
    epochs: dict[str, int]  # By task.
    pack_order: list[str]
    origin_seal: str | None
    inherited: dict[str, Any]  # What the tasks take from a task of the pack that they are added to.
    facts: dict[str, Any]  # The entries of results.json that are known before training.
    validation: dict[str, Samples]  # By task.
    device: torch.device  # On which this machine scores the merged pack.

    @classmethod
    def of(cls, model: TaskModule, trainer: Trainer) -> "TaskPlan":
        """From a module that is prepared for `fit`."""
        assert isinstance(model, PackNetTask) and model.config
        settings, epochs = model.settings, Counter[str]()
        require(
            settings.base,
            "tasks go side by side only on a base. Without one, each runs on the weights of those before it. "
            "Use a pretrained backbone with no settings for pruning, or leave out --jobs and --slurm.",
        )
        for phase in model.progress.schedule.phases:
            epochs[phase.task] += phase.epochs
        inherited = {"norm": settings.norm, "image_size": settings.preprocess.size}
        inherited |= {"adapter": settings.adapter, "rank": settings.rank}
        facts = {**model.run_facts(trainer), "devices": 1, "base": True}
        entries = {task.name: task.spec.name for task in model.data.selected}
        seal = settings.origin.seal if settings.origin else None
        validation = {name: task.stores["val"].samples for name, task in model.data.tasks.items()}
        return cls(
            model.config,
            entries,
            epochs,
            settings.pack_order,
            seal,
            inherited if seal else {},
            facts,
            validation,
            trainer.strategy.root_device,
        )

    @property
    def tasks(self) -> list[str]:
        return list(self.entries)

    @property
    def fingerprints(self) -> dict[str, str]:
        return self.facts["fingerprints"]

    def config_for(self, tasks: list[str]) -> dict[str, Any]:
        """The config of a fit that trains only these tasks, each as the whole run would."""
        model, data = dict(self.config["model"]["init_args"]), {**self.config["data"], "order": tasks}
        entries = {self.entries[task] for task in tasks}
        data["tasks"] = data["tasks"] and [entry for entry in data["tasks"] if entry["name"] in entries]
        if isinstance(model["lr"], list):
            rates = dict(zip(self.entries, model["lr"], strict=True))
            model["lr"] = [rates[task] for task in tasks]
        for key in ("overrides", "teachers"):
            model[key] = [entry for entry in model[key] or [] if entry["task"] in (None, *tasks)] or None
        model["update"] = [task for task in model["update"] or [] if task in tasks] or None
        for key, value in self.inherited.items():  # With other tasks to update, it would follow another task.
            (data if key in data else model)[key] = value
        trainer = {**self.config["trainer"], "devices": 1}
        return {
            **self.config,
            "trainer": trainer,
            "model": {**self.config["model"], "init_args": model},
            "data": data,
        }

    def settings(self) -> dict[str, Any]:
        """What must stay the same when the run is continued. The trainer's settings may change."""
        sections = {"model": self.config["model"]["init_args"], "data": self.config["data"]}
        named = {
            f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()
        }
        # Fingerprints stand for the images, wherever they are.
        named["data.tasks"] = [{**entry, "root": None} for entry in named["data.tasks"] or []]
        kept = {name: value for name, value in named.items() if name not in _INCIDENTAL}
        return {**kept, "seed_everything": self.facts["seed"], "model.pack": self.origin_seal}


def check_divisible(model: TaskModule, trainer: Trainer, placement: Placement) -> None:
    """Refuse what jobs cannot honour, before any image is read."""
    require(
        type(model) is PackNetTask,
        f"only PackNetTask's tasks on a base are independent, and this is {type(model).__name__}. "
        "Leave out --jobs and --slurm.",
    )
    assert model.config
    settings, slurm = model.config["trainer"], placement.slurm or {}
    require(
        asks_for_one_device(settings) and all(slurm.get(key) in (None, 0, 1) for key in _GPU_COUNTS),
        "each job trains on one device. Leave out trainer.devices and num_nodes, and ask SLURM for one GPU.",
    )
    require(
        not settings["fast_dev_run"], "trainer.fast_dev_run writes nothing, so jobs would have no result."
    )
    loggers = settings["logger"] if isinstance(settings["logger"], list) else [settings["logger"]]
    named = [
        key
        for one in loggers
        if isinstance(one, dict)
        for key in ("id", "version")
        if one.get("init_args", {}).get(key) is not None
    ]
    require(
        not named
        and not (
            "WANDB_RUN_ID" in os.environ and any(isinstance(one, WandbLogger) for one in trainer.loggers)
        ),
        "each job logs a run of its own, so the logger cannot have a fixed id or version.",
    )

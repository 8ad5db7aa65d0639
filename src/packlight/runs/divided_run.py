"""A checked run on a base, without its networks and pixels. The config of each job follows from it."""

import os
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger

from packlight.data.samples import Samples
from packlight.errors import require
from packlight.methods.packnet_task import PackNetTask
from packlight.runs.placement import Placement, asks_for_one_device
from packlight.runs.settings import model_and_data
from packlight.training.module import TaskModule

# They change no tensor. A base is pretrained, whether or not a setting says so.
_INCIDENTAL = (
    *("data.root", "data.workers", "data.memory_gb", "data.disk_gb"),
    *("model.allow_import", "model.pretrained"),
)
_GPU_COUNTS = ("gpus_per_node", "gpus_per_task", "num_gpus")


class TaskImages(NamedTuple):
    """The hash of a task's images, and those that it is validated on."""

    fingerprint: str
    validation: Samples


def images_by_task(module: TaskModule) -> dict[str, TaskImages]:
    tasks = module.data.tasks
    return {name: TaskImages(task.fingerprint, task.stores["val"].samples) for name, task in tasks.items()}


class DividedRun:
    """What the jobs and their merge need of a module that is prepared for `fit`."""

    def __init__(self, module: TaskModule, trainer: Trainer) -> None:
        assert isinstance(module, PackNetTask) and module.config
        self.config, self.settings, self.plan = module.config, module.settings, module.run_plan
        require(
            self.plan.base,
            "tasks go side by side only on a base. Without one, each runs on the weights of those before it. "
            "Use a pretrained backbone with no settings for pruning, or leave out --jobs and --slurm.",
        )
        self.tasks, self.images = list(self.plan.tasks), images_by_task(module)
        self.earlier: dict[str, TaskImages] = {}  # The images of the tasks that an earlier release began.
        self.facts = {**module.run_facts(trainer), "devices": 1, "base": True}  # For results.json.
        self.device = trainer.strategy.root_device  # On which this machine scores the merged pack.
        self._entries = {task.name: task.spec.name for task in module.data.selected}  # Of `data.tasks`.

    def fingerprints(self) -> dict[str, str]:
        return {task: images.fingerprint for task, images in (self.images | self.earlier).items()}

    def config_for(self, tasks: list[str]) -> dict[str, Any]:
        """The config of a fit that trains only these tasks, each as the whole run would."""
        model, data = dict(self.config["model"]["init_args"]), {**self.config["data"], "order": tasks}
        entries = {self._entries[task] for task in tasks}
        data["tasks"] = data["tasks"] and [entry for entry in data["tasks"] if entry["name"] in entries]
        if isinstance(model["lr"], list):
            rates = dict(zip(self.tasks, model["lr"], strict=True))
            model["lr"] = [rates[task] for task in tasks]
        for key in ("overrides", "teachers"):
            model[key] = [entry for entry in model[key] or [] if entry["task"] in (None, *tasks)] or None
        model["update"] = [task for task in model["update"] or [] if task in tasks] or None
        if self.settings.origin:  # With other tasks to update, it would take these from another of the pack.
            model |= {name: getattr(self.settings, name) for name in ("norm", "adapter", "rank")}
            is_shape = isinstance(data["image_size"], list)
            data["image_size"] = data["image_size"] if is_shape else self.plan.preprocess.size
        trainer, method = {**self.config["trainer"], "devices": 1}, self.config["model"]
        return {**self.config, "trainer": trainer, "model": {**method, "init_args": model}, "data": data}

    def binding_settings(self) -> dict[str, Any]:
        """What must stay the same when the run is continued. The trainer's settings may change."""
        given, origin = model_and_data([("config", self.config)]), self.settings.origin
        kept = {name: value for name, value in given if name not in _INCIDENTAL}
        # Fingerprints stand for the images, and a seal for the pack, wherever they are.
        kept["data.tasks"] = [{**entry, "root": None} for entry in kept["data.tasks"] or []]
        return {**kept, "seed_everything": self.plan.seed, "model.pack": origin.seal if origin else None}


def check_divisible(module: TaskModule, trainer: Trainer, placement: Placement) -> None:
    """Refuse what jobs cannot honour, before any image is read."""
    require(
        type(module) is PackNetTask,
        f"only PackNetTask's tasks on a base are independent, and this is {type(module).__name__}. "
        "Leave out --jobs and --slurm.",
    )
    assert module.config
    settings, slurm = module.config["trainer"], placement.slurm or {}
    require(
        asks_for_one_device(settings) and all(slurm.get(key) in (None, 0, 1) for key in _GPU_COUNTS),
        "each job trains on one device. Leave out trainer.devices and num_nodes, and ask SLURM for one GPU.",
    )
    require(
        not settings["fast_dev_run"], "trainer.fast_dev_run writes nothing, so jobs would have no result."
    )
    loggers = settings["logger"] if isinstance(settings["logger"], list) else [settings["logger"]]
    arguments = [one.get("init_args", {}) for one in loggers if isinstance(one, dict)]
    uses_wandb = any(isinstance(one, WandbLogger) for one in trainer.loggers)
    fixed_outside = uses_wandb and "WANDB_RUN_ID" in os.environ
    require(
        not fixed_outside and all(one.get(key) is None for one in arguments for key in ("id", "version")),
        "each job logs a run of its own, so the logger cannot have a fixed id or version.",
    )

"""The import paths of release 0.1, each answered from where its names are now."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# A module that is gone, and the modules that hold its names. A package holds none.
MOVED = {
    "callbacks": "",
    "callbacks.adapting": "training.callbacks.adapting",
    "callbacks.checkpoints": "training.callbacks.checkpoints training.checkpoint",
    "callbacks.curves": "training.callbacks.curves",
    "callbacks.packing": "training.callbacks.packing",
    "callbacks.progress": "training.callbacks.phase_bar",
    "callbacks.pruning": "training.callbacks.pruning",
    "callbacks.sequence": "training.callbacks.boundaries training.part",
    "callbacks.statistics": "training.callbacks.statistics",
    "callbacks.wandb_run": "training.callbacks.wandb_run",
    "data.augment": "images.augment",
    "data.folders": "data.own_images",
    "data.images": "images.decoding",
    "data.prediction": "inference.labelling",
    "data.tables": "data.own_images",
    "modules": "",
    "modules.base": "training.module",
    "modules.baselines": "",
    "modules.baselines.individual": "methods.individual",
    "modules.baselines.joint": "methods.joint",
    "modules.baselines.lwf": "methods.lwf",
    "modules.baselines.plain": "methods.fine_tune methods.classifier_only",
    "modules.bn_reference": "methods.bn_reference",
    "modules.classifier": "methods.classifier",
    "modules.lesson": "training.distillation",
    "modules.optimizers": "training.optimizers",
    "modules.packnet_task": "methods.packnet_task",
    "modules.recipe": "training.recipe",
    "modules.scoring": "training.scoring",
    "modules.sequence": "methods.sequence",
    "modules.taught": "released.taught",
    "modules.teacher": "training.teacher distill.teacher",
    "modules.trainer_settings": "training.trainer_settings",
    "modules.vid_student": "methods.vid_student",
    "pack.bits": "packnet.bits",
    "pack.contents": "pack.records released.records",
    "pack.export": "inference.export",
    "pack.file": "pack.format inference.pack",
    "pack.origin": "training.origin",
    "pack.pack": "inference.pack",
    "pack.switcher": "inference.switcher",
    "packnet.learnt_masks": "adapters.mask adapters.protocol",
    "packnet.schedule": "training.schedule",
}
RENAMED = {
    "Lesson": "Distillation",
    "Teaching": "DistillationSettings",
    "MaskScores": "Mask",
    "MaskedBackbone": "AdaptedBackbone",
    "Predictor": "Labeller",
    "read_table": "read_own",
}


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package != "packlight" or inner not in MOVED:
            return None
        return ModuleSpec(name, self, is_package=not MOVED[inner])

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_look_up, module.__name__)


def _look_up(module: str, name: str) -> Any:
    now = RENAMED.get(name, name)
    for home in MOVED[module.partition(".")[2]].split():
        if not name.startswith("__") and hasattr(found := import_module(f"packlight.{home}"), now):
            return getattr(found, now)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def answer_released_paths() -> None:
    """Make the old paths importable. It goes first, or a folder left by an old install would answer."""
    sys.meta_path.insert(0, _MovedModules())

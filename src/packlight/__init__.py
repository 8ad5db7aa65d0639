"""Pack many image tasks into one network without changing any earlier task."""

from importlib import import_module
from typing import Any

# Resolved on first use, so that `packlight --help` imports no torch and `load_pack` no Lightning.
_HOMES = {
    "fit": "packlight.runs.api",
    "study": "packlight.runs.api",
    "TaskModule": "packlight.training.module",
    "Part": "packlight.training.part",
    "Step": "packlight.training.part",
    "Multihead": "packlight.training.multihead",
    "AddedLoss": "packlight.training.part",
    "PackNetTask": "packlight.methods.packnet_task",
    "Classifier": "packlight.methods.classifier",
    "VIDStudent": "packlight.methods.vid_student",
    "BNReference": "packlight.methods.bn_reference",
    "ClassifierOnly": "packlight.methods.classifier_only",
    "IndividualNetworks": "packlight.methods.individual",
    "JointTraining": "packlight.methods.joint",
    "LwF": "packlight.methods.lwf",
    "FineTune": "packlight.methods.fine_tune",
    "TaskData": "packlight.data.datamodule",
    "load_pack": "packlight.inference.pack",
    "merge": "packlight.inference.pack",
    "PacklightError": "packlight.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name == "norm":
        return import_module(f"packlight.{name}")
    raise AttributeError(f"module 'packlight' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

"""Pack many image tasks into one network without changing any earlier task."""

from importlib import import_module
from typing import Any

# Resolved on first use, so that `packlight --help` imports no torch and `load_pack` no Lightning.
_HOMES = {
    "PackNetTask": "packlight.modules.packnet_task",
    "Classifier": "packlight.modules.classifier",
    "VIDStudent": "packlight.modules.vid_student",
    "BNReference": "packlight.modules.bn_reference",
    "ClassifierOnly": "packlight.modules.baselines.plain",
    "IndividualNetworks": "packlight.modules.baselines.individual",
    "JointTraining": "packlight.modules.baselines.joint",
    "LwF": "packlight.modules.baselines.lwf",
    "FineTune": "packlight.modules.baselines.plain",
    "TaskData": "packlight.data.datamodule",
    "load_pack": "packlight.pack.file",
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

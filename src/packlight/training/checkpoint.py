"""Reading packlight's part of a Lightning checkpoint."""

import io
import os
from pathlib import Path
from typing import Any

import torch

from packlight.errors import PacklightError, require
from packlight.report import run_files
from packlight.training.journal import with_journal

CHECKPOINT_VERSION = 3


def read_checkpoint(path: Path) -> dict[str, Any]:
    """packlight's part of a checkpoint. Only tensors and plain values are unpickled."""
    require(
        path.is_file(), f"there is no checkpoint file {path}. A run's is its {run_files.LAST_CHECKPOINT}."
    )
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise PacklightError(
            f"{path} is damaged or is not a checkpoint. Give a run's {run_files.LAST_CHECKPOINT}."
        ) from error
    return with_journal(saved_state(checkpoint), path.parent)


def saved_state(checkpoint: Any) -> dict[str, Any]:
    """packlight's part of a loaded checkpoint, if this version can read it."""
    require(
        isinstance(checkpoint, dict) and "packlight" in checkpoint,
        "this file is not a checkpoint that packlight wrote.",
    )
    version = checkpoint["packlight"]["format_version"]
    require(
        version <= CHECKPOINT_VERSION,
        f"the checkpoint has format {version}, and this packlight reads up to {CHECKPOINT_VERSION}. "
        "Upgrade packlight.",
    )
    return checkpoint["packlight"]


def for_lightning(path: Any, weights_only: bool | None) -> tuple[Any, dict[str, Any]]:
    """What `load_from_checkpoint` can read alone, and the arguments that its hyperparameters do not give."""
    if not (isinstance(path, str | os.PathLike) and Path(path).is_file()):
        return path, {}
    checkpoint = torch.load(path, map_location="cpu", weights_only=weights_only is not False, mmap=True)
    saved, arguments = saved_state(checkpoint), {}
    if "journal" in saved:
        saved = checkpoint["packlight"] = with_journal(saved, Path(path).parent)
        saved["ledger"]["tasks"] = [task.to_dict() for task in saved["ledger"]["tasks"]]
        torch.save(checkpoint, path := io.BytesIO())
        path.seek(0)
    if saved["config"] and "hyper_parameters" not in checkpoint:  # Release 0.1 stored none.
        arguments = saved["config"]["model"].get("init_args", {})
    return path, arguments | ({"pack": saved["origin"]["path"]} if saved.get("origin") else {})


def mismatch(identity: dict[str, Any], stored: dict[str, Any]) -> str | None:
    """The message for the first setting in which a module and a checkpoint differ."""
    for setting, value in identity.items():
        if stored.get(setting) != value:
            return (
                f"the checkpoint does not match the config in its {setting}: it has "
                f"{stored.get(setting)!s:.200}, and the config has {value!s:.200}. With --ckpt_path alone, "
                "its own config is used."
            )
    return None

"""Reading packlight's part of a Lightning checkpoint."""

import io
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem

from packlight.errors import PacklightError, require
from packlight.results import run_files
from packlight.training.journal import with_journal
from packlight.training.migration import migrated
from packlight.training.plan import Plan

CHECKPOINT_VERSION = 4


class Stored(NamedTuple):
    """What a checkpoint says of its run: the plan, the arguments for it, and the pack that it adds to."""

    plan: Plan
    arguments: dict[str, Any]
    origin: dict[str, Any] | None

    @classmethod
    def of(cls, saved: dict[str, Any], arguments: dict[str, Any]) -> "Stored":
        """`arguments` stand in for those of a checkpoint that has none."""
        saved = migrated(saved, arguments)
        return cls(Plan.from_dict(saved["plan"]), saved["arguments"], saved.get("origin"))


def read_checkpoint(path: Path) -> dict[str, Any]:
    """packlight's part of a checkpoint. Only tensors and plain values are unpickled."""
    require(
        path.is_file(), f"there is no checkpoint file {path}. A run's is its {run_files.LAST_CHECKPOINT}."
    )
    return saved_state(_load(path, weights_only=True), path.parent)


def _load(path: Any, weights_only: bool) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=weights_only)
    except Exception as error:
        raise PacklightError(
            f"{path} is damaged or is not a checkpoint. Give a run's {run_files.LAST_CHECKPOINT}."
        ) from error


def saved_state(checkpoint: Any, folder: Path) -> dict[str, Any]:
    """packlight's part of a checkpoint that was loaded from `folder`, with its journal and its arguments."""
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
    saved = with_journal(checkpoint["packlight"], folder)
    configured = saved["config"] and saved["config"]["model"].get("init_args")
    arguments = checkpoint.get("hyper_parameters") or saved.get("arguments") or configured or {}
    has_batchnorm = any(key.endswith(".running_var") for key in checkpoint.get("state_dict", ()))
    return {**saved, "arguments": arguments, "has_batchnorm": has_batchnorm}


def for_lightning(source: Any, weights_only: bool | None) -> tuple[io.BytesIO, dict[str, Any]]:
    """A checkpoint that `load_from_checkpoint` can read alone, and the arguments taken out of it."""
    if isinstance(source, str | os.PathLike):
        with get_filesystem(os.fspath(source)).open(os.fspath(source), "rb") as file:
            checkpoint, folder = _load(file, weights_only is not False), Path(source).parent
    else:
        checkpoint, folder = _load(source, weights_only is not False), Path()
    saved = saved_state(checkpoint, folder)
    if "ledger" in saved:
        tasks = saved["ledger"]["tasks"]
        saved["ledger"]["tasks"] = [task if isinstance(task, dict) else task.to_dict() for task in tasks]
    arguments = {key: value for key, value in saved["arguments"].items() if not key.startswith("_")}
    kept = {key: value for key, value in checkpoint.items() if "hparams" not in key and "hyper" not in key}
    torch.save({**kept, "packlight": saved, "hyper_parameters": {}}, whole := io.BytesIO())
    whole.seek(0)
    return whole, arguments | ({"pack": saved["origin"]["path"]} if saved.get("origin") else {})

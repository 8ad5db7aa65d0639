"""Opens a results file of any release. What earlier releases did by default is written here alone."""

import json
from pathlib import Path
from typing import Any

from packlight.errors import PacklightError, require
from packlight.results.record import RESULTS_VERSION

_SGD = (None, "SGD", "torch.optim.SGD")
_ADAM_RATES = ("norm_lr", "mask_lr", "lowrank_lr")
# Of these, a release reads the same pixels and holds out the same images as any other.
_ARRAYS = ("digits", "mnist", "fashion_mnist", "cifar10", "cifar100")
# What a run did whose files do not name these settings.
_UNNAMED = {"label_smoothing": 0.0, "clip_norm": 1.0}
_UNNAMED_IN_A_SEQUENCE = {"adapter": "auto", "prune_steps": 1, "reserve": 1, "pretrained_head": False}
_UNNAMED_OF_DATA = {"split_seed": 0, "skip_unreadable": False}


def read_results(path: Path, key: str) -> dict[str, Any] | None:
    """Return the content of a results file, which must have `key`, or None if there is no such file."""
    if not path.exists():
        return None
    try:
        results = json.loads(path.read_bytes())
        version, _, _ = results["format_version"], results["tasks"], results[key]
    except (ValueError, LookupError, TypeError):
        raise PacklightError(f"{path} is damaged, or is not a file that packlight wrote.") from None
    require(
        version <= RESULTS_VERSION,
        f"{path} has format {version}, and this packlight reads up to {RESULTS_VERSION}. Upgrade packlight.",
    )
    return results


def migrated(results: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Return a fit's results with what earlier releases left unsaid. Their plan stays open.

    If the same settings would train otherwise today, `release` names the one that made them.
    """
    if "plan" in results:
        return results
    arguments = ((config.get("model") or {}).get("init_args") or {}) | results.get("arguments", {})
    data = (config.get("data") or {}) | results.get("data_arguments", {})
    results = dict(results)
    if "retrain_epochs" in arguments:
        arguments = _UNNAMED_IN_A_SEQUENCE | arguments
        results.setdefault("base", "base" in results.get("weights", {}))
    if arguments:
        results["arguments"] = _UNNAMED | arguments
    if data:
        results["data_arguments"] = _UNNAMED_OF_DATA | data
        results.setdefault("batch_size", data.get("batch_size") or 64)
    if _trained_otherwise(results, arguments) or _had_other_images(data):
        results["release"] = "earlier release" if "resolved" in results else "release 0.1"
    return results


def _trained_otherwise(results: dict[str, Any], arguments: dict[str, Any]) -> bool:
    """Whether its rates or recipe have changed, beyond the optimiser that `resolved` records."""
    has_recipe = results.get("base")
    if "teacher" in arguments or arguments.get("teachers"):
        return True
    if "resolved" not in results:  # Release 0.1 had other defaults for a base.
        return bool(has_recipe)
    entries = [arguments, *(arguments.get("overrides") or [])]
    names_optimizer = any(entry.get("optimizer") not in _SGD for entry in entries)
    return bool(has_recipe and names_optimizer) or any(arguments.get(rate) for rate in _ADAM_RATES)


def _had_other_images(data: dict[str, Any]) -> bool:
    """Whether any task has images that are now held out, cropped or decoded in another way."""
    return any(str(task.get("source")).lower() not in _ARRAYS for task in data.get("tasks") or [])

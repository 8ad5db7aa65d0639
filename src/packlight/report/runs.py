"""Runs read back from their folders, and grouped by what they share but the seed."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from packlight.errors import PacklightError, require
from packlight.files import user_path
from packlight.report import run_files
from packlight.report.record import RESULTS_VERSION

_MARKERS = (run_files.RESULTS, run_files.LAST_CHECKPOINT)
# They change where or how fast a run goes, and not what it measures.
_INCIDENTAL = {
    "root",
    "workers",
    "memory_gb",
    "disk_gb",
    "on_device",
    "compile",
    "cuda_graphs",
    "allow_import",
}
_PACKNET_ONLY = {
    "prune_ratio",
    "prune_steps",
    "accuracy_budget",
    "reserve",
    "retrain_lr",
    "retrain_schedule",
    "norm",
    "masks",
    "mask_lr",
    "teachers",
}
_RESOLVED = {"order", "norm", "backbone", "base"}


@dataclass(frozen=True)
class Run:
    """One run's files. Runs with the same `label` differ in nothing but their seed."""

    folder: Path
    name: str
    label: str
    settings: dict[str, Any]
    results: dict[str, Any]
    test_results: dict[str, Any] | None

    @property
    def finished(self) -> bool:
        return self.results["finished"]

    @property
    def tasks(self) -> dict[str, dict[str, Any]]:
        """The results of each finished task."""
        return self.results["tasks"]

    @property
    def state(self) -> str:
        if self.finished:
            return "finished"
        epochs = self.results.get("epochs")
        return "unfinished: " + (
            f"{epochs['done']} of {epochs['planned']} epochs" if epochs else "no epoch yet"
        )

    def curves(self) -> pd.DataFrame:
        """metrics.csv: a row an epoch."""
        path = self.folder / run_files.METRICS
        if not path.exists():
            return pd.DataFrame(columns=["epoch", "step", "task", "phase"])
        rows = pd.read_csv(path, dtype={"task": str}, keep_default_na=False, na_values=[""])
        return rows.assign(task=rows["task"].str.removeprefix("'"))


def load_run(folder: str | os.PathLike[str]) -> Run:
    """The one run in a folder."""
    runs = load_runs(folder)
    require(len(runs) == 1, f"{folder} holds {len(runs)} runs. Name one of them, or use load_runs.")
    return runs[0]


def load_runs(*paths: str | os.PathLike[str]) -> list[Run]:
    """The runs in and below these folders. A run's own file stands for its folder."""
    require(paths, "name at least one run folder.")
    folders = list(dict.fromkeys(folder for path in paths for folder in _run_folders(user_path(path))))
    common = Path(os.path.commonpath([folder.parent for folder in folders]))
    runs = [_read(folder, folder.relative_to(common).as_posix()) for folder in folders]
    return [replace(run, label=_label(run, runs)) for run in runs]


def by_label(runs: Iterable[Run]) -> dict[str, list[Run]]:
    """The finished runs of each label. A label with none is listed too."""
    groups: defaultdict[str, list[Run]] = defaultdict(list)
    for run in runs:
        groups[run.label] += [run] * run.finished
    return dict(groups)


def _run_folders(path: Path) -> list[Path]:
    require(path.exists(), f"there is no run folder {path}.")
    top = (path if path.is_dir() else path.parent).resolve()
    if any((top / marker).is_file() for marker in _MARKERS):
        return [top]
    found = (
        sorted({file.parent for marker in _MARKERS for file in top.rglob(marker)}) if path.is_dir() else []
    )
    require(found, f"{path} holds no run: there is no {run_files.RESULTS} in it or below it.")
    return found


def _read(folder: Path, name: str) -> Run:
    config = _config(folder / run_files.CONFIG)
    model = config.get("model", {})
    started = {
        "method": model.get("class_path", "unknown").rpartition(".")[2],
        "finished": False,
        "tasks": {},
    }
    results = _results(folder / run_files.RESULTS, "finished") or started
    tested = _results(folder / run_files.EVALUATION_RESULTS["test"], "epochs_done")
    is_current = tested and results["finished"] and tested["epochs_done"] == results["epochs"]["done"]
    settings = {
        key: value
        for key, value in {**model.get("init_args", {}), **config.get("data", {})}.items()
        if key not in _INCIDENTAL and (key not in _PACKNET_ONLY or results["method"] == "PackNetTask")
    }
    if trainer := config.get("trainer"):
        settings["precision"] = trainer.get("precision") or "32-true"
        settings |= {key: trainer.get(key) for key in ("limit_train_batches", "accumulate_grad_batches")}
    # What the run used, where the config may only say null.
    settings["order"] = list(results.get("classes", results["tasks"])) or None
    if "norm" in settings:
        settings["norm"] = next(
            (t.get("norm") for t in reversed(results["tasks"].values())), settings["norm"]
        )
    settings |= {key: results[key] for key in ("backbone", "base") if key in results}
    if not results["tasks"]:  # Too early to know, which must not set the run apart from its other seeds.
        settings = {k: v for k, v in settings.items() if v is not None or k not in _RESOLVED}
    return Run(folder, name, "", settings, results, tested if is_current else None)


def _config(path: Path) -> dict[str, Any]:
    with suppress(yaml.YAMLError):
        if isinstance(config := yaml.safe_load(path.read_bytes()) if path.exists() else {}, dict):
            return config
    raise PacklightError(f"{path} is damaged. Mend it, or move it away.")


def _results(path: Path, key: str) -> dict[str, Any] | None:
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


def _label(run: Run, runs: list[Run]) -> str:
    """The method, and those of its settings in which the runs differ."""
    parts = [run.results["method"]]
    for key, value in run.settings.items():
        others = [other.settings[key] for other in runs if key in other.settings]
        if key == "tasks":  # Too long to print, and `order` names the tasks. This tells equal names apart.
            order = run.settings.get("order")
            kinds = [other.settings.get(key) for other in runs if other.settings.get("order") == order]
            unique = [
                kind for index, kind in enumerate(kinds) if kind is not None and kind not in kinds[:index]
            ]
            parts += [f"data #{unique.index(value) + 1}"] if len(unique) > 1 and value is not None else []
        elif any(other != value for other in others):
            shown = " ".join(value) if key == "order" and value else value
            parts.append(
                f"{key} {shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)}"
            )
    return ", ".join(parts)

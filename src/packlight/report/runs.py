"""Runs read back from their folders, and grouped by what they share but the seed."""

import csv
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from packlight.errors import PacklightError, listing, require
from packlight.files import user_path
from packlight.metrics.accuracy import Confusion, recorded_confusions
from packlight.results import grouping, run_files
from packlight.results.migration import migrated, read_results
from packlight.results.settings import UNDESCRIBED, settings_of
from packlight.yaml_text import parse_yaml

_MARKERS = (run_files.RESULTS, run_files.LAST_CHECKPOINT)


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

    @property
    def network(self) -> str:
        """In words: the backbone, and what the tasks learn on it."""
        tasks = self.results.get("plan", {}).get("tasks", {}).values()
        adapters = {
            task["adapter"] + (f" of rank {task['rank']}" if "rank" in task else "") for task in tasks
        }
        kinds = " and ".join(sorted(adapters - {"none"}))
        backbone = self.results.get("backbone", "") + ", as a base" * bool(self.results.get("base"))
        return backbone + (f", with the adapter {kinds}" if kinds else "")

    @property
    def validated_on(self) -> str:
        """What served as the validation split, such as `test` or held-out training images."""
        origins = {task.get("evaluated_on") for task in self.tasks.values() if not task.get("recorded")}
        return ", ".join(sorted(filter(None, origins))) or "val"

    def scores(self, split: str = "val") -> dict[str, dict[str, Any]]:
        """The results of each task, from `fit` for "val" and from `packlight test` for "test"."""
        require(split in ("val", "test"), f"split must be val or test, not {split!r}.")
        return self.tasks if split == "val" else (self.test_results or {}).get("tasks", {})

    def confusions(self, split: str = "val") -> dict[str, Confusion]:
        """The confusion matrix of each task that has one."""
        return recorded_confusions(self.scores(split), self.results.get("classes", {}))

    def confusion(self, task: str, split: str = "val") -> Confusion:
        confusions = self.confusions(split)
        require(
            task in confusions,
            f"run {self.name!r} has no {split} confusion matrix of task {task!r}. "
            + (
                f"It has those of {listing(confusions)}." if confusions else "`packlight evaluate` gives one."
            ),
        )
        return confusions[task]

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
    return _labelled(runs)


def told_apart(runs: Iterable[Run]) -> list[Run]:
    """The runs, labelled anew if unlike ones share a label, as they can when they are loaded one by one."""
    given = list(runs)
    fresh = _labelled(given)
    pairs = {(old.label, new.label) for old, new in zip(given, fresh, strict=True) if old.finished}
    return given if len(dict(pairs)) == len(pairs) else fresh


def _labelled(runs: Sequence[Run]) -> list[Run]:
    """A method of a study has the name that it was given there, if that stands for one group of like runs."""
    pairs = list(zip(grouping.labels([run.settings for run in runs]), map(_name_in_study, runs), strict=True))
    uses = Counter(one for pair in set(pairs) for one in enumerate(pair))
    labels = [
        name if name and uses[0, label] == uses[1, name] == 1 and name not in dict(pairs) else label
        for label, name in pairs
    ]
    return [replace(run, label=label) for run, label in zip(runs, labels, strict=True)]


def _name_in_study(run: Run) -> str | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        if json.loads((run.folder.parent.parent / run_files.STUDY).read_bytes())["kind"] == "methods":
            return run.folder.parent.name
    return None


def by_label(runs: Iterable[Run]) -> dict[str, list[Run]]:
    """The finished runs of each label. A label with none is listed too."""
    groups: defaultdict[str, list[Run]] = defaultdict(list)
    for run in told_apart(runs):
        groups[run.label] += [run] * run.finished
    return dict(groups)


def _run_folders(path: Path) -> list[Path]:
    require(path.exists(), f"there is no run folder {path}.")
    top = (path if path.is_dir() else path.parent).resolve()
    if any((top / marker).is_file() for marker in _MARKERS):
        return [top]
    below = {file.parent for marker in _MARKERS for file in top.rglob(marker)} if path.is_dir() else set()
    found = sorted(folder for folder in below if not (folder / run_files.JOB_CONFIG).exists())
    require(found, f"{path} holds no run: there is no {run_files.RESULTS} in it or below it.")
    return found


def _read(folder: Path, name: str) -> Run:
    config = _config(folder / run_files.CONFIG)
    if results := read_results(folder / run_files.RESULTS, "finished"):
        results = migrated(results, config)
    else:
        method = config.get("model", {}).get("class_path", "unknown").rpartition(".")[2]
        results = {"method": method, "finished": False, "tasks": {}}
    tested = read_results(folder / run_files.EVALUATION_RESULTS["test"], "epochs_done")
    is_current = tested and results["finished"] and tested["epochs_done"] == results["epochs"]["done"]
    settings = settings_of(config, results, _first_epoch(folder / run_files.METRICS), name)
    if UNDESCRIBED in settings:
        settings["_folder"] = folder  # Runs that were loaded one by one may share a name.
    return Run(folder, name, "", settings, results, tested if is_current else None)


def _first_epoch(metrics: Path) -> tuple[str | None, str] | None:
    """Its steps and its learning rate. A run that was resumed with other settings has only the later ones."""
    if not metrics.exists():
        return None
    with metrics.open(encoding="utf-8", errors="replace", newline="") as file:
        row = next(csv.DictReader(file), {})
    try:  # Rounded, because the last digits of a cosine depend on the platform.
        return row.get("step"), f"{float(row.get('lr') or 0):.6g}"
    except ValueError:
        raise PacklightError(f"{metrics} is damaged. Mend it, or move it away.") from None


def _config(path: Path) -> dict[str, Any]:
    with suppress(PacklightError):
        if isinstance(config := parse_yaml(path.read_bytes(), path) if path.exists() else {}, dict):
            return config
    raise PacklightError(f"{path} is damaged. Mend it, or move it away.")

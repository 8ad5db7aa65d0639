"""Tables of runs, as DataFrames. Accuracies are fractions, and a spread is a sample deviation over seeds."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from packlight.metrics.names import TOP1, headline, main_metric
from packlight.report import by_class
from packlight.report.flat_tables import mistaken_tasks
from packlight.report.runs import Run, by_label, told_apart
from packlight.results import grouping
from packlight.results.record import LARGEST_MATRIX

log = logging.getLogger(__name__)

MOMENTS = ["before_pruning", "after_pruning", "after_retraining"]
_TERM_COLUMNS = ["loss", "teacher", "student", "weight", "value", "information"]


def methods_table(runs: Sequence[Run]) -> pd.DataFrame:
    """A row for each method and its settings. Only finished runs enter the means."""
    rows, runs = {}, told_apart(runs)
    for label, group in by_label(runs).items():
        keys = ["mean_top1", "backward_transfer", "stored_bytes", "seconds"]
        values = pd.DataFrame([run.results for run in group], columns=keys).astype(float)
        rows[label] = {
            "runs": len(group),
            "unfinished": sum(run.label == label for run in runs) - len(group),
            "top1": values["mean_top1"].mean(),
            "spread": values["mean_top1"].std(),
            "test_top1": pd.Series(_test_scores(group), dtype=float).mean(),
            **values[keys[1:]].mean(),
            "measured_on": ", ".join(sorted(set(_stacked(group, ["evaluated_on"])["evaluated_on"].dropna()))),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")


def paper_table(runs: Sequence[Run]) -> pd.DataFrame:
    """Methods by tasks, over finished runs. Columns are (METRIC, TASK), ("spread", TASK) and ("all", ...)."""
    metrics = {name: main_metric(task) for run in runs if run.finished for name, task in run.tasks.items()}
    keys = list(dict.fromkeys([TOP1, *metrics.values()]))
    scores = _stacked(told_apart(runs), [*keys, "label"]).astype(dict.fromkeys(keys, float))
    totals = methods_table(runs).query("runs > 0")[
        ["top1", "spread", "backward_transfer", "stored_bytes", "runs"]
    ]
    parts, spreads = {}, []
    for key in keys:
        own = scores.groupby(["label", "task"], sort=False)[key]
        place = {"index": totals.index, "columns": [name for name in metrics if metrics[name] == key]}
        parts[key] = own.mean().unstack().reindex(**place)
        spreads.append(own.std().unstack().reindex(**place))
    return pd.concat({**parts, "spread": pd.concat(spreads, axis="columns"), "all": totals}, axis="columns")


def _test_scores(runs: Sequence[Run]) -> list[float]:
    """Each run's mean, if all were tested on the same tasks and on as many images of the same split."""
    tests = [run.test_results for run in runs if run.test_results]
    images = [
        {name: (task.get("samples"), task.get("evaluated_on")) for name, task in test["tasks"].items()}
        for test in tests
    ]
    alike = len(tests) == len(runs) and all(own == images[0] for own in images)
    return [test["mean_top1"] for test in tests] if alike else []


def main_columns(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Top-1 has columns of its own. Other scores, which have unlike units, stand in one as words."""
    if main_metric(scores) == TOP1:
        return {key: scores.get(key) for key in ("top1", "interval", "top5")}
    return {"scores": headline(scores), "interval": None}


def detailed_tasks(run: Run, most: int) -> dict[str, dict[str, Any]]:
    """The first tasks whose results have scores by label, or predicted numbers."""
    return dict(
        [(name, task) for name, task in run.tasks.items() if task.keys() & {"per_class", "points"}][:most]
    )


def tasks_table(run: Run) -> pd.DataFrame:
    """A row for each finished task."""
    weights = ["prune_ratio", "weights_owned", "weights_masked"]
    scores = [
        "top1",
        "interval",
        "scores",
        "top1_without_task",
        "found_without_task",
        "interval_without_task",
    ]
    columns = [*scores, "top5", *MOMENTS[:2], *weights, "samples", "evaluated_on"]
    rows = [task | main_columns(task) for task in run.tasks.values()]
    table = pd.DataFrame(rows, list(run.tasks), columns).rename_axis("task")
    if run.results.get("base"):  # Then no task owns any.
        table["weights_owned"] = None
    table["note"] = ["recorded earlier" if task.get("recorded") else None for task in run.tasks.values()]
    return table.dropna(axis="columns", how="all")


def mistaken_tasks_table(run: Run) -> pd.DataFrame:
    """Where a pack that is not told the task takes one task's images for another's, the most often first."""
    columns, rows = mistaken_tasks(run.tasks)
    return pd.DataFrame(rows, columns=columns).set_index("task")


def accuracy_matrix(run: Run) -> pd.DataFrame:
    """Top-1 of each task (columns) after each task (rows)."""
    matrix = run.results.get("accuracy_matrix", {})
    return pd.DataFrame(list(matrix.values()), list(matrix)).rename_axis("after")


def has_whole_matrix(run: Run) -> bool:
    """Whether the run is short enough to record every task after every task."""
    return len(run.results.get("classes", run.tasks)) <= LARGEST_MATRIX


def history_table(run: Run) -> pd.DataFrame:
    """Each task's top-1 when it was finished, and at its latest measurement."""
    ends: dict[str, list[float]] = {}
    for row in run.results.get("accuracy_matrix", {}).values():
        for task, top1 in row.items():
            ends.setdefault(task, [top1, top1])[1] = top1
    return pd.DataFrame(list(ends.values()), list(ends), ["at_its_end", "latest"]).rename_axis("task")


def classes_table(run: Run, task: str, split: str = "val") -> pd.DataFrame:
    """Precision and recall of a task's classes, the lowest recall first."""
    return by_class.scores_table(run.confusion(task, split))


def confusion_table(run: Run, task: str, split: str = "val") -> pd.DataFrame:
    """The images of each of a task's labels (rows) that got each prediction (columns)."""
    return by_class.matrix_table(run.confusion(task, split))


def weakest_tasks(run: Run, split: str, most: int) -> list[str]:
    """The tasks with a confusion matrix, in their order. Of more than `most`, those with the lowest top-1."""
    names, scores = list(run.confusions(split)), run.scores(split)
    return names if len(names) <= most else sorted(names, key=lambda name: scores[name]["top1"])[:most]


def ownership_table(run: Run) -> pd.DataFrame:
    """The weights of each layer (rows) that each task (columns) owns. The last column is what none does."""
    layers = run.results.get("layers", {})
    counts = [[*layer["owned"], layer["total"] - sum(layer["owned"])] for layer in layers.values()]
    rest = "(base)" if "base" in run.results.get("weights", {}) else "(free)"
    return pd.DataFrame(counts, list(layers), [*run.tasks, rest]).rename_axis("layer")


def masks_table(run: Run) -> pd.DataFrame:
    """The share of each layer (rows) that each task (columns) switches off. Empty for a run without masks."""
    layers = {key: layer for key, layer in run.results.get("layers", {}).items() if "masked" in layer}
    shares = [[count / layer["total"] for count in layer["masked"]] for layer in layers.values()]
    return pd.DataFrame(shares, list(layers), list(run.tasks)).rename_axis("layer")


def distillation_table(run: Run) -> pd.DataFrame:
    """A row for each term of a student's loss: its last value, and VID's information in nats an element."""
    terms = run.results.get("distillation", {}).get("terms", [])
    return pd.DataFrame(terms, columns=_TERM_COLUMNS).set_index("loss")


def teachers_table(run: Run) -> pd.DataFrame:
    """Like `distillation_table`, for each task of a sequence that has a teacher."""
    taught = run.results.get("teachers", {})
    rows = [
        {**t, "task": task, "taught by": by["teacher"]} for task, by in taught.items() for t in by["terms"]
    ]
    return pd.DataFrame(rows, columns=["task", "taught by", *_TERM_COLUMNS]).set_index("task")


def order_table(runs: Sequence[Run]) -> pd.DataFrame:
    """Each task's top-1 by its place in the sequence, from 1, over runs that differ in their order."""
    _warn_if_mixed(runs, "order")
    top1 = _stacked(runs, ["top1"]).groupby(["task", "place"])["top1"]
    return top1.agg(runs="count", top1="mean", spread="std")


def ratio_table(runs: Sequence[Run]) -> pd.DataFrame:
    """Each task's top-1 around its pruning, over runs that differ in their ratio."""
    _warn_if_mixed(runs, "prune_ratio")
    groups = _stacked(runs, ["prune_ratio", *MOMENTS]).groupby(["task", "prune_ratio"])
    table = groups[MOMENTS].mean().assign(spread=groups["after_retraining"].std())
    return pd.concat([groups.size().rename("runs"), table], axis="columns")


def varies_alone(runs: Sequence[Run], setting: str) -> bool:
    """Whether the finished runs are of one method, and differ in this setting and no other."""
    settings = [run.settings for run in runs if run.finished]
    return grouping.agree_but_for(settings, setting) and len(set(grouping.labels(settings))) > 1


def share_a_ratio(runs: Sequence[Run]) -> bool:
    """Whether runs with unlike settings prune a task equally, so that `ratio_table` would average them."""
    rows = _stacked(told_apart(runs), ["prune_ratio", "label"])
    return bool((rows.groupby(["task", "prune_ratio"])["label"].nunique() > 1).any())


def _warn_if_mixed(runs: Sequence[Run], setting: str) -> None:
    if not grouping.agree_but_for([run.settings for run in runs if run.finished], setting):
        log.warning("These runs differ in more than %s, so their means mix unlike runs.", setting)


def _stacked(runs: Sequence[Run], keys: list[str]) -> pd.DataFrame:
    rows = [
        {**task, "task": name, "place": place, "label": run.label}
        for run in runs
        if run.finished
        for place, (name, task) in enumerate(run.tasks.items(), start=1)
    ]
    return pd.DataFrame(rows, columns=["task", "place", *keys])

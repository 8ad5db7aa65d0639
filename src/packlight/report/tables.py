"""Tables of runs, as DataFrames. Accuracies are fractions, and a spread is a sample deviation over seeds."""

from collections.abc import Sequence

import pandas as pd

from packlight.report.runs import Run, by_label

MOMENTS = ["before_pruning", "after_pruning", "after_retraining"]
_TERM_COLUMNS = ["loss", "teacher", "student", "weight", "value", "information"]


def methods_table(runs: Sequence[Run]) -> pd.DataFrame:
    """A row for each method and its settings. Only finished runs enter the means."""
    rows = {}
    for label, group in by_label(runs).items():
        keys = ["mean_top1", "backward_transfer", "stored_bytes", "seconds"]
        values = pd.DataFrame([run.results for run in group], columns=keys).astype(float)
        tested = [run.test_results["mean_top1"] for run in group if run.test_results]
        rows[label] = {
            "runs": len(group),
            "unfinished": sum(run.label == label for run in runs) - len(group),
            "top1": values["mean_top1"].mean(),
            "spread": values["mean_top1"].std(),
            "test_top1": pd.Series(tested if len(tested) == len(group) else [], dtype=float).mean(),
            **values[keys[1:]].mean(),
            "measured_on": ", ".join(sorted(set(_stacked(group, ["evaluated_on"])["evaluated_on"].dropna()))),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")


def tasks_table(run: Run) -> pd.DataFrame:
    """A row for each finished task."""
    weights = ["prune_ratio", "weights_owned", "weights_masked"]
    columns = ["top1", "top5", *MOMENTS[:2], *weights, "samples", "evaluated_on"]
    table = pd.DataFrame(list(run.tasks.values()), list(run.tasks), columns).rename_axis("task")
    table["note"] = ["recorded earlier" if task.get("recorded") else None for task in run.tasks.values()]
    return table.dropna(axis="columns", how="all")


def accuracy_matrix(run: Run) -> pd.DataFrame:
    """Top-1 of each task (columns) after each task (rows)."""
    matrix = run.results.get("accuracy_matrix", {})
    return pd.DataFrame(list(matrix.values()), list(matrix)).rename_axis("after")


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
    top1 = _stacked(runs, ["top1"]).groupby(["task", "place"])["top1"]
    return top1.agg(runs="count", top1="mean", spread="std")


def ratio_table(runs: Sequence[Run]) -> pd.DataFrame:
    """Each task's top-1 around its pruning, over runs that differ in their ratio."""
    groups = _stacked(runs, ["prune_ratio", *MOMENTS]).groupby(["task", "prune_ratio"])
    table = groups[MOMENTS].mean().assign(spread=groups["after_retraining"].std())
    return pd.concat([groups.size().rename("runs"), table], axis="columns")


def varies_alone(runs: Sequence[Run], setting: str) -> bool:
    """Whether the finished runs are of one method, and differ in this setting and no other."""
    finished = [run for run in runs if run.finished]
    rest = [{**run.settings, setting: None, "method": run.results["method"]} for run in finished]
    values = [run.settings.get(setting) for run in finished]
    return any(value != values[0] for value in values) and all(other == rest[0] for other in rest)


def _stacked(runs: Sequence[Run], keys: list[str]) -> pd.DataFrame:
    rows = [
        {**task, "task": name, "place": place}
        for run in runs
        if run.finished
        for place, (name, task) in enumerate(run.tasks.items(), start=1)
    ]
    return pd.DataFrame(rows, columns=["task", "place", *keys])

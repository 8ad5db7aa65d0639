"""A run's results as plain rows for an experiment tracker. Their size is linear in the number of tasks."""

from typing import Any

from packlight.metrics.accuracy import ClassScore, recorded_confusions
from packlight.metrics.names import TOP1, main_metric
from packlight.results.record import LARGEST_MATRIX

_MOST_CELLS = 10_000  # The rows of a table that W&B keeps with a run.

Table = tuple[list[str], list[list[Any]]]


def flat_tables(results: dict[str, Any]) -> dict[str, Table]:
    """The columns and rows of each table that has any."""
    confusions = recorded_confusions(results["tasks"], results["classes"]).items()
    scores = [[task, name, *own] for task, one in confusions for name, own in one.per_class().items()]
    cells: list[list[Any]] = [[task, *cell] for task, one in confusions for cell in one.cells()]
    largest = sorted(cells, key=lambda cell: -cell[-1])[:_MOST_CELLS]
    unnamed = [
        [name, task["top1"], task["top1_without_task"]]
        for name, task in results["tasks"].items()
        if "top1_without_task" in task
    ]
    tasks = [(name, task) for name, task in results["tasks"].items() if main_metric(task) != TOP1]
    by_label = ["precision", "recall", "f1", "ap", "samples", "predictions"]
    labels = [
        [name, key, *map(own.get, by_label)]
        for name, task in tasks
        for key, own in task.get("per_class", {}).items()
    ]
    points = [[name, *point] for name, task in tasks for point in task.get("points", ())]
    tables = {
        "scores": (
            ["task", "metric", "score"],
            [[name, task["metric"], task["score"]] for name, task in tasks],
        ),
        "per_label": (["task", "label", *by_label], labels[:_MOST_CELLS]),
        "numbers": (["task", "true", "predicted"], points[:_MOST_CELLS]),
        "accuracy": _accuracy(results["accuracy_matrix"]),
        "per_class": (["task", "class", *ClassScore._fields], scores),
        "confusion": (["task", "label", "predicted", "samples"], largest),
        "without_task": (["task", "top1", "top1_without_task"], unnamed),
        "mistaken_tasks": mistaken_tasks(results["tasks"]),
    }
    return {name: (columns, rows) for name, (columns, rows) in tables.items() if rows}


def mistaken_tasks(tasks: dict[str, dict[str, Any]]) -> Table:
    """How many of a task's images went to each other task, and what share of them, the largest first."""
    rows: list[list[Any]] = [
        [name, other, count, count / task["samples_without_task"]]
        for name, task in tasks.items()
        for other, count in task.get("mistaken_for", {}).items()
    ]
    return ["task", "taken for", "samples", "share"], sorted(rows, key=lambda row: -row[-1])[:_MOST_CELLS]


def _accuracy(matrix: dict[str, dict[str, float]]) -> Table:
    names = list(dict.fromkeys(name for row in matrix.values() for name in row))
    if len(names) <= LARGEST_MATRIX:
        return ["after", *names], [[after, *map(row.get, names)] for after, row in matrix.items()]
    return ["after", "task", "top1"], [
        [after, *cell] for after, row in matrix.items() for cell in row.items()
    ]

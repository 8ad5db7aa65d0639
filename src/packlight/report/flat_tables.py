"""A run's results as plain rows for an experiment tracker. Their size is linear in the number of tasks."""

from typing import Any

from packlight.inference.scores import ClassScore, recorded_confusions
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
    tables = {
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

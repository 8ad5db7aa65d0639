"""A confusion matrix as tables, the same for an evaluation and for a task of a run."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from packlight.metrics.accuracy import ClassScore, Confusion, OperatingPoint


def scores_table(confusion: Confusion, intervals: Mapping[str, list[float]] | None = None) -> pd.DataFrame:
    """A row for each class that has images or was predicted, the lowest recall first."""
    scores = {name: own for name, own in confusion.per_class().items() if own.samples or own.predictions}
    table = pd.DataFrame(list(scores.values()), list(scores), ClassScore._fields).rename_axis("class")
    if intervals:
        table.insert(2, "recall_interval", pd.Series([*map(intervals.get, scores)], table.index, object))
    return table.astype({"precision": float, "recall": float}).sort_values("recall", kind="stable")


def labels_table(scores: Mapping[str, Any]) -> pd.DataFrame:
    """A row for each label of a task that has several an image, the lowest F1 first."""
    rows, columns = scores.get("per_class", {}), ["precision", "recall", "f1", "ap", "samples", "predictions"]
    return (
        pd.DataFrame([*rows.values()], [*rows], columns).rename_axis("label").sort_values("f1", kind="stable")
    )


def thresholds_table(points: Sequence[OperatingPoint]) -> pd.DataFrame:
    """A row for each threshold of a class, as `--threshold` takes it."""
    table = pd.DataFrame(points, [f"{point.threshold:g}" for point in points], OperatingPoint._fields)
    return table.drop(columns="threshold").rename_axis("threshold")


def matrix_table(confusion: Confusion) -> pd.DataFrame:
    """The images of each label (rows) that got each prediction (columns)."""
    classes = list(confusion.classes)
    return pd.DataFrame(confusion.matrix(), classes, classes).rename_axis("label")


def confusions_table(confusion: Confusion) -> pd.DataFrame:
    """A row for each pair of a label and another prediction, the most frequent first."""
    cells = [(label, predicted, count) for label, predicted, count in confusion.cells() if label != predicted]
    return pd.DataFrame(cells, columns=["label", "predicted", "samples"]).set_index("label")


def links_of(scores: pd.DataFrame, pictured: Iterable[str]) -> list[str | None]:
    """For each row, where a page has the pictures of that class, given those that it has in order."""
    places = {name: f"#class-{number}" for number, name in enumerate(pictured, start=1)}
    return [*map(places.get, scores.index)]

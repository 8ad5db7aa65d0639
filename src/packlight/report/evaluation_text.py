"""An evaluation as plain text for a terminal. Long lists are cut short, and say so."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from packlight.inference.evaluation import Evaluation
from packlight.report import by_class
from packlight.report.cells import any_text, is_missing
from packlight.report.text import as_range, table

_MOST_CLASSES, _MOST_ROWS, _LARGEST_MATRIX = 20, 10, 10


@any_text()
def as_text(evaluation: Evaluation) -> str:
    """The totals, the classes, their confusion and the mistakes."""
    accuracy, confusion = evaluation.accuracy, evaluation.accuracy.confusion
    top5 = "" if accuracy.top5 is None else f", top-5 {accuracy.top5:.1%}"
    known = "" if evaluation.known is None else f", {evaluation.known:.1%} of them known"
    tasks, scores = [*evaluation.tasks.items()], by_class.scores_table(confusion, evaluation.recall_intervals)
    header = ["class", "precision", "recall", "95% interval", "images", "predictions"]
    parts = [
        f"top-1 {accuracy.top1:.1%} (95%: {as_range(accuracy.interval)}){top5}, "
        f"calibration error {evaluation.ece:.1%}, {accuracy.samples:,} images{known}",
        evaluation.comparison and evaluation.comparison.in_words("This pack", "the other"),
        section("Tasks that were found", ["task", "images"], tasks if len(tasks) > 1 else []),
        section("Classes, lowest recall first", header, _rows(scores), _MOST_CLASSES),
    ]
    if points := evaluation.operating_points.get(worst := scores.index[0]):
        title, rows = (
            f"Recall against false alarms, with --threshold for {worst!r}",
            by_class.thresholds_table(points),
        )
        parts.append(section(title, ["threshold", "recall", "false alarms"], _rows(rows)))
    if len(confusion.classes) <= _LARGEST_MATRIX:
        matrix = _rows(by_class.matrix_table(confusion))
        parts.append(
            section("Confusion, a column for each prediction", ["label", *confusion.classes], matrix)
        )
    else:
        pairs = _rows(by_class.confusions_table(confusion))
        parts.append(section("Confusions, most frequent first", ["label", "predicted", "images"], pairs))
    header = ["path", "label", "predicted", "score"]
    parts.append(section("Mistakes, most confident first", header, [one[:4] for one in evaluation.wrong]))
    return "\n\n".join(filter(None, parts))


def section(title: str, header: list[str], rows: Sequence[Sequence[Any]], most: int = _MOST_ROWS) -> str:
    shown = f" ({most} of {len(rows):,}; --json has all)" if len(rows) > most else ""
    return f"{title}{shown}\n{table(header, rows[:most])}" if rows else ""


def _rows(frame: pd.DataFrame) -> list[list[Any]]:
    return [[None if is_missing(value) else value for value in row] for row in frame.itertuples(name=None)]

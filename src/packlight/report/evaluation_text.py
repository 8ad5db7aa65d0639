"""An evaluation as plain text for a terminal. Long lists are cut short, and say so."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from packlight.inference.evaluation import Evaluation
from packlight.metrics.findings import Findings
from packlight.metrics.names import headline
from packlight.report import by_class
from packlight.report.cells import any_text, is_missing
from packlight.report.text import table

_MOST_CLASSES, _MOST_ROWS, _LARGEST_MATRIX = 20, 10, 10


@any_text()
def as_text(evaluation: Evaluation) -> str:
    """The totals, any classes and their confusion, and the mistakes."""
    scores, tasks = evaluation.found.scores, [*evaluation.tasks.items()]
    ece = f", calibration error {scores['ece']:.1%}" if "ece" in scores else ""
    known = "" if evaluation.known is None else f", {evaluation.known:.1%} of them known"
    header = ["path", "label", "predicted", "score"]
    parts = [
        f"{headline(scores)}{ece}, {scores['samples']:,} images{known}",
        evaluation.verdict,
        section("Tasks that were found", ["task", "images"], tasks if len(tasks) > 1 else []),
        *_by_class(evaluation.found),
        section("Mistakes, most confident first", header, [one[:4] for one in evaluation.wrong]),
    ]
    return "\n\n".join(filter(None, parts))


def _by_class(found: Findings) -> Iterator[str]:
    if (confusion := found.confusion) is None:
        header = ["label", "precision", "recall", "F1", "AP", "images", "predictions"]
        yield section(
            "Labels, lowest F1 first", header, _rows(by_class.labels_table(found.scores)), _MOST_CLASSES
        )
        return
    scores = by_class.scores_table(confusion, found.recall_intervals)
    header = ["class", "precision", "recall", "95% interval", "images", "predictions"]
    yield section("Classes, lowest recall first", header, _rows(scores), _MOST_CLASSES)
    if points := found.operating_points.get(worst := scores.index[0]):
        title = f"Recall against false alarms, with --threshold for {worst!r}"
        yield section(
            title, ["threshold", "recall", "false alarms"], _rows(by_class.thresholds_table(points))
        )
    if len(confusion.classes) <= _LARGEST_MATRIX:
        matrix = _rows(by_class.matrix_table(confusion))
        yield section("Confusion, a column for each prediction", ["label", *confusion.classes], matrix)
    else:
        pairs = _rows(by_class.confusions_table(confusion))
        yield section("Confusions, most frequent first", ["label", "predicted", "images"], pairs)


def section(title: str, header: list[str], rows: Sequence[Sequence[Any]], most: int = _MOST_ROWS) -> str:
    shown = f" ({most} of {len(rows):,}; --json has all)" if len(rows) > most else ""
    return f"{title}{shown}\n{table(header, rows[:most])}" if rows else ""


def _rows(frame: pd.DataFrame) -> list[list[Any]]:
    return [[None if is_missing(value) else value for value in row] for row in frame.itertuples(name=None)]

"""How the columns of the tables read, on the page and in a terminal."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from packlight.report.text import as_range, printable

_PERCENT = "{:.1%}".format
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "top1": ("top-1", _PERCENT),
    "top1_without_task": ("top-1, task unnamed", _PERCENT),
    "interval": ("95% interval", as_range),
    "interval_without_task": ("95% interval, unnamed", as_range),
    "recall_interval": ("95% interval", as_range),
    "known": ("known", _PERCENT),
    "share": ("share", _PERCENT),
    "top5": ("top-5", _PERCENT),
    "test_top1": ("test top-1", _PERCENT),
    "at_its_end": ("when finished", _PERCENT),
    "latest": ("latest", _PERCENT),
    "precision": ("precision", _PERCENT),
    "recall": ("recall", _PERCENT),
    "f1": ("F1", _PERCENT),
    "ap": ("AP", _PERCENT),
    "found_without_task": ("found unnamed", _PERCENT),
    "false_alarms": ("false alarms", _PERCENT),
    "score": ("score", _PERCENT),
    "ece": ("calibration error", _PERCENT),
    "predictions": ("predictions", "{:,.0f}".format),
    "wrong": ("mistakes", "{:,.0f}".format),
    "spread": ("spread", lambda value: f"± {100 * value:.1f}"),
    "before_pruning": ("before pruning", _PERCENT),
    "after_pruning": ("after pruning", _PERCENT),
    "after_retraining": ("after retraining", _PERCENT),
    "prune_ratio": ("pruned", _PERCENT),
    "backward_transfer": ("backward transfer", lambda value: f"{100 * value:+.1f}"),
    "stored_bytes": ("stored", lambda value: f"{value / 1e6:,.2f} MB"),
    "seconds": ("time", "{:,.0f} s".format),
    "samples": ("images", "{:,.0f}".format),
    "weights_owned": ("weights owned", "{:,.0f}".format),
    "weights_masked": ("weights masked", "{:,.0f}".format),
    "evaluated_on": ("measured on", str),
    "measured_on": ("measured on", str),
    "unfinished": ("unfinished", lambda count: str(count or "")),
}


def cells(frame: pd.DataFrame, form: str | None = None) -> tuple[list[str], list[list[str]]]:
    """The header and the rows as text, index first, without the columns that are empty.

    With `form`, a format string for every value, the columns' names are a user's and stay as they are.
    """
    columns = [_column(name, frame.index.get_level_values(name)) for name in frame.index.names]
    for name, values in frame.items():
        columns.append(_column(name, values) if form is None else _texts(name, values, form.format))
    header, *rows = zip(*(column for column in columns if any(column[1:])), strict=True)
    return list(header), [list(row) for row in rows]


def _column(name: str, values: Any) -> list[str]:
    title, show = _COLUMNS.get(
        name, (name, lambda value: f"{value:.4g}" if isinstance(value, float) else str(value))
    )
    return _texts(title, values, show)


def _texts(title: str, values: Any, show: Callable[[Any], str]) -> list[str]:
    return [printable(title), *("" if is_missing(value) else printable(show(value)) for value in values)]


def is_missing(value: Any) -> bool:
    return not isinstance(value, list) and pd.isna(value)


def any_text() -> Any:
    """A context, or a decorator, in which pandas holds undecodable file names. With pyarrow it would not."""
    return pd.option_context("mode.string_storage", "python")

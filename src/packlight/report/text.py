"""Results as plain text for a terminal."""

from collections.abc import Iterator, Sequence
from typing import Any

from tabulate import tabulate

from packlight.metrics.accuracy import recorded_confusions
from packlight.metrics.intervals import Comparison
from packlight.metrics.names import METRICS, TOP1, main_metric

_COLUMNS = {
    "before_update": "before update",
    "interval": "95% interval",
    "top1_without_task": "task unnamed",
    "found_without_task": "found unnamed",
    "top5": "top-5",
    "before_pruning": "before pruning",
    "after_pruning": "after pruning",
    "samples": "images",
    "weights_owned": "weights owned",
    "weights_masked": "weights masked",
    "evaluated_on": "measured on",
}


class Worded(str):
    """A number in its final form, which is aligned as numbers are."""


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Aligned columns. Floats show as percentages, a list as their interval, and None as a dash."""
    # The header goes in as a row, because tabulate would widen each column by two around a header.
    cells = [[_cell(value) for value in row] for row in (header, *rows)]
    textual = [any(_is_text(row[column]) for row in rows) for column in range(len(header))]
    alignments = ["left" if is_text else "right" for is_text in textual]
    return tabulate(
        cells, tablefmt="plain", colalign=alignments, disable_numparse=True, preserve_whitespace=True
    )


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not isinstance(value, Worded)


def printable(text: str) -> str:
    """A user's text with its control characters spelled out, so that they cannot steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def summary(results: dict[str, Any]) -> str:
    """A row a task, in a table for each main score, and a line of totals."""
    tasks, on_base = results["tasks"], "base" in results.get("weights", {})
    if not tasks:
        return "No task is finished yet."
    tables = [
        _of_metric({name: task for name, task in tasks.items() if main_metric(task) == key}, key, on_base)
        for key in dict.fromkeys(map(main_metric, tasks.values()))
    ]
    has_top1 = TOP1 in map(main_metric, tasks.values())
    totals = [f"mean top-1 {_cell(results['mean_top1'])}"] if has_top1 else []
    if "mean_interval" in results:
        totals[0] += f" ({as_range(results['mean_interval'])})"
    if "mean_top1_without_task" in results:
        totals.append(f"{_cell(results['mean_top1_without_task'])} with the task unnamed")
    if results.get("backward_transfer") is not None:
        totals.append(f"backward transfer {100 * results['backward_transfer']:+.1f} points")
    if "weights" in results:
        totals.append(_unowned(results["weights"]))
    lines = ["\n\n".join(filter(None, [*tables, ", ".join(totals)]))]
    return "\n".join([*lines, *_updates(tasks), *_what_top1_hides(results)])


def _of_metric(tasks: dict[str, dict[str, Any]], main: str, on_base: bool) -> str:
    metric, titles = METRICS[main], {key: own.title for key, own in METRICS.items()}
    others = [key for key in METRICS if key not in (main, "top5")]
    order = ["before_update", main, "interval", *others, *list(_COLUMNS)[2:]]
    keys = [key for key in order if any(task.get(key) is not None for task in tasks.values())]
    keys = [key for key in keys if not (on_base and key == "weights_owned")]  # Then no task owns any.
    words: dict[str, Any] = {key: own.text for key, own in METRICS.items()}
    words |= {"before_update": metric.text, "interval": metric.range}
    rows = [
        [name + " (recorded)" * task.get("recorded", False)]
        + [Worded(words[key](task.get(key))) if key in words else task.get(key) for key in keys]
        for name, task in tasks.items()
    ]
    return table(["task", *((titles | _COLUMNS)[key] for key in keys)], rows)


def as_range(interval: Sequence[float]) -> str:
    return f"{100 * interval[0]:.1f} to {interval[1]:.1%}"


def _updates(tasks: dict[str, dict[str, Any]]) -> Iterator[str]:
    for name, task in tasks.items():
        if "against_old" in task:
            yield Comparison(**task["against_old"]).in_words(
                f"The update of {name!r}", "the old task", main_metric(task)
            )


def _what_top1_hides(results: dict[str, Any]) -> Iterator[str]:
    """A line for each task whose classes are lopsided, or that has learnt nothing."""
    planned = results.get("plan", {}).get("tasks", {})
    for name, confusion in recorded_confusions(results["tasks"], results.get("classes", {})).items():
        present = {label for label, _, _ in confusion.counts}
        if len(present) > 1 and confusion.mean_recall <= 1 / len(present):
            yield f"{name!r} is no better than always naming one class."
        elif planned.get(name, {}).get("lopsided"):
            scores = confusion.per_class().items()
            recall, worst = min((own.recall, label) for label, own in scores if own.recall is not None)
            yield f"{name!r}: mean recall {confusion.mean_recall:.1%}, at worst {recall:.1%} for {worst!r}"


def _unowned(weights: dict[str, int]) -> str:
    if "base" in weights:
        return f"a shared base of {weights['base']:,} weights"
    return f"{weights['free']:,} of {weights['total']:,} weights free"


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.1%}"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, list):
        return as_range(value)
    return "-" if value is None else printable(str(value))

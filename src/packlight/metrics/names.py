"""How each metric reads in a table or a sentence."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Metric(NamedTuple):
    """A share reads in percent, and more of it is better. Any other main score is an error."""

    title: str
    is_share: bool = True

    def text(self, value: float | None) -> str:
        return "-" if value is None else f"{value:.1%}" if self.is_share else in_digits(value)

    def range(self, interval: Sequence[float] | None) -> str:
        return f"{self.text(interval[0]).removesuffix('%')} to {self.text(interval[1])}" if interval else "-"

    def change(self, value: float) -> str:
        return f"{100 * value:+.1f}" if self.is_share else "+" * (value >= 0) + in_digits(value)


TOP1 = "top1"
METRICS = {
    TOP1: Metric("top-1"),
    "top5": Metric("top-5"),
    "map": Metric("mAP"),
    "f1": Metric("mean F1"),
    "mae": Metric("MAE", is_share=False),
    "r2": Metric("R²", is_share=False),
    "coverage": Metric("within their interval"),
    "auroc": Metric("AUROC"),
    "pixel_auroc": Metric("AUROC by pixel"),
    "found": Metric("anomalies found"),
    "false_alarms": Metric("false alarms"),
}


def in_digits(value: float) -> str:
    """Four digits, or all before the point."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def main_metric(scores: Mapping[str, Any]) -> str:
    """The key of a task's main score. Results of release 0.1 do not name it."""
    return scores.get("metric", TOP1)


def headline(scores: Mapping[str, Any]) -> str:
    """A task's main score with its interval, and then its others."""
    key = main_metric(scores)
    main, within = METRICS[key], scores.get("interval")
    first = f"{main.title} {main.text(scores.get(key))}" + (f" (95%: {main.range(within)})" if within else "")
    others = (name for name in METRICS if name != key and scores.get(name) is not None)
    return ", ".join(
        [first, *(f"{METRICS[name].title} {METRICS[name].text(scores[name])}" for name in others)]
    )

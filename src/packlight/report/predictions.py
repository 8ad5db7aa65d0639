"""The lines of `predict` as the rows of a table."""

import csv
import io
from collections.abc import Iterable, Iterator
from typing import Any

from packlight.results.run_files import as_cell


def as_csv(lines: Iterable[dict[str, Any]], top_k: int, heat_maps: bool) -> Iterator[str]:
    """A header, and a row for each line. The other labels of `top_k` follow the answer, the best first."""
    columns = ["path", "task", "label", "score", "known", "distance", "seal", *["heat_map"] * heat_maps]
    others = ["task", "label", "score"]
    yield _row([*columns, *(f"{key}_{place}" for place in range(2, top_k + 1) for key in others)])
    for line in lines:
        ranked = [{"task": line["task"], **entry} for entry in line["top_k"]]
        rest = [one for one in ranked if (one["task"], one["label"]) != (line["task"], line["label"])]
        padded = [*rest, *[{}] * top_k][: top_k - 1]
        yield _row([*(line[key] for key in columns), *(one.get(key) for one in padded for key in others)])


def _row(cells: list[Any]) -> str:
    csv.writer(text := io.StringIO()).writerow(map(as_cell, cells))
    return text.getvalue().removesuffix("\r\n")

"""The lines of `predict` as the rows of a table."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from packlight.results.run_files import as_cell
from packlight.targets import Target


def as_csv(
    lines: Iterable[dict[str, Any]], targets: Mapping[str, Target], top_k: int, heat_maps: bool
) -> Iterator[str]:
    """A header, and a row for each line. The other labels of `top_k` follow the answer, the best first."""
    answers = dict.fromkeys(column for target in targets.values() for column in target.columns)
    columns = ["path", "task", *answers, "known", "distance", "seal", *["heat_map"] * heat_maps]
    top_k = min(top_k, max(sum(len(target.classes) for target in targets.values() if target.competes), 1))
    others = ["task", "label", "score"]
    yield _row([*columns, *(f"{key}_{place}" for place in range(2, top_k + 1) for key in others)])
    for line in lines:
        ranked = [{"task": line["task"], **entry} for entry in line.get("top_k", ())]
        rest = [one for one in ranked if (one["task"], one["label"]) != (line["task"], line["label"])]
        padded = [*rest, *[{}] * top_k][: top_k - 1]
        cells = line | targets[line["task"]].cells(line)
        yield _row([*map(cells.get, columns), *(one.get(key) for one in padded for key in others)])


def _row(cells: list[Any]) -> str:
    csv.writer(text := io.StringIO()).writerow(map(as_cell, cells))
    return text.getvalue().removesuffix("\r\n")

"""A table file as rows of text: CSV as spreadsheets save it, a list with spaces, or JSON."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from packlight.data.layouts.columns import is_header, is_known
from packlight.errors import PacklightError, require
from packlight.images.listing import IMAGE_SUFFIXES, has_image_suffix

SPREADSHEETS, _JSON = (".xlsx", ".xls", ".ods", ".numbers", ".parquet"), (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", *_JSON)
_NUMBER = re.compile(r"-?[\d.]+")
_FIRST_ROWS = 50  # They decide the delimiter and the header.
_PATH_FIRST = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))(?:\s+(.*))?", re.IGNORECASE)

Row = tuple[int, list[str]]  # With its line number.


class Sheet(NamedTuple):
    """Every row is as wide as the header. A table without one has its columns numbered from 1."""

    header: list[str]
    rows: list[Row]


def read_sheet(file: Path) -> Sheet:
    require(file.suffix.lower() not in SPREADSHEETS, f'{file} is not a text table. Save it as "CSV UTF-8".')
    try:
        text = file.read_bytes().decode("utf-8-sig")
        return _of_json(file, text) if file.suffix.lower() in _JSON else _of_text(file, text)
    except UnicodeDecodeError:
        raise PacklightError(f'{file} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    except (csv.Error, json.JSONDecodeError, RecursionError) as error:
        raise PacklightError(f"{file} is not a table: {error}.") from None


def _of_json(file: Path, text: str) -> Sheet:
    if text.lstrip().startswith("["):
        records = list(enumerate(json.loads(text), start=1))
    else:
        records = [
            (n, json.loads(line)) for n, line in enumerate(io.StringIO(text, None), start=1) if line.strip()
        ]
    require(all(isinstance(one, dict) for _, one in records), f"{file} needs a JSON object for each image.")
    header = list(dict.fromkeys(key for _, one in records for key in one))
    return Sheet(header, [(line, [_as_text(one.get(key)) for key in header]) for line, one in records])


def _as_text(value: Any) -> str:
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value)


def _of_text(file: Path, text: str) -> Sheet:
    delimiter = max(",;\t| ", key=lambda one: _fit(islice(_rows(text, one), _FIRST_ROWS), one))
    rows = list(_rows(text, delimiter))
    require(rows, f"{file} is empty.")
    first = [cells for _, cells in rows[:_FIRST_ROWS]]
    width = Counter(sum(map(bool, cells)) for cells in first).most_common(1)[0][0]
    # Lines above the header are titles.
    start = next((number for number, cells in enumerate(first) if is_header(cells)), None)
    if start is None:
        start = next(number for number, cells in enumerate(first) if sum(map(bool, cells)) >= min(width, 2))
    header, rows = rows[start][1], rows[start:]
    lists_files = any(has_image_suffix(cell) for cells in first[start + 1 :] for cell in cells)
    heads_numbers = len(first) > start + 2 and any(
        not _NUMBER.fullmatch(name) and all(map(_NUMBER.fullmatch, below))
        for name, *below in zip(*first[start:], strict=False)
    )
    if not any(map(has_image_suffix, header)) and (
        lists_files or heads_numbers or any(map(is_known, header))
    ):
        rows = rows[1:]
    else:
        widths = {len(cells) for _, cells in rows}
        header = [str(number + 1) for number in range(min(widths) if delimiter == " " else len(header))]
        header = header[:2] if delimiter == " " and len(widths) > 1 else header
    return Sheet(
        header,
        [(line, _as_wide(cells, len(header), delimiter, f"{file}, line {line}")) for line, cells in rows],
    )


def _fit(rows: Iterable[Row], delimiter: str) -> tuple[bool, bool]:
    """How well a delimiter suits these rows. Of equally good ones the first is taken."""
    try:
        found = [cells for _, cells in rows]
    except csv.Error:
        return False, False
    return any(map(is_header, found[: 1 if delimiter == " " else None])), sum(
        len(one) > 1 for one in found
    ) > len(found) / 2


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    lines = io.StringIO(text, newline="")
    if delimiter == " ":  # A path may hold spaces too, and nobody quotes it.
        for number, line in enumerate(map(str.strip, lines), start=1):
            if line:
                found = _PATH_FIRST.fullmatch(line)
                yield number, [found[1], *(found[2] or "").split()] if found else line.split()
        return
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            yield reader.line_num, cells


def _as_wide(cells: list[str], width: int, delimiter: str, where: str) -> list[str]:
    if delimiter == " ":  # The last column takes the rest of the line.
        cells = [*cells[: width - 1], " ".join(cells[width - 1 :])]
    if any(cells[width:]):
        raise PacklightError(f"{where}: more cells than the header has. Quote text that holds {delimiter!r}.")
    return (cells + [""] * width)[:width]

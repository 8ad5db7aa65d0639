"""A table file as rows of text: CSV, a list with spaces, JSON, CVAT's XML, Excel or parquet."""

import csv
import io
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from packlight.data.layouts import exports
from packlight.data.layouts.columns import is_header, is_known
from packlight.data.layouts.names import split_in
from packlight.errors import PacklightError, listing, require
from packlight.images.listing import IMAGE_SUFFIXES, has_image_suffix

_EXCEL, _JSON = (".xlsx", ".xlsm"), (".jsonl", ".ndjson", ".json")
SPREADSHEETS = (*_EXCEL, ".xls", ".ods", ".numbers")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".xml", ".parquet", *_JSON, *SPREADSHEETS)
_NUMBER = re.compile(r"-?[\d.]+")
_DELIMITERS = ",;\t|"
_MOST_KEYS = 5000
_FIRST_ROWS = 50  # They decide the delimiter and the header.
_PATH_FIRST = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))(?:\s+(.*))?", re.IGNORECASE)

Row = tuple[int, list[str]]  # With its line number.


class Sheet(NamedTuple):
    """Every row is as wide as the header. A table without one has its columns numbered from 1."""

    header: list[str]
    rows: list[Row]
    unit: str = "line"  # What the rows' numbers count.
    embedded: tuple[int, ...] = ()  # The columns that held images, and now hold the paths of their copies.


def read_sheet(file: Path) -> Sheet:
    suffix = file.suffix.lower()
    if suffix in (".parquet", *_EXCEL):
        try:
            return _of_excel(file) if suffix in _EXCEL else _of_parquet(file)
        except PacklightError:
            raise
        except Exception as error:  # Their readers raise many kinds on damaged files.
            raise PacklightError(
                f'{file} is damaged ({str(error).rstrip(".")}). Get it again, or save it as "CSV UTF-8".'
            ) from None
    require(
        suffix not in SPREADSHEETS, f'{file} is not read in this format. Save it as .xlsx or "CSV UTF-8".'
    )
    try:
        if suffix == ".xml":
            return _of_xml(file)
        text = file.read_bytes().decode("utf-8-sig")
        require("\0" not in text, f'{file} is not UTF-8 text. Save it as "CSV UTF-8".')
        return _of_json(file, text) if suffix in _JSON else _of_text(file, text)
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start] + b".").splitlines())
        raise PacklightError(f'{file}, line {line}: it is not UTF-8 text. Save it as "CSV UTF-8".') from None
    except csv.Error as error:
        raise PacklightError(f"{file}, {error}.") from None
    except (ValueError, RecursionError) as error:
        raise PacklightError(f"{file} is not a table: {error}.") from None


def _of_parquet(file: Path) -> Sheet:
    from packlight.data.layouts.parquet import read_parquet

    columns, embedded = read_parquet(file)
    rows = [list(map(_as_text, cells)) for cells in zip(*columns.values(), strict=True)]
    return Sheet(list(columns), list(enumerate(rows, 1)), "row", tuple(map(list(columns).index, embedded)))


def _of_excel(file: Path) -> Sheet:
    """Read the worksheet that lists images, or several that are named as splits."""
    import pandas as pd

    with warnings.catch_warnings(action="ignore"):  # openpyxl remarks on styles that it does not know.
        book = pd.read_excel(file, None, header=None, dtype=object, keep_default_na=False, engine="openpyxl")
    sheets = {}
    for name, frame in book.items():
        rows = [(n, list(map(_as_text, cells))) for n, cells in enumerate(frame.to_numpy().tolist(), 1)]
        if rows := [row for row in rows if any(row[1])]:
            sheets[name] = _with_header(file, rows, "\t")._replace(unit="row")
    sheets = {
        name: one
        for name, one in sheets.items()
        if is_header(one.header) or any(map(has_image_suffix, chain(*(own for _, own in one.rows[:1]))))
    } or sheets
    require(sheets, f"{file} is empty.")
    first, *others = sheets.values()
    if not others:
        return first
    require(
        all(map(split_in, sheets)) and all(one.header == first.header for one in others),
        f"{file} has the worksheets {listing(sheets)}. Keep one, or name them train, val and test.",
    )
    rows = [(n, [*cells, name]) for name, one in sheets.items() for n, cells in one.rows]
    return Sheet([*first.header, "split"], rows, "row")


def _of_xml(file: Path) -> Sheet:
    try:
        records = exports.of_cvat(ElementTree.parse(file).getroot())
    except (ElementTree.ParseError, LookupError) as error:
        raise PacklightError(f"{file} is not valid XML: {error}.") from None
    require(records, f"{file} is XML, but not CVAT's for images.")
    return _of_records(file, list(enumerate(records, 1)), "image")


def _of_json(file: Path, text: str) -> Sheet:
    lines = [(n, line) for n, line in enumerate(io.StringIO(text, None), start=1) if line.strip()]
    has_lines = file.suffix.lower() != ".json" or (len(lines) > 1 and lines[0][1].rstrip().endswith("}"))
    if has_lines and not text.lstrip().startswith("["):
        return _of_records(file, [(n, _parsed(file, line.rstrip(), n)) for n, line in lines], "line")
    document = _parsed(file, text, 1)
    try:
        records = exports.of_json(document) or (document if isinstance(document, list) else [document])
    except (LookupError, TypeError, AttributeError) as error:
        raise PacklightError(f"{file} is not a whole export of labels: {error!r}.") from None
    return _of_records(file, list(enumerate(records, 1)), "entry")


def _parsed(file: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise PacklightError(f"{file}, line {line}: this is not JSON ({error.msg}).") from None


def _of_records(file: Path, records: list[tuple[int, Any]], unit: str) -> Sheet:
    for number, one in records:
        require(isinstance(one, dict), f"{file}, {unit} {number}: each image needs a JSON object.")
    header = list(dict.fromkeys(key for _, one in records for key in one))
    require(len(header) <= _MOST_KEYS, f"{file} needs a JSON object for each image, with the same keys.")
    return Sheet(header, [(n, [_as_text(one.get(key)) for key in header]) for n, one in records], unit)


def _as_text(value: Any) -> str:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, default=str)
    return "" if value is None else str(value).strip()


def _of_text(file: Path, text: str) -> Sheet:
    delimiter = max(_DELIMITERS + " ", key=lambda one: _fit(islice(_rows(text, one), _FIRST_ROWS), one))
    return _with_header(file, list(_rows(text, delimiter)), delimiter)


def _with_header(file: Path, rows: list[Row], delimiter: str) -> Sheet:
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
    heads_columns = lists_files or heads_numbers or any(map(is_known, header))
    if heads_columns and not any(map(has_image_suffix, header)):
        rows = rows[1:]
    else:
        widths = {len(cells) for _, cells in rows}
        header = [str(number + 1) for number in range(min(widths) if delimiter == " " else len(header))]
        header = header[:2] if delimiter == " " and len(widths) > 1 else header
    rows = [(line, _as_wide(cells, len(header), delimiter, f"{file}, line {line}")) for line, cells in rows]
    return Sheet(header, rows)


def _fit(rows: Iterable[Row], delimiter: str) -> tuple[bool, bool]:
    """How well a delimiter suits these rows. Of equally good ones the first is taken."""
    found = list[list[str]]()
    with suppress(csv.Error):  # That is raised again if this delimiter is taken.
        found.extend(cells for _, cells in rows)
    headers = found
    if delimiter == " ":  # In `Image Name,True Label` the spaces are within the names.
        headers = [cells for cells in found[:1] if set("".join(cells)).isdisjoint(_DELIMITERS)]
    has_columns = sum(len(one) > 1 for one in found) > len(found) / 2
    return any(map(is_header, headers)), has_columns


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    lines = io.StringIO(text, newline="")
    if delimiter == " ":  # A path may hold spaces too, and nobody quotes it.
        for number, line in enumerate(map(str.strip, lines), start=1):
            if line:
                found = _PATH_FIRST.fullmatch(line)
                yield number, [found[1], *(found[2] or "").split()] if found else line.split()
        return
    # The empty line at the end is a row of its own, unless a quote is still open.
    reader = csv.reader(chain(lines, ["\n"]), delimiter=delimiter, skipinitialspace=True)
    start, held = 1, None
    try:
        for cells in reader:
            if held and any(held[1]):
                yield held
            held, start = (start, [cell.strip() for cell in cells]), reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {start}: {error}") from None
    if held and held[1]:
        raise csv.Error(f"line {held[0]}: a quote is never closed")


def _as_wide(cells: list[str], width: int, delimiter: str, where: str) -> list[str]:
    if delimiter == " ":  # The last column takes the rest of the line.
        cells = [*cells[: width - 1], " ".join(cells[width - 1 :])]
    if any(cells[width:]):
        raise PacklightError(f"{where}: more cells than the header has. Quote text that holds {delimiter!r}.")
    return (cells + [""] * width)[:width]

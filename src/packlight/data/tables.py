"""A task as a CSV file of paths and labels, as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from packlight.data.folders import SPLIT_NAMES
from packlight.data.samples import Samples, Source
from packlight.errors import PacklightError, listing, require
from packlight.files import user_path
from packlight.images.listing import composed

_COLUMN_NAMES = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image"),
    "label": ("label", "class", "classname", "category"),
    "split": ("split",),
}
_EXPECTED = "Expected a header with the columns path and label, and optionally split."


class Row(NamedTuple):
    """What a table says of one image. The split is None if the table has no such column."""

    label: str
    split: str | None


def read_table(file: Path) -> Source:
    """The classes and files that a CSV lists. Paths are relative to its folder, and row order is ignored."""
    listed = {path: Row(label, split or "train") for path, (label, split) in listed_images(file).items()}
    classes = sorted({row.label for row in listed.values() if row.split == "train"})
    require(classes, f"{file} lists no training images.")
    _check_labels(file, classes, {row.label for row in listed.values()})
    index, splits = {name: number for number, name in enumerate(classes)}, {}
    for split in {str(row.split) for row in listed.values()}:
        chosen = [path for path, row in listed.items() if row.split == split]
        splits[split] = Samples.of_files(
            [str(path) for path in chosen], [index[listed[path].label] for path in chosen]
        )
    return Source(classes, splits)


def listed_images(file: Path) -> dict[Path, Row]:
    """Each image once, in the order of an image folder, so that both forms of a task give the same result."""
    require(file.is_file(), f"there is no CSV file {file}. {_EXPECTED}")
    listed: dict[Path, tuple[Row, int]] = {}
    for line, cells in _rows(file):
        where, split = f"{file}, line {line}", cells.get("split")
        require(cells["path"], f"{where}: the path is empty.")
        require(cells["label"], f"{where}: the label is empty.")
        require(
            split is None or split.lower() in SPLIT_NAMES,
            f"{where}: the split is {split!r}. Use train, val or test.",
        )
        row = Row(composed(cells["label"]), split and SPLIT_NAMES[split.lower()])
        earlier, earlier_line = listed.setdefault(user_path(cells["path"], file.parent), (row, line))
        require(earlier == row, f"{where}: line {earlier_line} has this image with another label or split.")
    paths = sorted(listed, key=lambda path: (listed[path][0].label, [composed(part) for part in path.parts]))
    return {path: listed[path][0] for path in paths}


def _check_labels(file: Path, classes: list[str], labels: set[str]) -> None:
    spellings: dict[str, str] = {}
    for label in sorted(labels):
        other = spellings.setdefault(" ".join(label.casefold().split()), label)
        require(
            other == label, f"{file} has the labels {other!r} and {label!r}. Make them equal, or more unlike."
        )
    strangers = sorted(labels - set(classes))
    require(not strangers, f"{file} has no training images of {listing(strangers)}.")


def _rows(file: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """The line number and the cells of each row below the header. Lines above the header are titles."""
    try:
        text = file.read_bytes().decode("utf-8-sig")
        for delimiter in ",;\t|":
            reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
            header = next((cells for cells in reader if {"path", "label"} <= _columns(cells).keys()), None)
            if header:
                break
        else:
            raise PacklightError(f"{file} has no header that names its columns. {_EXPECTED}")
        columns = _columns(header)
        for role, indices in columns.items():
            require(
                len(indices) == 1,
                f"{file}: {listing(header[i] for i in indices)} could each be the {role}. Rename one.",
            )
        for cells in reader:
            cells = [cell.strip() for cell in cells] + [""] * len(header)
            require(
                not any(cells[len(header) :]),
                f"{file}, line {reader.line_num}: more cells than the header has. "
                f"Quote text that holds {delimiter!r}.",
            )
            if any(cells):
                yield reader.line_num, {role: cells[index] for role, (index,) in columns.items()}
    except UnicodeDecodeError:
        raise PacklightError(f'{file} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    except csv.Error as error:
        raise PacklightError(f"{file} is not a CSV file: {error}.") from None


def _columns(header: list[str]) -> dict[str, list[int]]:
    """Each role's columns. One that is called `path` or `label` outright wins over the other names."""
    names = [re.sub(r"[\s_-]", "", cell.lower()) for cell in header]
    found = {
        role: [i for i, name in enumerate(names) if name in ((role,) if role in names else aliases)]
        for role, aliases in _COLUMN_NAMES.items()
    }
    return {role: indices for role, indices in found.items() if indices}

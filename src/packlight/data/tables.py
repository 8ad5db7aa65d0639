"""A task as a CSV file of paths and labels, as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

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


def read_table(file: Path) -> Source:
    """The classes and files that a CSV lists. Paths are relative to its folder, and row order is ignored."""
    require(file.is_file(), f"there is no CSV file {file}. {_EXPECTED}")
    listed: dict[Path, tuple[str, str, int]] = {}
    for line, row in _rows(file):
        where = f"{file}, line {line}"
        require(row["path"] and row["label"], f"{where}: the {'label' if row['path'] else 'path'} is empty.")
        split = SPLIT_NAMES.get(row.get("split", "train").lower(), "")
        require(split, f"{where}: the split is {row.get('split')!r}. Use train, val or test.")
        entry = composed(row["label"]), split
        *earlier, earlier_line = listed.setdefault(user_path(row["path"], file.parent), (*entry, line))
        require(
            tuple(earlier) == entry,
            f"{where}: line {earlier_line} has this image with another label or split.",
        )
    classes = sorted({label for label, split, _ in listed.values() if split == "train"})
    require(classes, f"{file} lists no training images.")
    _check_labels(file, classes, {label for label, _, _ in listed.values()})
    index, splits = {name: number for number, name in enumerate(classes)}, {}
    # The order of an image folder, so that the two forms of a task give the same network.
    paths = sorted(listed, key=lambda path: (index[listed[path][0]], [composed(part) for part in path.parts]))
    for split in {split for _, split, _ in listed.values()}:
        chosen = [path for path in paths if listed[path][1] == split]
        splits[split] = Samples.of_files(
            [str(path) for path in chosen], [index[listed[p][0]] for p in chosen]
        )
    return Source(classes, splits)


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

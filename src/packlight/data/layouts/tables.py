"""One table of labels: what it says of each image."""

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from packlight.data.layouts.columns import YES, YES_OR_NO, ColumnFinder, Columns, is_incidental
from packlight.data.layouts.label_text import (
    SEVERAL,
    SeveralLabels,
    class_name,
    combination,
    label_lists,
    spelled_list,
)
from packlight.data.layouts.locating import Locator, Wanted, beside, is_absolute, is_file
from packlight.data.layouts.names import means_unlabelled, split_in
from packlight.data.layouts.reading import Choices, ambiguous
from packlight.data.layouts.sheets import read_sheet
from packlight.data.layouts.unread import could_be_other_labels
from packlight.errors import PacklightError, listing, require
from packlight.images.listing import composed, has_image_suffix
from packlight.targets import TARGETS
from packlight.targets.protocol import LISTED

_NOT_LABELS = re.compile(r"submission|sample_?sub|predictions?|\bpreds?\b", re.IGNORECASE)
# They only look like the ids of images.
_COUNTERS = re.compile("epochs?|steps?|iter(ation)?s?", re.IGNORECASE)
_NO_GROUP = ("", "na", "n/a", "nan", "null", "none")


class Row(NamedTuple):
    """The label is None where it is missing, and the split where the table has none."""

    label: str | None
    split: str | None


def is_submission(file: Path) -> bool:
    return bool(_NOT_LABELS.search(file.stem))


class Table:
    """`hint` is the split that its name or its folder suggests."""

    def __init__(self, file: Path, choices: Choices, locator: Locator, hint: str | None) -> None:
        self.file, self.hint, self._choices, self._locator = file, hint, choices, locator
        self._header, rows, self._unit, self.embedded = read_sheet(file)
        self._lines = [line for line, _ in rows]
        self._cells = [[cells[number] for _, cells in rows] for number in range(len(self._header))]
        self._finder = ColumnFinder(file, self._header, self._cells, choices, self.embedded)
        self._texts = [locator.unescaped(file, text) for text in self._cells[self._finder.path]]
        self.notes: list[str] = []
        self._files_read: list[str | None] = []

    @cached_property
    def columns(self) -> Columns:
        return self._finder.all()

    @property
    def description(self) -> str:
        path, labels, split, _ = self.columns
        roles = {"path": [path], "label": labels, "split": [] if split is None else [split]}
        return ", ".join(
            f"{role} {listing((self._header[n] for n in own), 3)}" for role, own in roles.items() if own
        )

    @property
    def names_files(self) -> bool:
        return bool(self.embedded) or any(map(has_image_suffix, self._texts[:20]))

    def lists_images(self) -> bool:
        """Whether it is about the images that are being searched, as a list of classes or a log is not."""
        enough = min(len(self._texts), self._locator.scope().count) / 2
        return self._images is None or sum(map(bool, self._images)) >= max(enough, 1)

    @cached_property
    def _images(self) -> list[str | None] | None:
        """Each row's image, or None if the table names images, though not yet one by one."""
        try:
            return self._found([Wanted(text, None, self.hint) for text in self._texts])
        except PacklightError:
            return None

    def _classes_by_row(self, classes: Mapping[str, str | None]) -> list[Collection[str]]:
        if self._images is None:
            return [set(filter(None, classes.values()))] * len(self._texts)
        return [[name] if (name := classes.get(image or "")) else [] for image in self._images]

    def take_column_of(self, names: Collection[str], classes: Mapping[str, str | None]) -> bool:
        """If its images have no `classes` yet, take as its labels the one column that holds only `names`."""
        if self._choices.label_column or any(self._classes_by_row(classes)):
            return False
        fitting = [
            name
            for name, cells in zip(self._header, self._cells, strict=True)
            if any(cells) and {composed(cell) for cell in cells if cell} <= set(names)
        ]
        if len(fitting) == 1:
            choices = replace(self._choices, label_column=fitting[0])
            self.columns = replace(self._finder, choices=choices).all()
        return len(fitting) == 1

    def is_blank_for(self, classes: Mapping[str, str | None]) -> bool:
        """Whether it lists images that have `classes`, and has a column of labels without any label."""
        is_blank = len(self.columns.labels) == 1 and not any(self._cells[self.columns.labels[0]])
        return is_blank and any(self._classes_by_row(classes))

    def other_labels(self, classes: Mapping[str, str | None]) -> dict[str, str]:
        """Return the columns that could be other labels than `classes`, with some of their values."""
        if self._images and not any(image in classes for image in self._images if image):
            return {}
        if _COUNTERS.fullmatch(self._header[self._finder.path]):
            return {}
        others = [
            n for n in range(len(self._header)) if n not in (self._finder.path, self._finder.given_group)
        ]
        numbers = [n for n in others if all(map(str.isdecimal, self._cells[n]))]
        if self._finder.is_numbered and len(numbers) == 4:  # They are boxes.
            others = [n for n in others if n not in numbers]
        own = self._classes_by_row(classes)
        return {
            self._header[n]: listing(dict.fromkeys(self._cells[n]), 3)
            for n in others
            if not (is_incidental(self._header[n]) or all(map(split_in, self._cells[n])))
            and could_be_other_labels(self._cells[n], own)
        }

    def repeats_labels(self) -> bool:
        numbers = self.columns.labels
        return len(numbers) > 1 or len(set(self._cells[numbers[0]])) < len(self._lines)

    def rows(self) -> dict[str, Row]:
        """By image file. One that is missing keeps the path at which it was expected."""
        labels, splits = self._labels(), self._splits()
        wanted = list(map(Wanted, self._texts, labels, (split or self.hint for split in splits)))
        files, listed = self._files(wanted), dict[str, tuple[Row, int]]()
        self._files_read = files
        for line, file, label, split in zip(self._lines, files, labels, splits, strict=True):
            earlier, earlier_line = listed.setdefault(file, (Row(label, split), line)) if file else (None, 0)
            if (
                file and earlier and earlier.split == split and self._choices.kind.takes_lists
            ):  # A row a label.
                listed[file] = Row((earlier.label or "") + (label or "") or None, split), earlier_line
            elif earlier and earlier != (label, split):
                raise PacklightError(
                    f"{self._at(line)}: {self._unit} {earlier_line} has this image with another "
                    + ("split." if earlier.label == label else f"label. {SEVERAL}.")
                )
        if (repeats := sum(map(bool, files)) - len(listed)) and not self._choices.kind.takes_lists:
            self.notes.append(
                f"{repeats:,} row(s) of {self.file.name} repeat an earlier one, and count once."
            )
        return {file: row for file, (row, _) in listed.items()}

    @property
    def label_column(self) -> str | None:
        return self._header[self.columns.labels[0]] if len(self.columns.labels) == 1 else None

    @property
    def has_given_group(self) -> bool:
        return self._finder.given_group is not None

    def groups(self) -> dict[str, str]:
        """By image file, the group that a column gives it. Unless the user named that, read `rows` first."""
        if (number := self._group_number) is None:
            return {}
        cells = zip(self._files_read or self._images or [], self._cells[number], strict=False)
        return {file: composed(cell) for file, cell in cells if file and cell.lower() not in _NO_GROUP}

    @property
    def group_column(self) -> str:
        return self._header[self._group_number or 0]

    @property
    def _group_number(self) -> int | None:
        return self._finder.group([] if self.has_given_group else self.columns.labels)

    def _at(self, line: int) -> str:
        return f"{self.file}, {self._unit} {line}"

    def _labels(self) -> list[str | None]:
        numbers, takes_lists = self.columns.labels, self._choices.kind.takes_lists
        cells = self._cells[numbers[0]] if numbers else []
        if len(numbers) != 1 or (
            takes_lists and any(cells) and {cell.lower() for cell in cells} <= YES_OR_NO
        ):
            return [self._hot(numbers, row) for row in range(len(self._lines))]
        first_lines = dict(zip(reversed(cells), reversed(self._lines), strict=True))
        if takes_lists:
            names = label_lists(dict.fromkeys(cells), str(self.file))
        else:
            names = {cell: self._single(cell, first_lines[cell]) for cell in dict.fromkeys(cells)}
        labels = [names[cell] for cell in cells]
        if not (self._choices.label_column or self._choices.target):
            self._look_for_lists(Counter(filter(None, labels)))
        if missing := [cell for cell, name in names.items() if not name]:
            self.notes.append(
                f"{sum(not label for label in labels):,} row(s) of {self.file.name} have no label "
                f"({listing(missing)}), from {self._unit} {first_lines[missing[0]]} on."
            )
        return labels

    def _single(self, cell: str, line: int) -> str | None:
        if (listed := spelled_list(cell)) is not None and len(listed) > 1:
            self._found_several(f"{self._at(line)}: {cell} is a list of labels.")
        return class_name(cell if listed is None else "".join(listed), self._at(line))

    def _look_for_lists(self, counts: Counter[str]) -> None:
        """Cells such as `3,5` could be lists, and could be meant for another target."""
        if example := combination(set(counts)):
            rivals = [kind for kind in TARGETS.values() if kind.may_be_meant(counts, self.label_column)]
            kinds = [*rivals, *(kind for kind in TARGETS.values() if kind.takes_lists)]
            readings = {f"target: {kind.name}": kind.meaning for kind in kinds}
            raise ambiguous(f"{self.file}: {example!r} may be a list.", readings) if rivals else SeveralLabels

    def _found_several(self, cause: str) -> None:
        raise PacklightError(f"{cause} {SEVERAL}.") if self._choices.target else SeveralLabels

    def _hot(self, numbers: list[int], row: int) -> str | None:
        if odd := [n for n in numbers if self._cells[n][row].lower() not in YES_OR_NO]:
            raise PacklightError(
                f"{self._at(self._lines[row])}: {self._header[odd[0]]!r} is {self._cells[odd[0]][row]!r}, "
                "where a one-hot column has 0 or 1. If one column is the label, name it with `label_column`."
            )
        hot = [self._header[n] for n in numbers if self._cells[n][row].lower() in YES]
        if numbers and self._choices.kind.takes_lists:
            return None if any(map(means_unlabelled, hot)) else LISTED + LISTED.join(map(composed, hot))
        if len(hot) > 1:
            self._found_several(f"{self._at(self._lines[row])}: the image has the labels {listing(hot)}.")
        return hot[0] if hot and not means_unlabelled(hot[0]) else None

    def _splits(self) -> list[str | None]:
        if (number := self.columns.split) is None:
            return [None] * len(self._lines)
        splits = {cell: split_in(cell) for cell in set(self._cells[number])}
        flagged = split_in(re.sub("^is", "", self._header[number].lower()))  # As fastai's is_valid.
        if flagged and {cell.lower() for cell in splits} <= YES_OR_NO:
            other = "test" if flagged == "train" else "train"
            splits = {cell: flagged if cell.lower() in YES else other for cell in splits}
        for line, cell in zip(self._lines, self._cells[number], strict=True):
            if not splits[cell]:
                raise PacklightError(f"{self._at(line)}: the split is {cell!r}. Use train, val or test.")
        return [splits[cell] for cell in self._cells[number]]

    @cached_property
    def _direct(self) -> list[str | None]:
        paths = (beside(self.file, text) for text in self._texts)
        return [path if is_file(path) else None for path in paths]

    def _found(self, wanted: list[Wanted]) -> list[str | None]:
        direct = sum(map(bool, self._direct))
        if self._choices.images is None and 2 * direct >= len(wanted):
            return self._direct
        searched = self._locator.search(self.file, wanted)
        return searched if self._choices.images or sum(map(bool, searched)) > direct else self._direct

    def _files(self, wanted: list[Wanted]) -> list[str | None]:
        """None for a row whose image `images` leaves out."""
        found, files = self._found(wanted), list[str | None]()
        neighbour = self.file if found is self._direct else Path(next(filter(None, found), self.file))
        for line, row, file, direct in zip(self._lines, wanted, found, self._direct, strict=True):
            if not row.text:
                raise PacklightError(f"{self._at(line)}: the path is empty.")
            if not (file or direct) and is_absolute(row.text) and not Path(row.text).parent.is_dir():
                raise PacklightError(
                    f"{self._at(line)}: {row.text} is an absolute path or a URL from another computer, "
                    "and no image here ends as it does. Give the images' folder with `images`."
                )
            expected = None if file or direct or not row.label else beside(neighbour, row.text)
            if expected and os.path.exists(expected) and not is_file(expected):  # noqa: PTH110  See `is_file`.
                raise PacklightError(f"{self._at(line)}: {row.text} is a folder, a pipe or a device.")
            files.append(file or expected)
        require(
            any(found) or self.names_files or not wanted,
            f"no image is named like {listing(self._texts[:3])} in {self.file}. Give the images' folder with "
            "`images`, or their column with `path_column`.",
        )
        if found is not self._direct and any(found):
            row, file = next(pair for pair in zip(wanted, found, strict=True) if pair[1])
            cause = "has paths from another computer" if is_absolute(row.text) else "gives only partial paths"
            self.notes.append(
                f"{self.file.name} {cause}, so its images were found by name: "
                f"{row.text!r} is {self._locator.scope().relative(str(file))!r}."
            )
        return files

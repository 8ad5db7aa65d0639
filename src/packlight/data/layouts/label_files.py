"""The tables that lie beside a folder's images: which of them are labels, and what they say together."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from packlight.data.layouts.label_text import spellings
from packlight.data.layouts.locating import Locator
from packlight.data.layouts.names import PLAIN_SPLITS, split_in
from packlight.data.layouts.reading import Choices, ambiguous
from packlight.data.layouts.sheets import SPREADSHEETS, TABLE_SUFFIXES
from packlight.data.layouts.tables import Row, Table, is_submission
from packlight.data.layouts.tree import Folder
from packlight.errors import PacklightError, require

_MOST_IN_A_FOLDER = 20  # More of one kind are notes on single images, such as boxes or captions.
_NAMED_AS_LABELS = re.compile("label|ground.?truth|metadata|_classes", re.IGNORECASE)


class LabelFiles:
    """`sure` tables say that they hold labels. `unsure` ones list the images with something else."""

    def __init__(self, root: Folder, choices: Choices) -> None:
        self._root, self._choices, self._locator = root, choices, Locator(lambda: root)
        self.sure, self.unsure, self.notes = list[Table](), list[Table](), list[str]()
        if choices.table:
            file = Path(root.path, choices.table)
            require(file.is_file(), f"there is no table {file}.")
            self.sure.append(self._table(file))
        for file in () if choices.table else _candidates(root):
            try:
                self._consider(file)
            except PacklightError as error:
                if file.suffix.lower() in (".csv", ".tsv", ".jsonl", *SPREADSHEETS):
                    self.notes.append(f"{self._name(file)} is not read as labels: {error}")
                    if _NAMED_AS_LABELS.search(file.stem) and file.suffix.lower() not in SPREADSHEETS:
                        raise PacklightError(f"{error} To read the folders instead, set `layout`.") from None

    def _name(self, file: Path) -> str:
        return self._root.relative(str(file))

    def _table(self, file: Path) -> Table:
        return Table(
            file, self._choices, self._locator, split_in(*self._name(file.with_suffix("")).split("/"))
        )

    def _consider(self, file: Path) -> None:
        if not file.stat().st_size:
            return
        if is_submission(file):
            self.notes.append(f"{self._name(file)} is taken for a submission or predictions, not labels.")
            return
        table = self._table(file)
        if not table.lists_images():
            if table.names_files:
                self.notes.append(f"{self._name(file)} is not read as labels: it lists other images.")
            return
        try:
            columns = table.columns
        except PacklightError:  # That is raised again if the folders give no labels.
            self.unsure.append(table)
            return
        is_named = _NAMED_AS_LABELS.search(file.stem) and "metadata" not in file.stem.lower()
        if not columns.labels and not (table.hint or columns.split is not None):
            return
        if columns.labels and not table.names_files and not table.repeats_labels():
            return  # A list of the classes, whose numbers happen to be images' names too.
        (self.unsure if columns.is_guess and not is_named else self.sure).append(table)

    def rows(self, tables: list[Table], known: Collection[str]) -> dict[str, Row]:
        """What the tables say of each image, with the splits that their names or the images' folders give."""
        whole = [table for table in tables if table.file.stem.lower() != "trainval"]
        tables = whole if any(table.hint == "train" for table in whole) else tables  # It repeats two others.
        each = {table: self._with_splits(table) for table in tables}
        if not self._choices.wants_table:
            for table in [one for one in each if one.hint == "test" and _is_constant(each[one])]:
                self.notes.append(
                    f"{self._name(table.file)} gives every image one label, so it is a placeholder."
                )
                del each[table]
        labels = {row.label for own in each.values() for row in own.values() if row.label}
        names, merged = spellings(labels, known, self._root.path), dict[str, Row]()
        for table, own in each.items():
            self.notes += table.notes
            for file, row in own.items():
                new, old = Row(names.get(row.label or ""), row.split), merged.get(file, Row(None, None))
                if any(one and other and one != other for one, other in zip(new, old, strict=True)):
                    raise ambiguous(
                        f"the tables in {self._root.path} disagree about {self._root.relative(file)!r}.",
                        {f"table: {self._name(one.file)}": one.description for one in each},
                    )
                merged[file] = Row(new.label or old.label, new.split or old.split)
        return merged

    def _with_splits(self, table: Table) -> dict[str, Row]:
        rows = table.rows()
        if table.columns.split is not None:
            return rows
        splits = {
            file: table.hint
            or split_in(*(one for one in self._root.relative(file).split("/")[:-1] if one != row.label))
            for file, row in rows.items()
        }
        if self._choices.table and len(set(splits.values())) == 1:
            return rows
        return (
            {file: row._replace(split=splits[file]) for file, row in rows.items()}
            if all(splits.values())
            else rows
        )

    def description(self, tables: list[Table]) -> str:
        return "; ".join(f"{self._name(table.file)} ({table.description})" for table in tables[:4])


def _candidates(root: Folder) -> Iterator[Path]:
    for folder in root.walk():
        files = [Path(one) for one in folder.others if one.lower().endswith((*TABLE_SUFFIXES, *SPREADSHEETS))]
        for suffix in sorted({file.suffix for file in files}):
            own = [file for file in files if file.suffix == suffix]
            yield from (one for one in own if len(own) <= _MOST_IN_A_FOLDER or one.stem in PLAIN_SPLITS)


def _is_constant(rows: dict[str, Row]) -> bool:
    labels = {row.label for row in rows.values()}
    return len(rows) > 3 and len(labels) == 1 and None not in labels

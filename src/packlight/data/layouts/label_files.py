"""The tables that lie beside a folder's images: which of them are labels, and what they say together."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from packlight.data.layouts.columns import is_group
from packlight.data.layouts.label_text import spellings
from packlight.data.layouts.locating import Locator
from packlight.data.layouts.names import PLAIN_SPLITS, names_labels, names_no_labels, split_in
from packlight.data.layouts.reading import Choices, ambiguous
from packlight.data.layouts.sheets import SPREADSHEETS, TABLE_SUFFIXES
from packlight.data.layouts.tables import Row, Table, is_submission
from packlight.data.layouts.unread import Suspects
from packlight.errors import PacklightError, listing, require
from packlight.images.listing import Folder

_MOST_IN_A_FOLDER = 20  # More of one kind are notes on single images, such as boxes or captions.


class LabelFiles:
    """`sure` tables say that they hold labels. `unsure` ones list the images with something else."""

    def __init__(self, root: Folder, choices: Choices) -> None:
        self._root, self._choices, self._locator = root, choices, Locator(lambda: root)
        self.sure, self.unsure, self.notes = list[Table](), list[Table](), list[str]()
        self.with_groups: list[Table] = []  # Those that have the column which `group_column` names.
        self._errors, self._understood = dict[Path, str](), set[Path]()
        if choices.table:
            file = Path(root.path, choices.table)
            require(file.is_file(), f"there is no table {file}.")
            self.sure.append(self._table(file))
        for file in () if choices.table else _candidates(root):
            try:
                self._consider(file)
            except PacklightError as error:
                suffix, self._errors[file] = file.suffix.lower(), str(error)
                if suffix in (".csv", ".tsv", ".jsonl", ".parquet", *SPREADSHEETS):
                    self.notes.append(f"{self._name(file)} is not read as labels: {error}")
                    if suffix == ".parquet" or names_labels(file) or "metadata" in file.stem.lower():
                        raise PacklightError(f"{error} To read the folders instead, set `layout`.") from None
        self._refuse_several_data_sets()

    def _refuse_several_data_sets(self) -> None:
        """Refuse parquet files of one split in several folders, as a Hub data set's configurations are."""
        places = {(one.file.parent, one.hint) for one in (*self.sure, *self.unsure) if one.embedded}
        if len(places) > len({split for _, split in places}):
            raise ambiguous(
                f"{self._root.path} has parquet files with images in several folders.",
                {f"root: {folder}": "only those" for folder in sorted({folder for folder, _ in places})},
            )

    def _name(self, file: Path) -> str:
        return self._root.relative(str(file))

    def _table(self, file: Path) -> Table:
        hint = split_in(*self._name(file.with_suffix("")).split("/"))
        table = Table(file, self._choices, self._locator, hint)
        self.with_groups += [table] if table.has_given_group else []
        return table

    def _consider(self, file: Path) -> None:
        if not file.stat().st_size:
            return
        if is_submission(file):
            self.notes.append(f"{self._name(file)} is taken for a submission or predictions, not labels.")
            self._understood.add(file)
            return
        table = self._table(file)
        if not table.lists_images():
            if table.names_files:
                self.notes.append(f"{self._name(file)} is not read as labels: it lists other images.")
            return
        self._understood.add(file)
        try:
            columns = table.columns
        except PacklightError:  # That is raised again if the folders give no labels.
            self.unsure.append(table)
            return
        if not columns.labels and not (table.hint or columns.split is not None):
            # Text may have labels in any shape.
            if file.suffix.lower() not in (".parquet", *SPREADSHEETS) and not table.has_given_group:
                self._understood.remove(file)
            return
        if (
            columns.labels
            and not table.names_files
            and not table.repeats_labels()
            and self._choices.kind.competes
        ):
            return  # A list of the classes, whose numbers happen to be images' names too.
        (self.unsure if columns.is_guess and not names_labels(file) else self.sure).append(table)

    def adopt_tables_of(self, names: Collection[str], classes: Mapping[str, str | None]) -> None:
        """Be sure of the tables that give these class `names` to images that have no `classes`."""
        adopted = [table for table in self.unsure if table.take_column_of(names, classes)]
        self.sure += adopted
        self.unsure = [table for table in self.unsure if table not in adopted]

    def refuse_unread(self, read: list[Table], classes: Mapping[str, str | None], layout: str | None) -> None:
        """Refuse any file but those `read` that may hold other labels than `classes` for these images."""
        folders = {f"layout: {layout}": "the folders are the classes"} if layout else {}
        chosen = {f"table: {self._name(one.file)}": "only that table has labels" for one in read[:1]}
        for table in read:
            if table.is_blank_for(classes):
                cause = f"{self._name(table.file)} in {self._root.path} lists the images, and labels none."
                raise ambiguous(cause, folders)
        for table in self.unsure:
            is_exam = table.hint == "test" and not names_labels(table.file)  # Its images may have no labels.
            if table not in read and not is_exam and (columns := table.other_labels(classes)):
                raise ambiguous(
                    f"{self._name(table.file)} in {self._root.path} lists the images, and its "
                    f"{listing(columns, 3)} may be their labels.",
                    folders
                    | {f"label_column: {name}": f"such as {own}" for name, own in columns.items()}
                    | {f"group_column: {name}": "it has groups" for name in filter(is_group, columns)},
                )
        files = (Path(one) for folder in self._root.walk() for one in folder.others)
        unread = (file for file in files if file not in self._understood and file.is_file())
        for file in Suspects(self._root, classes).among(unread):
            cause = (
                f"{self._name(file)} in {self._root.path} names images, and may hold their labels, but it "
                f"is not read. {self._errors.get(file, 'Save them as CSV, with the columns path and label.')}"
            )
            raise ambiguous(cause, folders | chosen) if folders or chosen else PacklightError(cause)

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
        if not all(splits.values()) or (self._choices.table and len(set(splits.values())) == 1):
            return rows
        return {file: row._replace(split=splits[file]) for file, row in rows.items()}

    def description(self, tables: list[Table]) -> str:
        return "; ".join(f"{self._name(table.file)} ({table.description})" for table in tables[:4])


def _candidates(root: Folder) -> Iterator[Path]:
    for folder in root.walk():
        files = [Path(one) for one in folder.others if one.lower().endswith(TABLE_SUFFIXES)]
        for suffix in sorted({file.suffix for file in files}):
            own = [file for file in files if file.suffix == suffix]
            are_few = len(own) <= _MOST_IN_A_FOLDER or suffix == ".parquet"
            for file in own:
                if file.exists() and not file.is_file():  # Opening a pipe would block.
                    continue
                is_prose = names_no_labels(file) and suffix.lower() in (".txt", ".lst")
                if (are_few or file.stem in PLAIN_SPLITS or names_labels(file)) and not is_prose:
                    yield file


def _is_constant(rows: dict[str, Row]) -> bool:
    labels = {row.label for row in rows.values()}
    return len(rows) > 3 and len(labels) == 1 and None not in labels

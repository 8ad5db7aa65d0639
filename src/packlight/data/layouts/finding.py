"""The one reader: from a folder, a table or an archive to its labelled images."""

import os
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from packlight.data.layouts.archives import ARCHIVE_SUFFIXES, is_archive, unpacked
from packlight.data.layouts.folders import EXPECTED, FolderReader
from packlight.data.layouts.grouping import add_groups
from packlight.data.layouts.label_files import LabelFiles
from packlight.data.layouts.label_text import SeveralLabels, spellings
from packlight.data.layouts.locating import Locator, tidy
from packlight.data.layouts.names import is_generic, names_no_labels, split_in
from packlight.data.layouts.reading import Choices, Label, Reading, ambiguous
from packlight.data.layouts.sheets import TABLE_SUFFIXES
from packlight.data.layouts.tables import Row, Table, is_submission
from packlight.errors import PacklightError, listing, require
from packlight.files import user_path
from packlight.images.decoding import has_image_header
from packlight.images.listing import Folder, scan, visible_entries
from packlight.targets import TARGETS

_NEARLY_ALL = 0.9
_HARMLESS = (*TABLE_SUFFIXES, ".md", ".yaml", ".yml", ".py", ".ini", ".db", "")


def read_images(root: Path, choices: Choices, known: Collection[str] = ()) -> Reading:
    """Paths in the result are absolute. `known` are the classes of the task, if it is trained already."""
    try:
        return replace(_read(root, choices, known), target=choices.target)
    except SeveralLabels:
        several = next(name for name, kind in TARGETS.items() if kind.takes_lists)
        return read_images(root, replace(choices, target=several), known)


def _read(root: Path, choices: Choices, known: Collection[str]) -> Reading:
    require(root.exists(), f"there is no folder or table {root}. {EXPECTED}")
    if archive := root if is_archive(root) else _only_archive(root):
        root = unpacked(archive)
    if not root.is_dir():
        return _of_table(tidy(root), choices, known)
    whole = scan(tidy(root))
    folder = whole.only(choices.images) if choices.images else whole
    archives = [one for own in whole.walk() for one in own.others if one.lower().endswith(ARCHIVE_SUFFIXES)]
    if archives and not (folder.count or choices.table):
        readings = {f"root: {one}": "it is unpacked" for one in archives}
        raise ambiguous(f"{root} has archives, and no images.", readings)
    if choices.layout:
        reading = FolderReader(folder, choices.layout, known, choices.kind.bare_label).read()
        tables = LabelFiles(folder, choices).with_groups if choices.group_column else []
    else:
        reading, tables = _of_folder(folder, choices, known)
    add_groups(reading, tables, choices, tidy(root))
    if choices.images is None:
        _refuse_twins(reading)
    _account_for_the_rest(reading, folder)
    return reading


def _only_archive(root: Path) -> Path | None:
    """Return the archive in a folder that holds nothing else but a README or the like."""
    paths = map(Path, visible_entries(root) if root.is_dir() else [])
    found = [path for path in paths if not (names_no_labels(path) and path.is_file())]
    return found[0] if len(found) == 1 and is_archive(found[0]) else None


def _of_table(file: Path, choices: Choices, known: Collection[str]) -> Reading:
    require(file.is_file(), f"{file} is a pipe or a device. {EXPECTED}")
    require(not has_image_header(file), f"{file} is an image without a label. {EXPECTED}")
    require(
        not (choices.layout or choices.table), f"{file} is a table, so `layout` and `table` do not apply."
    )

    def scope() -> Folder:
        if choices.images and (named := user_path(choices.images, file.parent)).is_dir():
            return scan(tidy(named))
        near = scan(file.parent)
        near = scan(file.parent.parent) if not near.count and is_generic(file.parent.name) else near
        return near.only(choices.images) if choices.images else near

    table = Table(file, choices, Locator(scope), split_in(file.stem))
    require(table.columns.labels, f"{file} has no column of labels. {EXPECTED}")
    rows = table.rows()
    names = spellings({row.label for row in rows.values() if row.label}, known, str(file))
    labels = {path: Label(names[row.label], row.split) for path, row in rows.items() if row.label}
    is_sample = is_submission(file) and ("sample" in file.stem.lower() or len(set(names.values())) < 2)
    require(
        choices.label_column or not is_sample,
        f"{file} looks like a sample submission, not labels. If they are true, set `label_column`.",
    )
    unlabelled = [path for path in rows if path not in labels]
    reading = Reading(
        f"{file.name} ({table.description})", labels, table.notes, unlabelled, column=table.label_column
    )
    add_groups(reading, [table], choices, file.parent)
    return reading


def _of_folder(folder: Folder, choices: Choices, known: Collection[str]) -> tuple[Reading, list[Table]]:
    """And the tables that may have groups."""
    files, failure = LabelFiles(folder, choices), None
    reader = None
    try:
        reader = FolderReader(folder, None, known, choices.kind.bare_label)
        by_folder = reader.read()
    except PacklightError as error:
        by_folder, failure = Reading("", {}), error
    has_classes = len({label.name for label in by_folder.labels.values()}) > (0 if known else 1)
    layout = reader.layout if reader and has_classes else None
    classes = dict[str, str | None].fromkeys(folder.images())
    classes |= {path: label.name for path, label in by_folder.labels.items() if has_classes}
    files.adopt_tables_of({*filter(None, classes.values()), *known}, classes)
    sure = [table for table in files.sure if has_classes or table.columns.labels]  # Or it only lists a split.
    tables = sure or ([] if has_classes and not choices.wants_table else files.unsure)
    require(
        tables or not choices.wants_table,
        " ".join([f"no table in {folder.path} lists its images.", *files.notes]),
    )
    rows = files.rows(tables, known)
    if not choices.wants_table:
        embedded = [one for one in (*files.sure, *files.unsure) if one.embedded]
        if embedded and has_classes:
            raise ambiguous(
                f"{embedded[0].file} holds images, and so do the folders beside it.",
                {
                    f"layout: {layout}": "the folders are the task",
                    "label_column: NAME": "the parquet files are",
                },
            )
        unlisted = {path: name for path, name in classes.items() if path not in rows or not rows[path].label}
        if unlisted:
            files.refuse_unread(tables, unlisted, layout)
    by_table = _with_folders(rows, by_folder, choices.wants_table) if has_classes else _labelled(rows)
    if by_table and by_table != by_folder.labels:
        touched = {by_folder.labels[path] for path in rows if path in by_folder.labels}
        beside = [path for path, label in by_folder.labels.items() if label in touched]
        listed = sum(path in rows or path in by_table for path in beside)
        if has_classes and listed < _NEARLY_ALL * len(beside) and not choices.wants_table:
            raise ambiguous(
                f"the labels in {files.description(tables)} differ from the folders, and cover only "
                "some images.",
                {f"layout: {layout}": "the folders are right"}
                | {f"table: {folder.relative(str(one.file))}": "the table is right" for one in tables},
            )
        column = next(filter(None, (table.label_column for table in tables)), None)
        return Reading(
            files.description(tables), by_table, files.notes, column=column
        ), files.with_groups or tables
    if failure:
        raise PacklightError("\n".join([str(failure), *files.notes]))
    by_folder.notes += files.notes
    return by_folder, files.with_groups or tables


def _labelled(rows: dict[str, Row]) -> dict[str, Label]:
    """Where some images have a split and no other is for training, the rest are."""
    splits = {row.split for row in rows.values() if row.label}
    usual = "train" if len(splits) > 1 and "train" not in splits else None
    return {
        path: Label(row.label, row.split or usual)
        for path, row in rows.items()
        if row.label and (row.split or usual or len(splits) == 1)
    }


def _with_folders(rows: dict[str, Row], folders: Reading, is_chosen: bool) -> dict[str, Label]:
    """Tables win over folders. Those that repeat or number the folders' classes only add to them."""
    pairs = {
        (row.label, folders.labels[path].name)
        for path, row in rows.items()
        if row.label and path in folders.labels
    }
    names, in_folders = dict(pairs), folders.splits
    has_splits = None not in in_folders
    agree = len(pairs) == len(names) == len(set(names.values())) and all(
        label.isdecimal() or label.casefold() == name.casefold() for label, name in pairs
    )
    is_list = not any(row.label for row in rows.values())
    if not is_list and (is_chosen or not agree or not (pairs or has_splits)):
        return _with_other_splits(_labelled(rows), folders.labels)
    renamed = {path: Row(names.get(row.label or "", row.label), row.split) for path, row in rows.items()}
    renamed |= {path: Row(one.name, rows[path].split) for path, one in folders.labels.items() if path in rows}
    splits = {row.split for row in renamed.values() if row.label}
    if splits - {None, "train"} and not has_splits:
        unlisted = {path: Row(one.name, None) for path, one in folders.labels.items()}
        return _labelled(renamed if "train" in splits else unlisted | renamed)
    # A table may set aside some of the training folder, or label a split that has no class folders.
    more = {path: Label(name, split) for path, (name, split) in renamed.items() if name and split}
    set_aside = {path: one for path, one in more.items() if one.split not in in_folders}
    return more | folders.labels | set_aside if has_splits else folders.labels


def _with_other_splits(by_table: dict[str, Label], by_folder: dict[str, Label]) -> dict[str, Label]:
    """Add the class folders of the splits that the tables leave out, if both have the same classes."""
    covered = {label.split for label in by_table.values()}
    others = {
        path: label
        for path, label in by_folder.items()
        if label.split not in (None, *covered) and path not in by_table
    }
    ours, theirs = ({label.name for label in own.values()} for own in (by_table, others))
    fits = None not in covered and (theirs <= ours if "train" in covered else ours <= theirs)
    return by_table | others if fits else by_table


def _account_for_the_rest(reading: Reading, folder: Folder) -> None:
    """Count and name every image that has no label, and every other file among those that have."""
    reading.left_out = [path for path in folder.images() if path not in reading.labels]
    if reading.left_out:
        shown = listing(map(folder.relative, reading.left_out), 3)
        reading.notes.append(
            f"{len(reading.left_out):,} image(s) have no label or split, and are left out: {shown}."
        )
    used = [own for own in folder.walk() if any(path in reading.labels for path in own.own)]
    if others := [path for own in used for path in own.others if Path(path).suffix.lower() not in _HARMLESS]:
        shown = listing(map(folder.relative, others), 3)
        reading.notes.append(
            f"{len(others):,} file(s) among the images are in no format that can be read: {shown}."
        )


def _refuse_twins(reading: Reading) -> None:
    """Refuse images that nearly all come in two formats, as images and their masks do."""
    named = [os.path.splitext(path) for path in reading.labels]  # noqa: PTH122  A Path is slow to make.
    stems = Counter(stem for stem, _ in named)
    twins = [suffix for stem, suffix in named if stems[stem] > 1]
    if len(twins) > _NEARLY_ALL * len(named):
        raise ambiguous(
            f"{len(twins):,} images differ from another only in their extension, as masks or copies would.",
            {f"images: '*{suffix}'": "only those" for suffix in sorted(set(twins))} | {"images: '*'": "all"},
        )

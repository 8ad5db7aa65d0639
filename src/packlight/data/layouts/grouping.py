"""The groups that a user's table or paths name."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from packlight.data.layouts.reading import Choices, Reading
from packlight.data.layouts.tables import Table
from packlight.errors import listing, require


def add_groups(reading: Reading, tables: Sequence[Table], choices: Choices, root: Path) -> None:
    """Give the reading the groups of its images, and a note on where they come from."""
    if choices.group_pattern:
        groups, source = _by_pattern(choices.group_pattern, root, reading.labels), "group_pattern"
    else:
        found = {table: own for table in tables if (own := table.groups())}
        groups = {
            file: name for own in found.values() for file, name in own.items() if file in reading.labels
        }
        require(
            groups or not choices.group_column,
            f"no table in {root} gives the images a group in a column {choices.group_column!r}.",
        )
        if not groups:
            return
        source = f"the column {next(iter(found)).group_column!r}"
    pairs = {(choices.kind.competes and reading.labels[file].name, own) for file, own in groups.items()}
    by_class = Counter(label for label, _ in pairs)
    if not choices.grouping and 2 * sum(count > 1 for count in by_class.values()) <= len(by_class):
        reading.notes.append(f"Most classes have one value in {source}, so it is not taken for groups.")
        return
    reading.groups = groups
    reading.notes.append(
        f"{len(set(groups.values())):,} group(s) by {source} each stay on one side of a hold-out."
    )


def _by_pattern(pattern: str, root: Path, files: Iterable[str]) -> dict[str, str]:
    """By file, what the pattern's first brackets match in its path within `root`."""
    search, inside = re.compile(pattern).search, f"{root}{os.sep}"
    paths = {file: file.removeprefix(inside).replace(os.sep, "/") for file in files}
    groups = {file: found[1] for file, path in paths.items() if (found := search(path)) and found[1]}
    missed = [path for file, path in paths.items() if file not in groups]
    require(
        not missed,
        f"group_pattern {pattern!r} finds no group for {len(missed):,} image(s): {listing(missed, 3)}.",
    )
    return groups

"""Which columns of a table hold the path, the label and the split."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from packlight.data.layouts.names import split_in
from packlight.data.layouts.reading import Choices, ambiguous
from packlight.errors import listing, require
from packlight.images.listing import has_image_suffix

# For each role, its names from the surest to the least sure.
_NAMES = {
    "path": (
        "path",
        "filepath|imagepath|file|filename|image",
        "(image|img|file|photo|picture|f|rel|relative|full)?(path|filename|file|name|url)s?(?<!^name)(?<!^names)"
        "|images|imgs?|photo|picture",
    ),
    "id": ("(image|img|file|photo)(ids?|index)|idcode", "ids?", "names?"),
    "label": (
        "label",
        "class|classname|category",
        "labels|classes|categories|(label|class|category)(names?|labels?)|target|choice",
        "(true|actual|correct|gt|groundtruth|image)(label|class|category)",
        "species|diagnosis|dx|tags?|annotation|groundtruth|y",
        "(label|class|category|target)(id|index|idx|number)",
    ),
    "split": ("split", "is(valid|val|validation|train|training|trainingimage|test)"),
    "group": tuple(
        f"({own})(id|name|number|no)?"
        for own in ("patient|subject|participant", "group", "video|sequence|clip")
    ),
    "box": ("xmin|x1|bbox",),
    "maybe split": ("(data)?(set|subset|split)s?|partition|usage|phase|stage|mode",),
    "incidental": (
        "(image|img|file|original)?(width|height|[wh]|size|bytes|length|channels|depth|dpi|format|ext|extension"
        "|mime(type)?|(source)?urls?|md5|sha[0-9]*|hash|checksum)|[xy](min|max|[012])|bbox|(author|photographer"
        "|licen[cs]e|copyright|credit|attribution|annotator|date|time|created|updated|modified).*",
    ),
}
_DECIMALS = ["", *(point + "0" * places for point in ".," for places in range(1, 19))]
_ENDINGS = [decimals + exponent for decimals in _DECIMALS for exponent in ("", "e+00")]
YES = {"true", "yes", *("1" + ending for ending in _ENDINGS)}
NO = {"false", "no", "", *("0" + ending for ending in _ENDINGS)}
YES_OR_NO = YES | NO
_MOST_SPLITS = 6
_MOSTLY = 0.8  # A one-hot column with a few other values is still one, and those are then refused by line.


class Columns(NamedTuple):
    """Column numbers. `labels` are none in a list of paths, and several where each is a class (one-hot)."""

    path: int
    labels: list[int]
    split: int | None
    is_guess: bool  # Whether the label's column is merely the one that was left.


def is_header(cells: Sequence[str]) -> bool:
    """Whether they name a path and a label."""
    return bool((_named(cells, "path") or _named(cells, "id")) and _named(cells, "label"))


def is_known(cell: str) -> bool:
    return any(_named([cell], role) for role in _NAMES if role not in ("incidental", "group"))


def is_incidental(name: str) -> bool:
    """Whether a column of this name tells of the file, as its size or its author, and is never the label."""
    return bool(_named([name], "incidental"))


def is_group(name: str) -> bool:
    return bool(_named([name], "group"))


def _named(header: Sequence[str], role: str) -> list[int]:
    names = [re.sub(r"[\s_.-]", "", cell.lower()) for cell in header]
    tiers = ([n for n, name in enumerate(names) if re.fullmatch(tier, name)] for tier in _NAMES[role])
    return next(filter(None, tiers), [])


@dataclass(frozen=True)
class ColumnFinder:
    """Finds the role of each column from its name, its values and the user's choices."""

    file: Path
    header: list[str]
    cells: Sequence[Sequence[str]]  # Each column's values.
    choices: Choices
    embedded: Sequence[int]  # The columns that held the images themselves.

    @cached_property
    def path(self) -> int:
        files = [n for n, own in enumerate(self.cells) if own and all(map(has_image_suffix, own[:20]))]
        first = [n for n, name in enumerate(self.header) if name][:1]
        surest = self.embedded or _named(self.header, "path") or files or _named(self.header, "id") or first
        found = self._one("path", surest)
        require(found is not None, f"{self.file} has no columns.")
        return found or 0

    def all(self) -> Columns:
        path, named = self.path, self._one("label", _named(self.header, "label"))
        values = list(map(set, self.cells))
        rest = [n for n, name in enumerate(self.header) if name and n not in (path, named, self.given_group)]
        by_values = [
            n
            for n in rest
            if (n in _named(self.header, "maybe split") and any(map(split_in, values[n])))
            or (1 < len(values[n]) <= _MOST_SPLITS and all(map(split_in, values[n])))
        ]
        split = self._one("split", _named(self.header, "split") or by_values)
        rest = [n for n in rest if n != split and any(values[n])]
        if named is not None or not rest:
            return Columns(path, [] if named is None else [named], split, False)
        require(
            not _named(self.header, "box"),
            f"{self.file} lists boxes within images. packlight gives one label to a whole image.",
        )
        if not self.choices.kind.labels_repeat:
            varying = [n for n in rest if len(values[n]) > 1]
            return Columns(path, [self._one("label", varying or rest) or 0], split, True)
        binary = [n for n in rest if fmean(value.lower() in YES_OR_NO for value in self.cells[n]) > _MOSTLY]
        if len(binary) > 1 and not self.is_numbered:
            return Columns(path, binary, split, False)
        repeating = [n for n in rest if len(values[n]) < len(self.cells[n])] or rest
        label = self._one("label", [n for n in repeating if len(values[n]) > 1] or repeating)
        is_list = (
            self.is_numbered
            and any(map(has_image_suffix, self.cells[path][:1]))
            and len(values[label or 0]) < len(self.cells[path])  # Or they are hashes or captions.
        )
        return Columns(path, [label or 0], split, not is_list)

    @property
    def given_group(self) -> int | None:
        """The column that `group_column` names, if this table has it."""
        wanted = (self.choices.group_column or "").strip().casefold()
        return next((n for n, name in enumerate(self.header) if wanted and name.casefold() == wanted), None)

    def group(self, labels: Sequence[int]) -> int | None:
        """That column, or else one that is named like a group and is none of the `labels`."""
        if self.choices.grouping:
            return self.given_group
        return next((n for n in _named(self.header, "group") if n not in labels), None)

    @property
    def is_numbered(self) -> bool:
        return self.header == [str(number + 1) for number in range(len(self.header))]

    def _one(self, role: str, candidates: Sequence[int]) -> int | None:
        if (given := getattr(self.choices, f"{role}_column")) is not None:
            wanted = given.strip().casefold()
            candidates = [n for n, name in enumerate(self.header) if name.casefold() == wanted]
            require(candidates, f"{self.file} has no column {given!r}. It has {listing(self.header, 30)}.")
        if len(candidates) > 1:
            examples = {self.header[n]: listing(dict.fromkeys(self.cells[n]), 3) for n in candidates}
            raise ambiguous(
                f"{self.file}: {listing(examples)} could each be the {role}.",
                {f"{role}_column: {name}": f"such as {own}" for name, own in examples.items()},
            )
        return candidates[0] if candidates else None

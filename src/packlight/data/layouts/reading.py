"""What the user may say of a data set, and what the reader makes of it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from packlight.errors import PacklightError, listing, require
from packlight.images.listing import path_order
from packlight.targets import Target, target_named

Layout = Literal["classes", "splits", "splits_in_classes", "inner_classes", "file_names"]
GROUPING = ("group_column", "group_pattern")


@dataclass(frozen=True)
class Choices:
    """The settings that choose between readings. `TaskSpec` describes them."""

    layout: Layout | None = None
    images: str | None = None
    table: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    group_pattern: str | None = None
    target: str | None = None

    def __post_init__(self) -> None:
        target_named(self.target)
        known = get_args(Layout)
        require(
            self.layout in (None, *known), f"there is no layout {self.layout!r}. Choose {listing(known)}."
        )
        require(
            not (self.layout and self.wants_table),
            "`layout` takes the labels from folders or file names, so leave out the settings for a table.",
        )
        require(
            not (self.group_column and self.group_pattern), "give group_column or group_pattern, not both."
        )
        if self.group_pattern is not None:
            _check_pattern(self.group_pattern)

    @classmethod
    def of(cls, settings: object) -> "Choices":
        return cls(**{name: getattr(settings, name, None) for name in cls.__dataclass_fields__})

    @property
    def kind(self) -> type[Target]:
        return target_named(self.target)

    @property
    def grouping(self) -> dict[str, str]:
        """Those that name the groups."""
        return {name: own for name in GROUPING if (own := getattr(self, name))}

    @property
    def wants_table(self) -> bool:
        return any((self.table, self.path_column, self.label_column, self.split_column))


def _check_pattern(pattern: str) -> None:
    try:
        found = re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise PacklightError(f"group_pattern {pattern!r} is no regular expression: {error}.") from None
    require(
        found.groups,
        f"group_pattern needs brackets around the group's name, like '/(\\w+)-', not {pattern!r}.",
    )


class Label(NamedTuple):
    """The class of an image, and its split if the data set has splits."""

    name: str
    split: str | None = None


@dataclass
class Reading:
    """`layout` says in words where the labels came from."""

    layout: str
    labels: dict[str, Label]  # By image file.
    notes: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # The images that have no label.
    empty: list[str] = field(default_factory=list)  # Folders of training classes that have no images.
    groups: dict[str, str] = field(default_factory=dict)  # By image file.
    column: str | None = None  # A table's name for the labels.
    target: str | None = None  # If the user or the labels have chosen one.

    @property
    def splits(self) -> set[str | None]:
        return {label.split for label in self.labels.values()}

    def by_class(self, split: str | None) -> dict[str, list[str]]:
        """A split's files, in an order that is the same for every layout and on every system."""
        files: dict[str, list[str]] = {}
        for path, label in self.labels.items():
            if label.split == split:
                files.setdefault(label.name, []).append(path)
        return {name: sorted(files[name], key=path_order) for name in sorted(files)}


def ambiguous(cause: str, readings: Mapping[str, str]) -> PacklightError:
    """A refusal that gives the setting for each reading."""
    lines = [f"\n  {setting}    {meaning}" for setting, meaning in list(readings.items())[:12]]
    return PacklightError(
        f"{cause} Choose with one of these settings of the task, or its flag:{''.join(lines)}"
    )

"""Makes a later list of tasks, overrides, teachers or pairs replace an earlier one, and drops empty sections.

jsonargparse merges two lists of one length entry by entry, so a new task would silently keep the `classes`
or the `per_class` of the one that stood in its place.
"""

import copy
from dataclasses import MISSING, fields
from typing import Any

from jsonargparse import _typehints

from packlight.cli.configs import with_json_changed
from packlight.data.tasks import TaskSpec
from packlight.distill.distiller import Pair
from packlight.training.distillation import DistillationSettings
from packlight.training.recipe import Override

ENTRIES = {"tasks": TaskSpec, "overrides": Override, "teachers": DistillationSettings, "pairs": Pair}
_LONG = 16
_SECTIONS = ("config", "c", "data", "model", "init_args")


def parse_long_lists_quickly() -> None:
    """For each entry of a list, jsonargparse copies a dict that holds the whole list, and only reads that.

    A thousand tasks would take minutes to parse.
    """

    def deepcopy(value: Any) -> Any:
        held = value.values() if isinstance(value, dict) and "prev_val" in value else ()
        return copy.deepcopy(
            value, {id(one): one for one in held if isinstance(one, list) and len(one) > _LONG}
        )

    _typehints.deepcopy = deepcopy  # type: ignore[assignment]


def with_whole_entries(args: list[str]) -> list[str]:
    """Arguments whose values are JSON, with every default written out in each entry of those lists."""
    return with_json_changed(args, _whole)


def _whole(name: str, value: Any) -> Any:
    key = name.rpartition(".")[2]
    if key in _SECTIONS and isinstance(value, dict):
        # A section whose lines are all commented out is null, and sets nothing.
        given = {inner: part for inner, part in value.items() if part is not None or inner not in _SECTIONS}
        return {inner: _whole(inner, part) for inner, part in given.items()}
    if key in ENTRIES and isinstance(value, list):
        return [_whole_entry(ENTRIES[key], entry) for entry in value]
    return value


def _whole_entry(kind: type, entry: Any) -> Any:
    """An entry without a required key cannot stand alone, and is left to amend the earlier one."""
    defaults = {field.name: field.default for field in fields(kind)}
    if not isinstance(entry, dict) or any(value is MISSING for value in (defaults | entry).values()):
        return entry
    return {key: _whole(key, value) for key, value in (defaults | entry).items()}

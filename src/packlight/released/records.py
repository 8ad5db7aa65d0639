"""A task's record, made as in release 0.1."""

from typing import Any

from packlight.networks.classifier import Preprocess
from packlight.networks.state import State
from packlight.pack.records import TaskRecord


def PackedTask(
    name: str,
    classes: list[str],
    preprocess: Preprocess,
    head: State,
    state: State | None = None,
    seal: str = "",
    results: dict[str, Any] | None = None,
    masks: State | None = None,
) -> TaskRecord:
    parts = {"state": state or {}, "mask": masks or {}}
    return TaskRecord(name, classes, preprocess, head, parts, seal, results or {})

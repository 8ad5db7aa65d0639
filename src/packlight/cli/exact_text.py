"""The few names and paths that jsonargparse or the file system would misread: mended, or refused."""

import os
from contextlib import suppress
from typing import Any

from packlight.cli.configs import with_json_changed
from packlight.errors import PacklightError, require

_PATHS = ("root", "default_root_dir", "pack", "teacher")
_OPTIONAL_NAMES = ("task", "teacher_task")
_OURS = ("config", "c", "trainer", "data", "tasks", "model", "init_args", "overrides", "teachers")


def with_exact_text(args: list[str]) -> list[str]:
    """Arguments whose values are JSON, in a form that jsonargparse reads as it is meant."""
    return with_json_changed(args, lambda flag, value: _exact(flag.rstrip("+").rpartition(".")[2], value))


def _exact(key: str, value: Any) -> Any:
    if key in _OURS and isinstance(value, dict):
        return {inner: _exact(inner.rpartition(".")[2], part) for inner, part in value.items()}
    if key in _OURS and isinstance(value, list):
        return [_exact(key, entry) for entry in value]
    if not isinstance(value, str):
        return value
    # Where a setting may be empty, jsonargparse takes even a quoted null for that.
    require(
        key not in _OPTIONAL_NAMES or value.strip() != "null",
        f"`{key}: {value!r}` cannot be told from an empty setting. Give that task another name.",
    )
    if key in _PATHS:
        _check_path(key, value)
        return f"./{value}" if value.strip() == "null" else value
    return [value] if key in ("order", "update") and not value.startswith("[") else value


def _check_path(key: str, text: str) -> None:
    with suppress(UnicodeError):
        if b"\0" not in os.fsencode(text):
            return
    raise PacklightError(f"{key} is {text!r}, which no file can be called.")

"""A module's arguments as the user gave them. Only the functions that resolve settings read them."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import asdict, is_dataclass
from os import PathLike, fspath
from types import SimpleNamespace
from typing import Any

from packlight.errors import refuse_empty


class Arguments(SimpleNamespace):
    """Each argument as an attribute. `spelled_out` names those that differ from their defaults."""

    spelled_out: frozenset[str] = frozenset()

    def add(self, constructor: Callable[..., None], values: Mapping[str, Any]) -> None:
        """Take a constructor's keyword arguments from its `locals()`."""
        refuse_empty("model", constructor, values)
        for name, parameter in inspect.signature(constructor).parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY:
                setattr(self, name, values[name])
                self.spelled_out -= {name}
                if values[name] not in (parameter.default, [], {}):
                    self.spelled_out |= {name}

    def picked(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}


def plain_values(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those arguments that a checkpoint can hold and still load with `weights_only=True`."""
    kept = {}
    for name, value in arguments.items():
        try:
            kept[name] = _plain(value)
        except TypeError:  # An object of the user's, who gives it to load_from_checkpoint again.
            continue
    return kept


def _plain(value: Any) -> Any:
    if is_dataclass(value) and type(value).__module__.startswith("packlight."):
        value = asdict(value)  # type: ignore[arg-type]
    if isinstance(value, dict):
        return {_plain(key): _plain(inner) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if type(value) in (type(None), bool, int, float, str):
        return value
    if isinstance(value, PathLike):
        return fspath(value)
    raise TypeError(type(value))

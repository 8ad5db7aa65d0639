"""Checks a setting against its annotation, and gives the plain form in which a config keeps it.

jsonargparse checks single values. It gets no text, which it would read as YAML, and no list, for which it
takes quadratic time.
"""

import inspect
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np
from jsonargparse import ArgumentError, ArgumentParser, set_loader

from packlight.data.tasks import TaskSpec, as_spec
from packlight.errors import PacklightError, nearest, require
from packlight.yaml_text import OversizedYamlError, parse_yaml

_OBJECT = "<Python object"  # How a config starts the value that it cannot hold.
_SPLITS = ("train", "val", "test")
_TAKE_OBJECTS = ("backbone", "teacher", "augment", *_SPLITS)
_PATHS = ("root", "default_root_dir", "ckpt_path", "pack", "teacher", "unlabelled")
_NOISE = (
    *("Does not validate", "Subtypes:", "Errors:", "Given value", "Expected a path but"),
    *("Expected a <class 'NoneType'>", 'Parser key "value"'),
)
_hints = cache(get_type_hints)


def _load(text: str) -> Any:
    try:
        value = parse_yaml(text, "a setting")
    except OversizedYamlError:
        raise
    except PacklightError:
        return text
    return text if value is None else value  # ~ and #1 are names.


set_loader("packlight", _load)  # A mode of our own, which other programs' parsers never see.

PARSER_OPTIONS: dict[str, Any] = {"exit_on_error": False, "parser_mode": "packlight"}


def new_parser(**options: Any) -> ArgumentParser:
    return ArgumentParser(**PARSER_OPTIONS, **options)


@contextmanager
def clear_errors(prefix: str = "") -> Iterator[None]:
    """Give jsonargparse's message on one line, without its account of each alternative of a type."""
    try:
        yield
    except ArgumentError as error:
        lines = [line.strip().removeprefix("- ")[:300] for line in str(error).splitlines()]
        text = " ".join(dict.fromkeys(line for line in lines if line and not line.startswith(_NOISE)))
        text = re.sub(r"Problem with given class_path '([^']*)'|Parser key \"([^\"]*)\"", r"\1\2", text)
        text = re.sub(r"<class '([^']*)'>|typing\.", r"\1", text)
        raise PacklightError(f"{prefix}{text}\n`packlight fit --help` lists the settings.") from None


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def item_type(annotation: Any) -> Any:
    """The type of the entries, if the annotation allows a list, and else None."""
    return next((get_args(kind)[0] for kind in _alternatives(annotation) if get_origin(kind) is list), None)


def checked(name: str, value: Any, annotation: Any) -> Any:
    """The value as a constructor takes it. Where no text is expected, text is read as YAML."""
    key = name.rpartition(".")[2]
    kinds, item = _alternatives(annotation), item_type(annotation)
    is_text = str in kinds and {*kinds} <= {str, NoneType}
    entry = next((kind for kind in kinds if is_dataclass(kind)), None)
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and item):
        value = value.tolist()
    if is_text and (isinstance(value, os.PathLike) or type(value) in (int, float)):
        value = str(value)
    if isinstance(value, str):
        if str in kinds or value.startswith(_OBJECT):
            return _path(key, value) if key in _PATHS else value
        takes_names = item is str or get_origin(item) is Literal
        if takes_names and value and not value.lstrip().startswith(("[", "- ")):
            return checked(name, [value], annotation)
        if item or entry:
            value = parse_yaml(value, name, key)
    if value is None or type(value) in kinds:
        return value
    if item and isinstance(value, list | tuple | range):
        require(all(one is not None for one in value), f"{name} has an empty entry.")
        return [checked(name, one, item) for one in value]
    if entry and is_dataclass(value):
        return value
    if entry:
        return _entry(name, value, entry)
    if key in _TAKE_OBJECTS and has_object(plain(value)):
        return value
    with clear_errors(f"{name} is {value!r:.100}. "):
        parser = _parser_of(annotation)
        return parser.instantiate(parser.parse_object({"value": plain(value, keeps_objects=True)})).value


@cache
def _parser_of(annotation: Any) -> ArgumentParser:
    parser = new_parser()
    parser.add_argument("--value", type=annotation)
    return parser


def _path(key: str, text: str) -> str:
    with suppress(UnicodeError):
        if b"\0" not in os.fsencode(text):
            return text
    raise PacklightError(f"{key} is {text!r}, which no file can be called.")


def _entry(name: str, value: Any, kind: Any) -> Any:
    """An entry of a list such as `data.tasks`. From Python, a task may bring its splits as objects."""
    hints, entry = _hints(kind), {}
    require(isinstance(value, Mapping), f"an entry of {name} is like {{{next(iter(hints))}: ...}}.")
    for key, given in value.items():
        if key in hints:
            entry[key] = checked(f"{name}.{key}", given, hints[key])
        elif kind is TaskSpec and key in _SPLITS and (not isinstance(given, str) or has_object(given)):
            entry[key] = given
        else:
            raise PacklightError(f"an entry of {name} has no setting {key!r}. {nearest(str(key), hints)}")
    for field in fields(kind):
        has_default = field.default is not MISSING or field.default_factory is not MISSING
        require(has_default or field.name in entry, f"an entry of {name} lacks its `{field.name}`.")
    return as_spec(entry) if kind is TaskSpec else kind(**entry)


def plain(value: Any, keeps_objects: bool = False) -> Any:
    """The value as a config holds it. Of a Python object, only the name of its type is left."""
    if is_dataclass(value) and type(value).__module__.startswith("packlight."):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
        value |= {split: _mark(value[split]) for split in _SPLITS if value.get(split) is not None}
    if isinstance(value, os.PathLike | np.generic):
        value = value.item() if isinstance(value, np.generic) else os.fspath(value)
    if type(value) is dict:
        return {key: plain(part, keeps_objects) for key, part in value.items()}
    if type(value) in (list, tuple):
        return [plain(part, keeps_objects) for part in value]
    return value if keeps_objects or type(value) in (NoneType, bool, int, float, str) else _mark(value)


def _mark(value: Any) -> str:
    return f"{_OBJECT} {type(value).__name__}>"


def has_object(value: Any) -> bool:
    """Whether a value has the mark that `plain` leaves of a Python object."""
    value = vars(value) if is_dataclass(value) else value
    if isinstance(value, dict | list):
        return any(map(has_object, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value.startswith(_OBJECT)


@cache
def parameters_of(kind: type) -> dict[str, tuple[Any, Any]]:
    """The annotation and the default of each keyword of a class, also of those that it passes on."""
    parser, declared = new_parser(), dict[str, tuple[Any, Any]]()
    names = [name.partition(".")[0] for name in parser.add_class_arguments(kind, fail_untyped=False)]
    for base in reversed(kind.__mro__):
        if inspect.isfunction(init := vars(base).get("__init__")):
            hints = {}
            with suppress(NameError):  # A name that only type checkers import.
                hints = get_type_hints(init)
            declared |= {
                name: (hints.get(name, Any), one.default)
                for name, one in inspect.signature(init).parameters.items()
            }
    return {name: declared.get(name) or (Any, parser.get_default(name)) for name in names}

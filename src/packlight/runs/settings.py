"""A run's settings as they are given: by config files, flags or keywords, of which the later one wins."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from packlight.errors import nearest, require
from packlight.files import user_path
from packlight.yaml_text import parse_yaml

# A name as a flag has it, such as `model.lr`, `data` or `config`, with its value or the value's YAML text.
Setting = tuple[str, Any]

FOLDER = "trainer.default_root_dir"
_SECTIONS = ("model", "data", "trainer")
_WITHIN_MODEL = ("init_args", "dict_kwargs")
_PACKAGE = Path(__file__).parent.parent


def shipped_configs() -> dict[str, Path]:
    """The configs that come with packlight, by name. A wheel has them inside, and a clone beside `src`."""
    folder = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent.parent / "configs"
    return {file.stem: file for file in sorted(folder.glob("*.yaml"))}


def shipped_config(given: str, fault: str) -> Path:
    """The config NAME, NAME.yaml or configs/NAME.yaml, so that the docs' commands work outside a clone."""
    name, shipped = given.removeprefix("configs/").removesuffix(".yaml"), shipped_configs()
    require(name in shipped, f"{fault} {nearest(name, shipped)}")
    return shipped[name]


def read_config(name: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings in a config file, or else in the shipped config of that name."""
    path = user_path(name)
    if not path.exists() or path.is_dir():
        path = shipped_config(
            os.fspath(name), f"there is no config file {path}, and none of ours is so named."
        )
    config = parse_yaml(path.read_bytes(), path)
    require(isinstance(config, dict), f"{path} holds no settings: expected keys such as `model` and `data`.")
    return config


def flattened(settings: Iterable[Setting]) -> list[Setting]:
    """The settings one by one, without config files, sections and `init_args`. `model` is only the class."""
    flat: list[Setting] = []
    for name, value in settings:
        if name != "config":
            flat += _single(name, value)
        elif value is not None:
            config = value if isinstance(value, Mapping) else read_config(value)
            flat += (one for key, part in config.items() for one in _single(str(key), part))
    return flat


def _single(name: str, value: Any) -> Iterator[Setting]:
    section, _, rest = name.partition(".")
    if section == "model" and rest.partition(".")[0] in _WITHIN_MODEL:
        name = f"model.{rest.partition('.')[2]}".rstrip(".")
    if name in _SECTIONS and isinstance(value, str):
        if value.lstrip().startswith("{"):
            value = parse_yaml(value, name)
        elif name != "model" or value.endswith((".yaml", ".yml", ".json")):
            value = read_config(value)
    if name in _SECTIONS and isinstance(value, Mapping):
        for key in sorted(value, key=lambda key: key != "class_path"):
            yield from _single(f"{name}.{key}", value[key])
    elif name not in _SECTIONS or value is not None:  # A section whose lines are all comments is null.
        yield "model" if name == "model.class_path" else name, value


def model_and_data(settings: Iterable[Setting]) -> list[Setting]:
    """The settings of those two sections, one by one."""
    return [one for one in flattened(settings) if one[0].startswith(("model", "data."))]


def task_entries(tasks: Any) -> list[Any]:
    """Entries of `data.tasks`, from one path or entry, or from several. A path's task is named after it."""
    given = list(tasks) if isinstance(tasks, Iterable) and not isinstance(tasks, str | Mapping) else [tasks]
    given = [os.fspath(one) if isinstance(one, os.PathLike) else one for one in given]
    names = {path: _name_of(path) for path in given if isinstance(path, str)}
    uses = Counter(names.values())
    return [
        {"name": names[one] if uses[names[one]] == 1 else one, "root": one} if isinstance(one, str) else one
        for one in given
    ]


def _name_of(given: str) -> str:
    path = Path(os.path.normpath(user_path(given)))
    return (path.name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem) or given

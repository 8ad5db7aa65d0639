"""Config files and flags, read as people write them and handed to LightningCLI as JSON."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any

from packlight.cli.shipped import shipped_configs, shipped_name
from packlight.cli.yaml_text import parse_yaml
from packlight.errors import require
from packlight.files import user_path

_TEXT_FLAGS = re.compile(r"--model\.(init_args\.)?(?P<key>teacher|teacher_task|pack)")
_NAMES_FLAGS = re.compile(r"--data\.order|--model\.(init_args\.)?update")
_STRUCTURED_FLAGS = re.compile(
    r"--(data|model|data\.tasks|model\.(init_args\.)?(overrides|teachers|pairs))\+?"
)


def read_config(name: str) -> dict[str, Any]:
    """The settings in a config file, or else in the shipped config of that name."""
    path = user_path(name)
    if not path.exists() or path.is_dir():
        shipped = shipped_configs()
        require(
            shipped_name(name) in shipped, f"there is no config file {path}. `packlight configs` lists ours."
        )
        path = shipped[shipped_name(name)]
    config = parse_yaml(path.read_bytes(), path)
    require(isinstance(config, dict), f"{path} holds no settings: expected keys such as `model` and `data`.")
    return config


def split_flags(args: list[str]) -> list[str]:
    """`--flag=value` as two arguments."""
    return [part for arg in args for part in (arg.split("=", 1) if arg.startswith("--") else [arg])]


def flag_value(args: list[str], *flags: str) -> str | None:
    """The last value that any of these flags is given."""
    values = [value for flag, value in pairwise(args) if flag in flags]
    return values[-1] if values else None


def without_flags(args: list[str], *flags: str) -> list[str]:
    """The arguments without these flags and their values."""
    dropped = {index + step for index, arg in enumerate(args[:-1]) if arg in flags for step in (0, 1)}
    return [arg for index, arg in enumerate(args) if index not in dropped]


def with_json_changed(args: list[str], change: Callable[[str, Any], Any]) -> list[str]:
    """The arguments, with `change(flag, value)` in place of each value that is a JSON list or object."""
    result = list(args)
    for index, (flag, value) in enumerate(pairwise(args), start=1):
        if flag.startswith("-") and value.startswith(("[", "{")):
            with suppress(json.JSONDecodeError):  # The parser has the message for it.
                given = json.loads(value)
                changed = change(flag.lstrip("-"), given)
                result[index] = value if changed == given else json.dumps(changed)
    return result


def model_settings(inlined: list[str]) -> set[str]:
    """The names of the model's settings that these arguments set. Changing the class may drop some."""
    names = set()
    for flag, value in pairwise(inlined):
        if named := re.fullmatch(r"--model\.(?:init_args\.)?(\w+).*", flag):
            names.add(named[1])
        elif flag in ("--config", "-c", "--model"):
            with suppress(ValueError, AttributeError):  # The parser has the message for it.
                model = json.loads(value) if flag == "--model" else json.loads(value).get("model")
                names |= {key for key, given in model.get("init_args", model).items() if given is not None}
    return names - {"class_path", "init_args", "dict_kwargs"}


def inline_configs(args: list[str]) -> list[str]:
    """The arguments, with each config file and each structured flag replaced by its JSON."""
    result = list(args)
    for index, (flag, value) in enumerate(pairwise(args), start=1):
        if flag in ("--config", "-c"):
            result[index] = json.dumps(read_config(value), default=str)
        elif _STRUCTURED_FLAGS.fullmatch(flag) and value.lstrip().startswith(("[", "{")):
            result[index] = json.dumps(parse_yaml(value, flag), default=str)
        elif _NAMES_FLAGS.fullmatch(flag):
            result[index] = json.dumps(_names(value, flag))
        elif text_flag := _TEXT_FLAGS.fullmatch(flag):
            setting = {text_flag["key"]: None if value == "null" else value}
            result[index - 1 : index + 1] = "--model", json.dumps({"init_args": setting})
    return result


def _names(value: str, flag: str) -> Any:
    """A list of task names, or one name as it is."""
    if value in ("", "null") or value.lstrip().startswith(("[", "- ")):
        return parse_yaml(value, flag, key="order")
    return [value]

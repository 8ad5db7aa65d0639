"""Config files and flags, read as people write them and handed to LightningCLI as JSON."""

import json
import re
from contextlib import suppress
from itertools import pairwise
from typing import Any

import yaml

from packlight.cli.shipped import shipped_configs, shipped_name
from packlight.errors import PacklightError, require
from packlight.files import user_path

# YAML would turn a task named 007, 1.10 or no into a number or a boolean.
_TEXT_KEYS = {
    "name",
    "task",
    "teacher_task",
    "classes",
    "order",
    "root",
    "default_root_dir",
    "pack",
    "teacher",
}
_TEXT_FLAGS = re.compile(r"--model\.(init_args\.)?(?P<key>teacher|teacher_task|pack)")
_STRUCTURED_FLAGS = re.compile(
    r"--(data|model|data\.tasks|model\.(init_args\.)?(overrides|teachers|pairs))\+?"
)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
        for key, value in node.value:
            if keys.count(key.value) > 1:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
            if isinstance(key, yaml.ScalarNode) and key.value in _TEXT_KEYS:
                for scalar in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if isinstance(scalar, yaml.ScalarNode) and not scalar.tag.endswith(":null"):
                        scalar.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


# PyYAML follows YAML 1.1, in which 1e-3 is text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def parse_yaml(content: bytes | str, origin: object) -> Any:
    """YAML in which names stay text. Bytes may be UTF-8 or UTF-16."""
    try:
        return yaml.load(content, _Loader)
    except yaml.reader.ReaderError as error:
        raise PacklightError(
            f"{origin} is not UTF-8 text (byte {error.position}). Save it as UTF-8."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise PacklightError(f"{origin} is not valid YAML{line}: {error.problem}.") from None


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
        elif flag == "--data.order":
            result[index] = json.dumps(parse_yaml(f"order: {value}", flag)["order"])
        elif text_flag := _TEXT_FLAGS.fullmatch(flag):
            setting = {text_flag["key"]: None if value == "null" else value}
            result[index - 1 : index + 1] = "--model", json.dumps({"init_args": setting})
    return result

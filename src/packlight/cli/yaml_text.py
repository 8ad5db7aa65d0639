"""YAML in which any text comes back as it went in, for our own reading and writing and for jsonargparse's."""

import json
import re
from contextlib import suppress
from typing import Any

import yaml
from jsonargparse import get_loader, set_dumper, set_loader

from packlight.errors import PacklightError

# YAML would turn a task named 007, 1.10 or no into a number or a boolean.
_TEXT_KEYS = {
    "name",
    "task",
    "teacher_task",
    "teacher_classes",
    "unlabelled",
    "classes",
    "order",
    "update",
    "root",
    "default_root_dir",
    "pack",
    "teacher",
    *("images", "table", "path_column", "label_column", "split_column"),
}
_STRING = "tag:yaml.org,2002:str"
# What YAML refuses or reads as a line break. Lone surrogates stand for the bytes of undecodable file names.
_NEEDS_ESCAPE = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
# YAML folds U+0085, and drops the spaces around a line separator. Two or more after one are indentation.
_CHANGED = re.compile(r"\x85|(?<=[ \t])[\u2028\u2029]|[\u2028\u2029](?=[ \t](?! ))")


class _Loader(yaml.SafeLoader):
    def construct_scalar(self, node: Any) -> Any:
        # JSON writes a character above U+FFFF as two escapes, and YAML leaves them apart.
        units = super().construct_scalar(node).encode("utf-16-le", "surrogatepass")
        return units.decode("utf-16-le", "surrogatepass")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
        for key, value in node.value:
            if keys.count(key.value) > 1:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
            if isinstance(key, yaml.ScalarNode) and key.value in _TEXT_KEYS:
                listed = isinstance(value, yaml.SequenceNode)  # In a list of names, null is a name too.
                for scalar in value.value if listed else [value]:
                    if isinstance(scalar, yaml.ScalarNode) and (listed or not scalar.tag.endswith(":null")):
                        scalar.tag = _STRING
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Only double quotes have escapes, and readers of YAML disagree on what is a number.
        quoted = not text.isprintable() or re.fullmatch(r"[-+]?[\d._]+[eE][-+]?\d+|[-+]?\.\d+", text)
        return self.represent_scalar(_STRING, text, '"' if quoted else None)


# PyYAML follows YAML 1.1, in which 1e-3 is text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Dumper.add_representer(str, _Dumper.represent_text)


def parse_yaml(content: bytes | str, origin: object, key: str | None = None) -> Any:
    """YAML in which names stay text, or the value of `key` in such YAML. Bytes may be UTF-8 or UTF-16."""
    text = content if isinstance(content, str) else _decoded(content, origin)
    with suppress(ValueError):
        json.loads(text)  # In JSON such characters can only be within quotes, where an escape means the same.
        text = _NEEDS_ESCAPE.sub(lambda found: _escape(found[0]), text)
    if odd := _CHANGED.search(text) or yaml.reader.Reader.NON_PRINTABLE.search(text):
        line = text.count("\n", 0, odd.start()) + 1
        raise PacklightError(
            f"{origin} has the character U+{ord(odd[0]):04X} at line {line}, which YAML cannot hold. "
            f"Write it as {_escape(odd[0])}, and put the text in double quotes."
        )
    try:
        return yaml.load(text, _Loader) if key is None else yaml.load(f"{key}: {text}", _Loader)[key]
    except yaml.MarkedYAMLError as error:
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise PacklightError(f"{origin} is not valid YAML{where}: {error.problem}.") from None


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def keep_text_in_jsonargparse() -> None:
    """jsonargparse reads every value as YAML, names and JSON too, and copies settings by writing YAML."""
    stock = get_loader("yaml")

    def load(text: str) -> Any:
        if text.startswith(("[", "{")):
            with suppress(ValueError):
                return json.loads(text)
        try:
            value = stock(text)
        except yaml.YAMLError:  # Unlike libyaml, PyYAML reads the escape of a lone surrogate.
            return yaml.load(text, _Loader)
        except ValueError:
            return text
        return (
            text if value is None else value
        )  # ~ and #1 are names. Where no text fits, they are still null.

    if stock.__module__ != __name__:
        set_loader("yaml", load, (yaml.YAMLError,))
        set_dumper("yaml", dump_yaml)


def _decoded(content: bytes, origin: object) -> str:
    try:
        return content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise PacklightError(f"{origin} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def _escape(character: str) -> str:
    return f"\\u{ord(character):04x}"

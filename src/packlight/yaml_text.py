"""YAML in which any text comes back as it went in, and which cannot expand without bound."""

import json
import re
from collections import Counter
from contextlib import suppress
from itertools import chain
from typing import Any

import yaml

from packlight.errors import PacklightError

# YAML would turn a task named 007, 1.10 or no into a number or a boolean.
_TEXT_KEYS = {
    *("name", "task", "teacher_task", "teacher_classes", "classes", "order", "update"),
    *("root", "default_root_dir", "ckpt_path", "pack", "teacher", "unlabelled"),
    *("images", "table", "path_column", "label_column", "split_column"),
}
_STRING = "tag:yaml.org,2002:str"
# YAML folds U+0085, and drops the spaces around a line separator. Two or more after one are indentation.
_CHANGED = re.compile(r"\x85|(?<=[ \t])[\u2028\u2029]|[\u2028\u2029](?=[ \t](?! ))")
_MOST_LEVELS, _MOST_REPEATED = 32, 2_000_000  # The second counts the characters that aliases stand for.


class OversizedYamlError(PacklightError):
    """The YAML is nested too deeply, contains itself, or expands too far."""


class _OddCharacterError(PacklightError):
    """The text has a character that YAML refuses or changes."""


class _Loader(yaml.SafeLoader):
    def __init__(self, content: bytes | str, origin: object) -> None:
        self._origin, self._level, self._repeated = origin, 0, 0
        self._expanded: dict[Any, tuple[int, int]] = {}  # The size and the levels of each finished node.
        super().__init__(content)

    def check_printable(self, data: str) -> None:
        if odd := _CHANGED.search(data) or self.NON_PRINTABLE.search(data):
            line, code = data.count("\n", 0, odd.start()) + 1, ord(odd[0])
            raise _OddCharacterError(
                f"{self._origin} has the character U+{code:04X} at line {line}, which YAML cannot hold. "
                f"Write it as \\u{code:04x}, and put the text in double quotes."
            )

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        self._level += 1
        self._limit(self._level <= _MOST_LEVELS, f"is nested more than {_MOST_LEVELS} levels deep")
        node = super().compose_node(parent, index)
        self._level -= 1
        if is_alias:
            self._limit(node in self._expanded, "has an alias inside the value that it stands for")
            size, levels = self._expanded[node]
            self._repeated += size
            self._limit(self._level + levels <= _MOST_LEVELS, "has aliases that nest too deeply")
            self._limit(self._repeated <= _MOST_REPEATED, "has aliases that expand too far")
        elif isinstance(node, yaml.ScalarNode):
            self._expanded[node] = 8 + len(node.value), 1
        elif node is not None:
            parts = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            sizes, depths = zip((8, 0), *(self._expanded[part] for part in parts), strict=True)
            self._expanded[node] = sum(sizes), 1 + max(depths)
        return node

    def _limit(self, holds: bool, fault: str) -> None:
        if not holds:
            raise OversizedYamlError(f"{self._origin} {fault}.")

    def construct_scalar(self, node: Any) -> Any:
        # JSON writes a character above U+FFFF as two escapes, and YAML leaves them apart.
        units = super().construct_scalar(node).encode("utf-16-le", "surrogatepass")
        return units.decode("utf-16-le", "surrogatepass")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        named = [(key, value) for key, value in node.value if isinstance(key, yaml.ScalarNode)]
        uses = Counter(key.value for key, _ in named if key.value != "<<")
        for key, value in named:
            if uses[key.value] > 1:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
            _keep_text(key.value, value)
        return super().construct_mapping(node, deep)


def _keep_text(key: str | None, node: yaml.Node) -> None:
    listed = isinstance(node, yaml.SequenceNode)  # In a list of names, null is a name too.
    for scalar in (node.value if listed else [node]) if key in _TEXT_KEYS else ():
        if isinstance(scalar, yaml.ScalarNode) and (listed or not scalar.tag.endswith(":null")):
            scalar.tag = _STRING


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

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
    """Read YAML in which names stay text. `key` is the setting of which `content` is the value, if any."""
    try:
        loader = _Loader(content, origin)
        if (node := loader.get_single_node()) is None:
            return None
        _keep_text(key, node)
        return loader.construct_document(node)
    except _OddCharacterError:
        with suppress(ValueError, RecursionError):  # JSON may hold such characters, and can escape them.
            return parse_yaml(json.dumps(json.loads(content)), origin, key)
        raise
    except yaml.reader.ReaderError as error:
        raise PacklightError(
            f"{origin} is not UTF-8 text (byte {error.position}). Save it as UTF-8."
        ) from None
    except yaml.MarkedYAMLError as error:
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise PacklightError(f"{origin} is not valid YAML{where}: {error.problem}.") from None
    except (ValueError, LookupError, AttributeError, TypeError) as error:  # As for 2020-13-45 or `!!bool x`.
        raise PacklightError(f"{origin} has a value that YAML cannot read: {error!s:.200}.") from None


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)

"""From the text of a table's cells to class names, or to lists of them."""

import ast
import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress

from packlight.data.layouts.names import means_unlabelled
from packlight.errors import require
from packlight.images.listing import composed
from packlight.targets.protocol import LISTED

# As spreadsheets, pandas, R and databases write that a value is missing. `None` is often a class.
_MISSING = re.compile(r"|#(N/A|NA|REF!|VALUE!|NAME\?|DIV/0!|NULL!|NUM!)|N/A|n/a|NA|<NA>|NaN|nan|NULL|null")
_SEPARATORS = (
    ";",
    r"\|",
    ",",
    r"(?<=[^+])\+(?=[^+])",
    r"\s",
)  # The first that a column has divides its cells.
_MIXES = 5  # Labels for each word. Playing cards have 3, and tags have dozens.
SEVERAL = "For several labels an image, set `target: labels`"


class SeveralLabels(Exception):
    """A table gives an image several labels, and nobody has chosen a target."""


def class_name(cell: str, where: str) -> str | None:
    """None for a missing value."""
    if _MISSING.fullmatch(cell):
        return None
    require("\n" not in cell, f"{where}: the label {cell[:40]!r} has several lines. Is a quote left open?")
    return None if means_unlabelled(cell) else composed(cell)


def spelled_list(cell: str) -> list[str] | None:
    """The labels of a cell that is a list as Python, NumPy, JSON or Label Studio writes one."""
    if cell[:1] + cell[-1:] in ("[]", "{}"):
        with suppress(ValueError, SyntaxError, TypeError, KeyError):
            # NumPy leaves out the commas, and Python would join its strings.
            found = ast.literal_eval(
                re.sub(r"(?<=['\d])\s+(?=['\d])", ", ", cell) if "," not in cell else cell
            )
            return [*map(str, found["choices"] if isinstance(found, dict) else found)]
    return None


def label_lists(cells: Collection[str], where: str) -> dict[str, str | None]:
    """The text of each of a column's cells. An empty one has no labels, which is not a missing value."""
    lists = {cell: spelled_list(cell) for cell in cells}
    usable = () if any(lists.values()) else _SEPARATORS
    separator = next((one for one in usable if any(re.search(one, cell) for cell in cells)), "\0")

    def text(cell: str, names: list[str] | None) -> str | None:
        if names is None and cell and class_name(cell, where) is None:
            return None
        names = re.split(separator, cell) if names is None else names
        return LISTED + LISTED.join(composed(name.strip()) for name in names if name.strip())

    return {cell: text(cell, names) for cell, names in lists.items()}


def combination(labels: set[str]) -> str | None:
    """One such as `cat;dog`, if these are lists of other labels or of numbers, or many mixes of few words."""
    for separator in ("[;|,+]", r"\s"):
        parts = {label: {part.strip() for part in re.split(separator, label)} - {""} for label in labels}
        combined = [label for label, own in parts.items() if len(own) > 1]
        lists = [label for label in combined if parts[label] <= labels or "".join(parts[label]).isdecimal()]
        are_mixes = len(labels) > _MIXES * len(set().union(*parts.values()))
        if len(set(map(len, parts.values()))) > 1 and (are_mixes or 2 * len(lists) > len(combined)):
            return min(lists or combined)
    return None


def spellings(texts: Collection[str], known: Collection[str], where: str) -> dict[str, str]:
    """What each text stands for. A list of words that is the name of a `known` class is that class."""
    lists = {text: text.split(LISTED)[1:] for text in texts if text.startswith(LISTED)}
    lists = {text: [" ".join(own)] if " ".join(own) in known else own for text, own in lists.items()}
    labels = {*texts, *(name for own in lists.values() for name in own)} - {"", *lists}
    names = _classes(labels, known, where)
    joined = {
        text: LISTED + LISTED.join(sorted({names[one] for one in own if one})) for text, own in lists.items()
    }
    return {text: joined.get(text) or names[text] for text in texts}


def _classes(labels: Collection[str], known: Collection[str], where: str) -> dict[str, str]:
    """The class that each label stands for. 1.0 is 1 where either a label or a `known` class says so."""
    whole = {label: re.sub(r"^(-?\d+)\.0+$", r"\1", label) for label in (*labels, *known)}
    classes = {whole[name]: name for name in known}
    is_mixed = any(re.fullmatch(r"-?\d+", label) for label in labels)
    seen: dict[str, str] = {}
    for label in sorted(labels):
        name = classes.setdefault(whole[label], whole[label] if is_mixed else label)
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".")
        other = seen.setdefault("".join(filter(str.isprintable, plain)), name)
        require(
            other == name, f"{where} has the labels {other!r} and {name!r}. Make them equal, or more unlike."
        )
    return {label: label if label in known else classes[whole[label]] for label in labels}

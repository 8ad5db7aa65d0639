"""From the text of a table's cells to class names."""

import ast
import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress

from packlight.data.layouts.names import means_unlabelled
from packlight.errors import require
from packlight.images.listing import composed

# As spreadsheets, pandas, R and databases write that a value is missing. `None` is often a class.
_MISSING = re.compile(
    r"|#(N/A|NA|REF!|VALUE!|NAME\?|DIV/0!|NULL!|NUM!)|N/A|n/a|NA|<NA>|NaN|nan|NULL|null|\[\]"
)
_MIXES = 5  # Labels for each word. Playing cards have 3, and tags have dozens.
SEVERAL = "packlight takes one label an image, and not several"


def class_name(cell: str, where: str) -> str | None:
    """None for a missing value."""
    if _MISSING.fullmatch(cell):
        return None
    if cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, SyntaxError, TypeError):
            listed = ast.literal_eval(cell)
            require(len(listed) == 1, f"{where}: {cell} is a list of labels. {SEVERAL}.")
            cell = str(listed[0])
    require(not cell.startswith('{"choices"'), f"{where}: {cell} is a list of labels. {SEVERAL}.")
    require("\n" not in cell, f"{where}: the label {cell[:40]!r} has several lines. Is a quote left open?")
    return None if means_unlabelled(cell) else composed(cell)


def refuse_combinations(labels: set[str], where: str) -> None:
    """Refuse labels such as `cat;dog`: lists of other labels or of numbers, or many mixes of a few words."""
    for separator in ("[;|,+]", r"\s"):
        parts = {label: {part.strip() for part in re.split(separator, label)} - {""} for label in labels}
        combined = [label for label, own in parts.items() if len(own) > 1]
        lists = [label for label in combined if parts[label] <= labels or "".join(parts[label]).isdecimal()]
        are_mixes = len(labels) > _MIXES * len(set().union(*parts.values()))
        require(
            len(set(map(len, parts.values()))) < 2 or not (are_mixes or 2 * len(lists) > len(combined)),
            f"{where}: {min(lists or combined, default='')!r} looks like a list of labels. {SEVERAL}. "
            "To take each combination as a class, name the column with `label_column`.",
        )


def spellings(labels: Collection[str], known: Collection[str], where: str) -> dict[str, str]:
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

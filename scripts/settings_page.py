"""Write docs/settings.md from the signatures, the docstrings and training/defaults.py."""

import inspect
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from docstring_parser import parse

import packlight
from packlight.data.tasks import TaskSpec
from packlight.methods.sequence import SequenceModule
from packlight.training import defaults

PAGE = Path(__file__).parent.parent / "docs/settings.md"
WAYS = {
    "On a base with stages, as in the README": defaults.ON_STAGES,
    "On another base": defaults.ON_A_BASE,
    "Shared out, pretrained": defaults.SHARING_PRETRAINED,
    "Shared out, from scratch or with `pretrained_head`": defaults.WITHOUT_A_BASE,
    "Student from scratch": defaults.STUDENT_FROM_SCRATCH,
}
BY_WAY = ("epochs", "retrain_epochs", "optimizer", "lr", "optimizer_args", "schedule", "label_smoothing")
SECTIONS = {
    "Every method": packlight.TaskModule.__init__,
    "PackNetTask and the baselines": SequenceModule.__init__,
    "VIDStudent": packlight.VIDStudent.__init__,
    "Data": packlight.TaskData.__init__,
    "A task's entry": TaskSpec,
}


def page() -> str:
    sections = (f"## {title}\n\n{settings_table(source)}" for title, source in SECTIONS.items())
    return "\n\n".join([_OPENING, defaults_table(), _SCALES, *sections]) + "\n"


def defaults_table() -> str:
    """The values that depend on the way of training."""
    names = {
        "Least steps in a default epoch": "epoch_steps",
        "`augment`": "movement",
        **{f"`{name}`": name for name in BY_WAY},
    }
    names |= {
        "A teacher's `losses`": "same_class_losses",
        "The same, if it lacks the classes": "transfer_losses",
    }
    rows = [[label, *(literal(getattr(way, name)) for way in WAYS.values())] for label, name in names.items()]
    return table(["Setting", *WAYS], rows)


def settings_table(source: Any) -> str:
    """Each documented argument, without the sentences on defaults that `defaults_table` gives."""
    parameters, rows = inspect.signature(source).parameters, []
    for argument in parse(source.__doc__).params:
        name, default = argument.arg_name, parameters[argument.arg_name].default
        sentences = re.split(r"(?<=\.) ", " ".join(argument.description.split()))
        if name in (*BY_WAY, "losses"):
            sentences = [one for one in sentences if not re.match("Null|SGD|For SGD", one)]
        setting = name if default in (None, inspect.Parameter.empty) else f"{name}: {literal(default)}"
        rows.append([f"`{setting}`", " ".join(sentences)])
    return table(["Setting", "Meaning"], rows)


def literal(value: Any) -> str:
    """A value as a config would have it."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {literal(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, bool):
        return str(value).lower()
    return value.removeprefix("torch.optim.") if isinstance(value, str) else f"{value:g}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *rest])


_OPENING = """\
# Settings

`scripts/settings_page.py` writes this page from the code. A setting's default is null unless one is shown.

## Defaults"""
_SCALES = f"""\
A student has no retraining. As an MLP, or without BatchNorm, its `lr` is {defaults.GENTLE_STUDENT_LR:g}.
An MLP's `losses` are {literal(defaults.MLP_LOSSES)}. With an MLP or a teacher of other classes, a student's \
`label_smoothing` is {defaults.SMOOTHING_UNLESS_COPYING:g}.
Shared out, SGD's rate is {defaults.SGD_LR * defaults.PRETRAINED_SCALE:g} on pretrained weights, or else \
{defaults.SGD_LR * defaults.FROZEN_NORM_SCALE:g} for a task whose normalisation is frozen."""

if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

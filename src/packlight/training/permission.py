"""Finds the code that a checkpoint names. Importing it runs it, which a file may not allow for itself."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from packlight.errors import PacklightError, listing, require
from packlight.networks.backbones import BackboneSpec
from packlight.training.teacher import SELF, names_a_pack

# Classes that take no function and no import path, but for the settings that are searched here.
_HARMLESS_CLASS = re.compile(
    r"(packlight\.)?[A-Z]\w*|lightning\.pytorch\.(callbacks|loggers)(\.\w+)?\.(ModelCheckpoint|Timer"
    r"|LearningRateMonitor|DeviceStatsMonitor|(TQDM|Rich)ProgressBar|(Rich)?ModelSummary|(Wandb|CSV|TensorBoard)Logger)"
)
_BY_NAME_OR_CLASS = {"callbacks", "logger", "plugins", "profiler", "strategy", "accelerator"}
# The parser would read text in the place of these as YAML, or as the path of a file of it.
_SECTIONS = {"", "config", "model", "data", "trainer", "init_args", "dict_kwargs", "overrides", "teachers"}
_FREE_FORM = {"backbone_args", "optimizer_args", "teacher_preprocess", "dict_kwargs"}


def check_stored_code(stored: Any, own: Any, allowed: bool | None) -> None:
    """Refuse code that `stored` settings name and the user's `own` do not, unless that is `allowed`."""
    foreign = [] if allowed else sorted(set(code_in(stored)) - set(code_in(own)))
    require(
        not foreign,
        f"this checkpoint names {listing(foreign, 5)}, and importing that runs its code. If you trust it, "
        "pass --model.allow_import true, or from Python allow_import=True.",
    )


def without_permission(value: Any) -> Any:
    """Stored settings without any `allow_import`."""
    if isinstance(value, dict):
        return {key: without_permission(own) for key, own in value.items() if "allow_import" not in str(key)}
    return value


def code_in(value: Any, key: str = "", is_free_form: bool = False) -> Iterator[str]:
    """Every text in some settings that could make packlight or its parser import something."""
    is_free_form = is_free_form or key in _FREE_FORM
    if isinstance(value, dict):
        for name, inner in value.items():
            *outer, last = str(name).rstrip("+").split(".")
            yield from code_in(inner, last, is_free_form or not _FREE_FORM.isdisjoint(outer))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from code_in(inner, key, is_free_form)
    elif isinstance(value, str) and not _is_harmless(key, value, is_free_form):
        yield value


def _is_harmless(key: str, text: str, is_free_form: bool) -> bool:
    if key == "class_path":
        return bool(_HARMLESS_CLASS.fullmatch(text)) and "Lambda" not in text
    if is_free_form:
        return bool(re.fullmatch(r"[\w.+-]*", text))
    if key == "optimizer":
        return bool(re.fullmatch(r"(torch\.optim\.)?\w+", text))
    if key == "prune_by":
        return bool(re.fullmatch(r"\w+", text))
    if key == "teacher" and (text == SELF or names_a_pack(text)):
        return True
    if key in ("backbone", "teacher"):
        with suppress(PacklightError):  # An unknown name imports nothing.
            return BackboneSpec(text).family != "factory"
        return True
    return bool(re.fullmatch(r"[a-z\d_]+", text)) if key in _BY_NAME_OR_CLASS else key not in _SECTIONS

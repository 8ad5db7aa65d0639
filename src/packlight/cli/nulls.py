"""Refuses a setting that is left empty and cannot be null. jsonargparse lets null stand for any type."""

import inspect
import pkgutil
from typing import Any, get_args

from packlight.cli.entries import ENTRIES
from packlight.data.datamodule import TaskData
from packlight.errors import PacklightError


def refuse_nulls(config: dict[str, Any]) -> None:
    """Check the model and the data of a whole config. A user's own parameters are left to the user."""
    model = config["model"]
    _check("model", pkgutil.resolve_name(model["class_path"]), model.get("init_args", {}))
    _check("data", TaskData, config["data"])


def _check(where: str, kind: type, settings: dict[str, Any]) -> None:
    parameters = _own_parameters(kind)
    for key, value in settings.items():
        if key not in parameters:
            continue
        if value is None and not _takes_null(parameters[key]):
            raise PacklightError(
                f"{where}.{key} is empty. Give it a value, or leave it out for {parameters[key].default}."
            )
        if key in ENTRIES:
            for entry in value or []:
                _check(f"{where}.{key}", ENTRIES[key], entry)


def _own_parameters(kind: type) -> dict[str, inspect.Parameter]:
    """The parameters of a class and its bases whose last definition is packlight's."""
    latest = {
        name: (parameter, base.__module__.startswith("packlight."))
        for base in reversed(kind.__mro__)
        if "__init__" in vars(base)
        for name, parameter in inspect.signature(vars(base)["__init__"]).parameters.items()
    }
    return {name: parameter for name, (parameter, own) in latest.items() if own}


def _takes_null(parameter: inspect.Parameter) -> bool:
    """Beside optional settings, a null switch is off, and a null split_seed is a seed like any other."""
    kinds = get_args(parameter.annotation)
    return type(None) in kinds or parameter.annotation is bool or parameter.name == "split_seed"

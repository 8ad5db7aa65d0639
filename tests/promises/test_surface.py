"""Every name, parameter, flag and setting of release 0.1 is still there. Additions are fine."""

import json
import re
from copy import deepcopy
from inspect import Parameter, signature
from pathlib import Path
from pkgutil import resolve_name

import pytest
import yaml
from promises.outputs import RELEASE, printed
from support import refusal

SURFACE = json.loads((RELEASE / "surface.json").read_text())


def broken_calls(function, released):
    """Why a call that fitted the released parameters, each given as "name kind need", could fail today."""
    today = signature(function).parameters
    takes_any_keyword = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in today.values())
    for position, (name, kind, _) in enumerate(map(str.split, released)):
        if name not in today:
            if not (kind == "keyword_only" and takes_any_keyword):
                yield f"{name} is gone"
        elif kind == "keyword_only":
            if today[name].kind not in (Parameter.KEYWORD_ONLY, Parameter.POSITIONAL_OR_KEYWORD):
                yield f"{name} is no longer a keyword"
        elif (today[name].kind.name.lower(), list(today).index(name)) != (kind, position):
            yield f"{name} is no longer {kind} at position {position}"
    required = {entry.split()[0] for entry in released if entry.endswith(" required")}
    for name, parameter in today.items():
        variadic = parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        if parameter.default is Parameter.empty and not variadic and name not in required:
            yield f"{name} has become required"


def exists(path):
    try:
        resolve_name(path)
    except (ImportError, AttributeError):
        return False
    return True


def test_every_name_can_be_imported():
    paths = [*SURFACE["signatures"], *SURFACE["other_names"], *SURFACE["defining_paths"].values()]
    assert [path for path in paths if not exists(path)] == []


def test_a_class_is_the_same_under_both_of_its_paths():
    paths = SURFACE["defining_paths"].items()
    assert [home for public, home in paths if resolve_name(home) is not resolve_name(public)] == []


def test_every_parameter_keeps_its_name_kind_and_position():
    broken = [
        f"{path}: {reason}"
        for path, released in SURFACE["signatures"].items()
        for reason in broken_calls(resolve_name(path), released)
    ]
    assert broken == []


@pytest.mark.parametrize("name", SURFACE["models"])
def test_a_module_takes_every_setting_from_python(name):
    model = SURFACE["models"][name]
    settings = deepcopy(model["init_args"])
    for entry in (settings, *settings.get("teachers", [])):
        if "pairs" in entry:  # From Python these are objects, where a config has mappings.
            entry["pairs"] = [resolve_name("packlight.distill.distiller.Pair")(**p) for p in entry["pairs"]]
    assert isinstance(resolve_name(model["class_path"])(**settings), resolve_name(f"packlight.{name}"))


@pytest.mark.parametrize("name", SURFACE["models"])
def test_a_complete_config_still_parses(name):
    # The stored checkpoints name their classes by the short path, so these configs use the defining one.
    model = {**SURFACE["models"][name], "class_path": SURFACE["defining_paths"][f"packlight.{name}"]}
    Path("config.yaml").write_text(yaml.safe_dump({**SURFACE["config"], "model": model}))
    parsed = yaml.safe_load(printed("fit", "--config", "config.yaml", "--print_config"))
    assert parsed["model"]["class_path"].endswith(f".{name}")
    assert parsed["model"]["init_args"]["overrides"][0]["lr"] == 0.01
    assert parsed["data"]["tasks"][0]["source"] == "digits"


def test_every_setting_is_also_a_flag():
    sections = {"model": SURFACE["models"]["PackNetTask"]["init_args"], "data": SURFACE["config"]["data"]}
    flags = [
        f"--{section}.{key}={value if isinstance(value, str) else json.dumps(value)}"
        for section, settings in sections.items()
        for key, value in settings.items()
    ]
    parsed = yaml.safe_load(printed("fit", *flags, "--print_config"))
    assert parsed["model"]["init_args"]["overrides"][0]["lr"] == 0.01
    assert parsed["data"]["tasks"][0]["source"] == "digits"


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_a_command_offers_every_flag(command):
    offered = set(re.findall(r"(?<![\w-])--?\w[\w.+-]*", printed(command, "--help")))
    assert [flag for flag in SURFACE["flags"][command] if flag not in offered] == []


def test_every_shipped_config_keeps_its_name():
    listed = [line.split()[0] for line in printed("configs").splitlines()]
    assert [name for name in SURFACE["shipped_configs"] if name not in listed] == []


def test_a_study_knows_every_method(capsys):
    error = refusal(capsys, "study", "methods", "--methods", *SURFACE["study_methods"], "other")
    assert "unknown method 'other'." in error

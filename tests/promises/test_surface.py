"""Every setting that a stored config.yaml can hold is still read."""

import json
from pathlib import Path

import pytest
import yaml
from promises.outputs import RELEASE, printed
from support import refusal

SURFACE = json.loads((RELEASE / "surface.json").read_text())


@pytest.mark.parametrize("name", SURFACE["models"])
def test_a_complete_config_still_parses(name):
    model = SURFACE["models"][name]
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


def test_every_shipped_config_keeps_its_name():
    listed = [line.split()[0] for line in printed("configs").splitlines()]
    assert [name for name in SURFACE["shipped_configs"] if name not in listed] == []


def test_a_study_knows_every_method(capsys):
    error = refusal(capsys, "study", "methods", "--methods", *SURFACE["study_methods"], "other")
    assert "unknown method 'other'." in error

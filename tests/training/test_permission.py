"""A checkpoint runs no code that it names, unless the user allows it."""

import sys
from pathlib import Path

import pytest
import torch
from support import DROPOUT_NET, TASKS, cli, fit, refusal

import packlight

MARK = """
from pathlib import Path
from packlight.networks.builtin import convnet

Path("imported").touch()

def make(**_):
    return convnet(widths=[8, 12, 16])
"""
CLASS = {"class_path": "marking.Anything"}
PLACES = {
    "backbone": ("model", "init_args", "backbone", "marking.make"),
    "optimizer": ("model", "init_args", "optimizer", "marking.Anything"),
    "override": ("model", "init_args", "overrides", [{"optimizer": "marking.Anything"}]),
    "teacher": ("model", "init_args", "teachers", [{"teacher": "marking.make"}]),
    "teachers as text": ("model", "init_args", "teachers", "[{teacher: marking.make}]"),
    "argument": ("model", "init_args", "backbone_args", {"widths": CLASS}),
    "method": ("model", "class_path", "marking.Anything"),
    "dotted key": ("model.init_args.backbone", "marking.make"),
    "callback": ("trainer", "callbacks", [CLASS]),
    "logger by name": ("trainer", "logger", "marking.Anything"),
    "lambda": (
        "trainer",
        "callbacks",
        [{"class_path": "LambdaCallback", "init_args": {"setup": "marking.make"}}],
    ),
}


@pytest.fixture
def checkpoint(digits_run, monkeypatch):
    Path("marking.py").write_text(MARK)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "marking", raising=False)
    found = torch.load(digits_run / "last.ckpt")
    for arguments in (found["hyper_parameters"], found["packlight"]["config"]["model"]["init_args"]):
        arguments["allow_import"] = True
    return found


@pytest.mark.parametrize("place", PLACES)
def test_a_stored_config_imports_nothing(place, checkpoint, capsys):
    *outer, key, value = PLACES[place]
    section = checkpoint["packlight"]["config"]
    for name in outer:
        section = section[name]
    section[key] = value
    torch.save(checkpoint, "last.ckpt")
    for command in ["fit"] if outer == ["trainer"] else ["validate", "test", "fit"]:
        assert "--model.allow_import true" in refusal(capsys, command, "--ckpt_path", "last.ckpt")
    assert not Path("imported").exists()


def test_a_stored_plan_imports_nothing_beside_the_users_own_config(checkpoint, digits_run, capsys):
    checkpoint["packlight"]["plan"]["phases"][0]["groups"]["network"]["optimizer"] = "marking.Anything"
    torch.save(checkpoint, "last.ckpt")
    error = refusal(capsys, "validate", "--config", digits_run / "config.yaml", "--ckpt_path", "last.ckpt")
    assert "marking.Anything" in error
    assert not Path("imported").exists()


def test_load_from_checkpoint_imports_nothing_unasked(checkpoint):
    checkpoint["hyper_parameters"] |= {"_instantiator": "marking.make", "_class_path": "marking.make"}
    torch.save(checkpoint, "last.ckpt")
    assert list(packlight.PackNetTask.load_from_checkpoint("last.ckpt").tasks) == ["a", "b", "c"]
    checkpoint["hyper_parameters"]["backbone"] = "marking.make"
    torch.save(checkpoint, "last.ckpt")
    with pytest.raises(packlight.PacklightError, match="allow_import=True"):
        packlight.PackNetTask.load_from_checkpoint("last.ckpt")
    assert not Path("imported").exists()


@pytest.mark.parametrize("method", ["Classifier", "FineTune"])
def test_any_method_takes_the_permission_for_one_command(method, capsys):
    fit("run", {"model": method, **DROPOUT_NET, "data.tasks": TASKS[:1], "model.allow_import": True})
    validate = ["validate", "--ckpt_path", "run/last.ckpt"]
    assert "support.dropout_net" in refusal(capsys, *validate)
    assert cli(*validate, "--model.allow_import", "true") == 0
    assert cli(*validate, "--model.backbone", "support.dropout_net") == 0

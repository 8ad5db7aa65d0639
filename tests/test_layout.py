"""The rules of the design that import-linter, in `make lint`, cannot see."""

import dataclasses
import subprocess
import sys

import pytest
from lightning.pytorch import LightningModule
from support import TASKS, fit

import packlight
from packlight.training.arguments import Arguments

METHODS = [
    name
    for name in packlight.__all__
    if isinstance(kind := getattr(packlight, name), type) and issubclass(kind, LightningModule)
]


@pytest.mark.parametrize("name", METHODS)
def test_no_method_stands_on_a_diamond(name):
    ours = [kind for kind in getattr(packlight, name).__mro__ if kind.__module__.startswith("packlight.")]
    assert [len(kind.__bases__) for kind in ours] == [1] * len(ours)


@pytest.mark.parametrize("name", METHODS)
def test_arguments_are_not_read_and_settings_do_not_change_once_resolved(name, digits_run, monkeypatch):
    kind, resolved = getattr(packlight, name), []
    resolve = kind.resolve

    def resolve_and_forget(module, context):
        settings = resolve(module, context)
        resolved.append((module, settings, repr(settings)))
        module.arguments = Arguments()  # Reading one now raises.
        return settings

    monkeypatch.setattr(kind, "resolve", resolve_and_forget)
    teacher = {"model.teacher": digits_run / "pack.safetensors", "model.teacher_task": "a"}
    own = {
        "VIDStudent": teacher,
        "PackNetTask": {"model.masks": True, "model.teachers": [{"teacher": "self"}]},
    }
    tasks = TASKS[:1] if issubclass(kind, packlight.Classifier) else TASKS[:2]
    fit("run", {"model": f"packlight.{name}", "data.tasks": tasks, **own.get(name, {})})
    ((module, settings, before),) = resolved
    assert module.settings is settings
    assert repr(settings) == before
    with pytest.raises(dataclasses.FrozenInstanceError):
        module.settings.clip_norm = 5


def test_using_a_pack_imports_no_lightning(digits_run):
    program = (
        "import sys, torch, packlight; pack = packlight.load_pack(sys.argv[1]);"
        "pack.network('a')(torch.rand(1, 3, 8, 8)); pack.switcher(); pack.predictor();"
        "print([name for name in sys.modules if 'lightning' in name.partition('.')[0]])"
    )
    args = [sys.executable, "-c", program, digits_run / "pack.safetensors"]
    assert subprocess.run(args, capture_output=True, text=True, check=True).stdout == "[]\n"

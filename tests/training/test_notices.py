"""A setting that a method cannot use is named, and changes nothing."""

import re
from pathlib import Path

import pytest
from support import ON_A_BASE, TASKS, cli, fit, pack_bytes, results

ONE_EPOCH = {"model.epochs": 1, "data.tasks": TASKS[:2]}
FOR_PACKNET = {
    "prune_ratio": 0.5,
    "prune_steps": 8,
    "accuracy_budget": 0.1,
    "reserve": 3,
    "retrain_lr": [0.1],
    "retrain_schedule": "linear",
    "norm": "frozen",
    "masks": True,
    "mask_lr": 0.5,
    "teachers": [{"teacher": "nowhere.safetensors"}],
}
CASES = {
    "baseline": ({**ON_A_BASE, "model": "FineTune", "model.epochs": ...}, FOR_PACKNET),
    "heads": ({**ON_A_BASE, "model": "ClassifierOnly"}, {"norm_lr": 0.5, "recalibrate": True}),
    "base": (ON_A_BASE, {"reserve": 2, "retrain_lr": 0.5, "overrides": [{"phase": "retrain", "lr": 0.5}]}),
    "frozen norm": ({**ON_A_BASE, "model.norm": "frozen"}, {"norm_lr": 0.5}),
    "ratio": ({"model.prune_ratio": 0.5}, {"reserve": 2, "mask_lr": 0.5, "step_epochs": 1}),
    "classifier": (
        {"model": "Classifier", "data.tasks": TASKS[:1]},
        {"overrides": [{"phase": "retrain", "epochs": 3}]},
    ),
}


def named(caplog):
    found = sorted(re.findall(r"Ignoring model\.(\w+).*, because .+\.$", caplog.text, re.MULTILINE))
    caplog.clear()
    return found


@pytest.mark.parametrize(("settings", "unused"), CASES.values(), ids=CASES)
def test_each_is_named_once_and_the_pack_is_the_same(settings, unused, caplog):
    plain = fit("plain", {**ONE_EPOCH, **settings})
    assert named(caplog) == []
    given = fit(
        "given", {**ONE_EPOCH, **settings, **{f"model.{key}": value for key, value in unused.items()}}
    )
    assert named(caplog) == sorted(unused)
    assert pack_bytes(given) == pack_bytes(plain)


def test_a_students_settings_without_their_loss_or_their_class(digits_run, caplog):
    teacher = {"model.teacher": digits_run / "pack.safetensors", "model.teacher_task": "a"}
    student = {"model": "VIDStudent", **teacher, "data.tasks": TASKS[:1], "model.losses": {"kd": 1}}
    fit("run", {**student, "model.temperature": 2, "model.dkd_beta": 1})
    assert named(caplog) == ["dkd_beta"]
    alone = ["--model", "Classifier", "--trainer.default_root_dir", "alone"]
    assert cli("fit", "--config", "run/config.yaml", *alone) == 0
    assert {"teacher", "losses", "temperature"} <= set(named(caplog))


def test_a_report_says_which_runs_have_a_base():
    for method in ("PackNetTask", "FineTune"):
        fit(f"runs/{method}", {**ON_A_BASE, **ONE_EPOCH, "model": method, "model.prune_steps": 2})
    assert [results(f"runs/{method}")["base"] for method in ("PackNetTask", "FineTune")] == [False, True]
    assert cli("report", "runs") == 0
    assert "FineTune, base true" in Path("report.html").read_text()

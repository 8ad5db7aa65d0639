"""The tasks of a sequence learn from packs, from pretrained networks, and from themselves."""

import shutil
from pathlib import Path

import pytest
import torch
from support import (
    ON_A_BASE,
    TASKS,
    TRUSTED_CKPT,
    WITNESS,
    cli,
    fit,
    fit_args,
    logits,
    pack_bytes,
    probe,
    refusal,
    results,
    unchanged,
)

from packlight import PackNetTask


def losses(run):
    return {task: [term["loss"] for term in by["terms"]] for task, by in results(run)["teachers"].items()}


def test_each_task_has_its_own_teacher_and_the_run_resumes_exactly(digits_run, monkeypatch, capsys):
    shutil.copy(digits_run / "pack.safetensors", "teacher.safetensors")
    teachers = [
        {"teacher": "support.published_net", "teacher_size": 8},
        {"task": "b", "teacher": "teacher.safetensors"},
        {"task": "c", "teacher": "self", "losses": {"kd": 1}},
    ]
    settings = {**WITNESS, "model.teachers": teachers, "model.masks": True, "model.retrain_epochs": 2}
    whole = fit("whole", settings).absolute()
    assert losses(whole) == {"a": ["vid"] * 3, "b": [*["vid"] * 3, "kd"], "c": ["kd"]}
    assert min(results(whole)["teachers"]["b"]["terms"][0]["variance"]) < 1
    assert unchanged(whole) == [True] * 3
    fit("stopped", {**settings, "trainer.max_epochs": 5})
    monkeypatch.chdir("stopped")
    assert "in its teacher" in refusal(capsys, "fit", *TRUSTED_CKPT, "last.ckpt", "--model.teachers", "[]")
    assert cli("fit", *TRUSTED_CKPT, "last.ckpt", "--trainer.max_epochs", 11) == 0
    assert cli("fit", *TRUSTED_CKPT, "last.ckpt") == 0
    assert pack_bytes(".") == pack_bytes(whole)
    Path("../teacher.safetensors").unlink()
    assert cli("test", *TRUSTED_CKPT, "last.ckpt") == 0
    assert cli("report", ".", "--out", "report.html") == 0
    assert "taught by" in Path("report.html").read_text()


def test_a_task_learns_from_its_teacher_alone_and_earlier_tasks_do_not_notice(digits_run):
    teacher = fit("teacher", {"model": "Classifier", "model.epochs": 10, "data.tasks": TASKS[2:]})
    entry = {"task": "c", "teacher": str(teacher / "pack.safetensors"), "losses": {"task": 0, "kd": 1}}
    run = fit("run", {"model.teachers": [entry], "model.overrides": [{"task": "c", "epochs": 8}]})
    assert results(run)["tasks"]["c"]["top1"] > 0.7
    assert all(torch.equal(logits(run, task), logits(digits_run, task)) for task in "ab")


def test_self_is_the_network_before_pruning_and_teaches_only_in_retraining(monkeypatch):
    settings = {"data.tasks": TASKS[:1], "model.prune_ratio": 0.8}
    unpruned = fit("unpruned", {**settings, "model.prune_ratio": 0, "model.retrain_epochs": 0})
    seen = []

    def listen(module, *_):
        current = module.distillations.of(module.phase)
        seen.append(current and current.teacher(probe()).class_logits)

    monkeypatch.setattr(PackNetTask, "on_train_batch_start", listen)
    fit("run", {**settings, "model.teachers": [{"teacher": "self"}]})
    assert [taught is not None for taught in seen] == [False] * 8 + [True] * 4
    torch.testing.assert_close(seen[-1], logits(unpruned, "a"), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("entry", "more", "cause"),
    [
        ({"task": "bb", "teacher": "self"}, {}, "no task is 'bb'"),
        ({"task": "c", "teacher": "nowhere.safetensors"}, {}, "teacher of task 'c': cannot read the pack"),
        ({"teacher": "self"}, ON_A_BASE, "no weights of its own to prune"),
        ({"teacher": "self", "teacher_task": "a"}, {}, "neither teacher_task"),
        ({"teacher": "self", "temperature": 0}, {}, "temperature must be above 0"),
    ],
)
def test_wrong_teachers(entry, more, cause, capsys):
    assert cause in refusal(capsys, *fit_args("run", {**more, "model.teachers": [entry]}))
    assert not Path("run").exists()

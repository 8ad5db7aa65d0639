"""Checkpoints, packs and results of release 0.1 open whole, and the outputs keep their keys."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from promises.outputs import RELEASE, logits_by_task, metrics, pack_outputs, scores, seals_by_task
from support import cli, results

from packlight.report import tables
from packlight.report.runs import load_run

# The epochs that the release planned, and the tasks that it had sealed when the run stopped.
RUNS = {
    "self-taught": (12, ["a"]),
    "on-a-base": (8, ["a"]),
    "added-to-a-pack": (10, ["a", "b"]),
    "frozen-stem": (10, ["a"]),
    "lwf": (12, []),
    "individual": (9, ["a"]),
    "fine-tune": (24, []),  # Its prune_steps turned the base off, and with it the base's 4 epochs a task.
    "student": (4, []),
    "batchnorm": (4, []),
}
MAY_CHANGE = {"format_version", "seal", "stored_bytes"}


def recorded(name):
    return json.loads((RELEASE / name / "outputs.json").read_text())


def differences(old, new, path=()):
    """Where `new` lacks a key of `old`, or has another value. A float must only still be a number."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key in new:
                yield from differences(value, new[key], (*path, key))
            else:
                yield f"{(*path, key)} is missing"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, (*path, index))
    elif isinstance(old, float) and isinstance(new, int | float):
        return
    elif old != new and not MAY_CHANGE.intersection(path):
        yield f"{path} was {old!r} and is {new!r}"


def assert_same_logits(folder, expected, tolerance):
    found, expected = (
        {task: torch.tensor(values) for task, values in logits.items()}
        for logits in (logits_by_task(folder), expected)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_ends_as_it_did_in_the_release(name):
    stored, expected, (epochs, sealed) = RELEASE / name, recorded(name), RUNS[name]
    run = Path("run")
    run.mkdir()
    shutil.copy(stored / "stopped.ckpt", run / "last.ckpt")
    if (stored / "teacher.safetensors").exists():
        shutil.copy(stored / "teacher.safetensors", ".")
    assert cli("fit", "--ckpt_path", run / "last.ckpt", "--model.allow_import", "true") == 0

    assert results(run)["epochs"] == {"done": epochs, "planned": epochs}
    for old, new in zip(metrics(stored), metrics(run), strict=True):
        assert {column for column in old if old[column]} <= {column for column in new if new[column]}
        assert all(new[column] == old[column] for column in ("epoch", "step", "task", "phase")), (old, new)
        assert float(new["lr"]) == pytest.approx(float(old["lr"]))
        assert float(new["train_loss"]) == pytest.approx(float(old["train_loss"]), rel=1e-3)

    seals = seals_by_task(run)
    assert [seals[task] for task in sealed] == [expected["seals"][task] for task in sealed]
    assert_same_logits(run, expected["logits"], tolerance=1e-3)

    assert list(differences(results(stored), results(run))) == []
    assert list(differences(expected["pack_commands"], pack_outputs(run))) == []
    scored = {command: scores(run, command) for command in expected["scores"]}
    assert list(differences(expected["scores"], scored)) == []


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_pack_gives_the_same_answers(name):
    stored, expected = RELEASE / name, recorded(name)
    assert seals_by_task(stored) == expected["seals"]
    assert_same_logits(stored, expected["logits"], tolerance=1e-4)
    assert list(differences(expected["pack_commands"], pack_outputs(stored))) == []


@pytest.mark.parametrize("name", RUNS)
def test_stored_results_are_read_whole(name):
    stored, run = results(RELEASE / name), load_run(RELEASE / name)
    assert run.finished
    assert list(differences(stored, run.results)) == []
    assert tables.tasks_table(run)["top1"].to_dict() == {t: v["top1"] for t, v in stored["tasks"].items()}
    assert len(run.curves()) == stored["epochs"]["done"]

"""Checkpoints, packs and results of both releases open whole, and the outputs keep their keys."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from promises.outputs import RELEASE, logits_by_task, metrics, pack_outputs, scores, seals_by_task
from support import ON_A_BASE, TASKS, TRUSTED_CKPT, cli, fit, results, write_images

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
    assert cli("fit", *TRUSTED_CKPT, run / "last.ckpt") == 0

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


LATER = sorted(path.parent for path in RELEASE.with_name("release-8ff319b").glob("*/stopped.ckpt"))


@pytest.mark.parametrize("stored", LATER, ids=lambda path: path.name)
def test_a_run_of_8ff319b_keeps_its_optimisers_rates_and_held_out_images(stored):
    for seed, task in enumerate("ab"):
        write_images(f"images/{task}", count=10, seed=seed)
    Path("run").mkdir()
    shutil.copy(stored / "stopped.ckpt", "run/last.ckpt")
    resume = ["fit", *TRUSTED_CKPT, "run/last.ckpt"]
    assert cli(*resume, "--trainer.max_epochs", 2) == 0  # From here on, it has a plan of its own.
    assert cli(*resume) == 0
    assert_same_logits("run", results(stored, "logits.json"), tolerance=1e-3)
    expected = {**results(stored), "arguments": {}, "resolved": {}}
    for task in expected["tasks"].values():
        task.pop("mistaken_for", None)  # Statistics are blurred now.
    assert list(differences(expected, results("run"))) == []
    for old, new in zip(metrics(stored), metrics("run"), strict=True):
        assert (new["step"], float(new["lr"])) == (old["step"], pytest.approx(float(old["lr"])))
    assert load_run(stored).finished


def test_the_changelogs_upgrade_steps_give_the_old_result():
    stored = RELEASE.with_name("release-8ff319b") / "mask-lr-alone"
    upgraded = {
        "model.adapter": "mask",
        "model.lr": 0.01,
        "model.mask_lr": 0.1 / 10,
        "model.norm_lr": 0.003 / 10,
    }
    run = fit("run", {**ON_A_BASE, "data.tasks": TASKS[:2], **upgraded})
    assert_same_logits(run, results(stored, "logits.json"), tolerance=1e-3)

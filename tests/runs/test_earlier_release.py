"""A run with jobs, and a study, that 8ff319b was stopped in go on under the same command."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT, cli, logits, published_net, refusal, results, write_images

from packlight.inference.pack import open_pack
from packlight.report import tables
from packlight.report.runs import load_runs
from packlight.training import settings

STOPPED = ROOT / "tests/fixtures/stopped-in-8ff319b"
MADE = results(STOPPED, "made.json")
JOBS, STUDY = MADE["commands"]["jobs"], MADE["commands"]["study"]


@pytest.fixture(autouse=True)
def stopped(isolated, launched, monkeypatch):
    def as_published(pretrained=False):
        """The stand-in's statistics are rounded differently by each CPU, and the base's seal covers them."""
        network, base = published_net(pretrained), open_pack(STOPPED / "jobs/pack.safetensors").contents
        network.load_state_dict(base.shared | base.weights if pretrained else {}, strict=False)
        return network

    monkeypatch.setattr("support.published_net", as_published)
    for seed, task in enumerate("abcde"):
        write_images(f"images/{task}", count=10, seed=seed)
    for name in MADE["commands"]:
        shutil.copytree(STOPPED / name, name)


def files_in(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def assert_as_in_the_release(folder, tasks):
    for task in tasks:
        expected, found = MADE["tasks"][task], results(folder)
        torch.testing.assert_close(logits(folder, task), torch.tensor(expected["logits"]), rtol=0, atol=1e-3)
        assert found["tasks"][task]["samples"] == expected["samples"]
        assert found["fingerprints"][task] == MADE["fingerprints"][task]


def test_jobs_end_the_begun_tasks_as_the_release_would_have(capsys):
    assert "stopped at a limit" in refusal(capsys, *JOBS, "--trainer.max_epochs", 2)  # It has a new record.
    assert cli(*JOBS) == 0
    found = results("jobs")
    assert found["finished"]
    assert_as_in_the_release("jobs", "abcd")
    # No task is scored on images that it has trained on, and no plan is shown that it did not follow.
    assert all(task["samples_without_task"] == task["samples"] for task in found["tasks"].values())
    assert found["fingerprints"]["e"] != MADE["fingerprints"]["e"]
    assert "plan" not in found
    assert cli("report", "jobs") == 0


def test_jobs_refuse_other_settings_images_and_sizes_and_change_no_file(capsys, monkeypatch):
    before = files_in("jobs")
    assert "'model.lr' was 0.05" in refusal(capsys, *JOBS, "--model.lr", 0.5)
    with monkeypatch.context() as patch:
        patch.setattr(settings, "fitting_size", lambda _, size: size + 2)  # As for patches of 5 pixels.
        assert "at 8 pixels, and new tasks get 10" in refusal(capsys, *JOBS)
    write_images("images/c", count=10, seed=9)
    assert "task 'c' have changed" in refusal(capsys, *JOBS)
    assert files_in("jobs") == before


def test_a_job_that_fails_keeps_the_releases_checkpoint(capsys):
    mismatch = ["--model.overrides", "[{task: c, epochs: 3}]"]
    assert "'c', 'd': the checkpoint does not match" in refusal(capsys, *JOBS, *mismatch)
    assert cli(*JOBS) == 0
    assert_as_in_the_release("jobs", "abcd")


def test_a_study_goes_on_and_keeps_apart_what_was_held_out_differently():
    assert cli(*STUDY) == 0
    for variant in ("order-1", "order-2"):
        assert_as_in_the_release(f"study/{variant}/seed0", "abc")
    assert results("study/order-3/seed0")["finished"]
    assert sum("data #2" in str(label) for label in tables.methods_table(load_runs("study")).index) == 1


def test_a_study_is_refused_if_its_backbone_has_become_pretrained(capsys):
    backbone = ["--model.backbone", "resnet18.a1_in1k"]
    Path("study/study.json").write_text(json.dumps({"format_version": 1, "settings": [backbone]}))
    before = files_in("study")
    assert "'model.pretrained' was false." in refusal(capsys, "study", "order", "--out", "study", *backbone)
    assert files_in("study") == before

import csv
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from support import (
    DROPOUT_NET,
    TRUSTED_CKPT,
    cli,
    fit,
    fit_args,
    pack_bytes,
    pack_of,
    refusal,
    results,
    start,
    wait_for,
)

from packlight.training.callbacks import checkpoints
from packlight.training.module import TaskModule


def curves(folder):
    with Path(folder, "metrics.csv").open() as file:
        return [{**row, "seconds": None} for row in csv.DictReader(file)]


@pytest.fixture
def every_checkpoint(monkeypatch):
    """Keeps a copy of each last.ckpt that is written."""
    copies, write = [], checkpoints.write_atomically

    def keep(path, content):
        write(path, content)
        copies.append(shutil.copy(path, f"{len(copies)}.ckpt"))

    monkeypatch.setattr(checkpoints, "write_atomically", keep)
    return copies


def test_every_checkpoint_leads_to_the_same_pack_and_curves(every_checkpoint):
    whole = fit("whole", DROPOUT_NET)
    assert len(every_checkpoint) == 10
    for epoch, checkpoint in enumerate(list(every_checkpoint)):
        assert cli("fit", *TRUSTED_CKPT, checkpoint, "--trainer.default_root_dir", f"from{epoch}") == 0
        assert pack_bytes(f"from{epoch}") == pack_bytes(whole), epoch
        assert curves(f"from{epoch}") == curves(whole)
        assert results(f"from{epoch}")["accuracy_matrix"] == results(whole)["accuracy_matrix"]


@pytest.mark.parametrize(
    "settings",
    [
        {"model.norm": "per_task", "model.optimizer": "AdamW", "trainer.accumulate_grad_batches": 2},
        {"model.optimizer": "Muon"},
        {"trainer.precision": "64-true"},
        {"trainer.precision": "bf16-mixed", "trainer.check_val_every_n_epoch": 3},
    ],
    ids=["adamw", "muon", "float64", "bf16"],
)
def test_a_run_stopped_by_max_epochs_goes_on(settings, capsys):
    fit("stopped", {**settings, "trainer.max_epochs": 4})
    assert "Stopped after 4 of 9 epochs" in capsys.readouterr().out
    assert not results("stopped")["finished"]
    assert cli("fit", *TRUSTED_CKPT, "stopped/last.ckpt") == 0
    assert pack_bytes("stopped") == pack_bytes(fit("whole", settings))


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_run_fails_and_resumes_exactly(sent, digits_run):
    process = start(*fit_args("run", {"trainer.callbacks": [{"class_path": "support.Dawdle"}]}), output="log")
    wait_for("waiting", process)
    os.kill(process.pid, sent)
    process.join(60)
    assert process.exitcode not in (0, None)
    assert pack_of("run").tasks == ["a"]
    assert pack_bytes(fit("run", {"ckpt_path": "run/last.ckpt", "model.allow_import": True})) == pack_bytes(
        digits_run
    )


def test_divergence_names_the_task_keeps_finished_ones_and_can_be_mended(capsys, digits_run):
    wild = {"model.clip_norm": 0, "model.overrides": [{"task": "b", "lr": 1e30}]}
    error = refusal(capsys, *fit_args("run", wild))
    assert "task 'b' diverged" in error
    assert "--model.lr" in error
    assert pack_of("run").tasks == list(results("run")["tasks"]) == ["a"]
    assert cli("fit", *TRUSTED_CKPT, "run/last.ckpt", "--model.overrides", "[]") == 0
    assert pack_of("run").tasks == ["a", "b", "c"]


def test_a_new_run_leaves_an_old_one_alone(capsys, digits_run):
    shutil.copytree(digits_run, "run")
    shutil.copy("run/last.ckpt", "other.ckpt")
    before = {file: file.read_bytes() for file in Path("run").iterdir()}
    assert "already holds a run" in refusal(capsys, *fit_args("run"))
    assert "already holds a run" in refusal(capsys, *fit_args("run", {"ckpt_path": "other.ckpt"}))
    assert {file: file.read_bytes() for file in Path("run").iterdir()} == before


def test_a_users_own_config_is_not_overwritten(capsys):
    Path("config.yaml").write_text("seed_everything: 1\n")
    assert "not its own" in refusal(capsys, *fit_args("."))


@pytest.mark.parametrize(
    ("flag", "value", "named"),
    [
        ("--model.epochs", 3, "epochs"),
        ("--model.norm", "per_task", "norm"),
        ("--model.prune_ratio", 0.3, "prune_ratio"),
        ("--data.image_size", 16, "image size"),
        ("--model.optimizer", "Adam", "optimizer"),
        ("--data.tasks", "[{name: z, source: digits}]", "tasks"),
    ],
)
def test_a_checkpoint_that_does_not_match_is_refused(flag, value, named, capsys, digits_run):
    shutil.copytree(digits_run, "run")
    assert f"in its {named}" in refusal(capsys, "fit", *TRUSTED_CKPT, "run/last.ckpt", flag, value)
    assert Path("run/config.yaml").read_text() == (digits_run / "config.yaml").read_text()


def test_a_checkpoint_from_inside_an_epoch_is_refused(capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            TaskModule, "on_train_batch_end", lambda self, *_: self.trainer.save_checkpoint("mid.ckpt")
        )
        fit("run", {"trainer.max_epochs": 1})
    assert "middle of an epoch" in refusal(capsys, "fit", *TRUSTED_CKPT, "mid.ckpt")


def test_a_changed_weight_in_a_checkpoint_breaks_the_seal(capsys, digits_run):
    checkpoint = torch.load(digits_run / "last.ckpt", weights_only=True)
    checkpoint["state_dict"]["backbone.block1.conv.weight"] *= 1.001
    torch.save(checkpoint, "last.ckpt")
    assert "seal of task 'a' is broken" in refusal(capsys, "test", *TRUSTED_CKPT, "last.ckpt")

"""Requeued jobs, URLs and checkpoint plugins. SLURM is its variables, its signal and a stand-in scontrol."""

import os
import signal
from pathlib import Path

import fsspec
import pandas
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from support import (
    ON_A_BASE,
    TASKS,
    TRUSTED_CKPT,
    cli,
    fit,
    fit_args,
    pack_bytes,
    python_fit,
    refusal,
    results,
    start,
    wait_for,
)

from packlight import PacklightError

JOB = {"SLURM_JOB_ID": "41", "SLURM_JOB_NAME": "fit", "SLURM_NTASKS": "1", "SLURM_NODEID": "0"}
JOB |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "0"}


@pytest.fixture
def slurm():
    """The file to which scontrol writes what it is asked."""
    Path("bin").mkdir()
    Path("bin/scontrol").write_text(f'#!/bin/sh\necho "$@" > "{Path.cwd()}/asked"\n')
    Path("bin/scontrol").chmod(0o755)
    os.environ |= {**JOB, "PATH": f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}"}
    return Path("asked")


def seconds(run):
    return list(pandas.read_csv(run / "metrics.csv")["seconds"])


def test_a_requeued_job_finds_its_folder_and_goes_on(slurm, digits_run):
    args = fit_args(..., {"trainer.callbacks": ["support.Dawdle"]})
    process = start(*args, output="log")
    wait_for(Path("waiting"), process)
    os.kill(process.pid, signal.SIGUSR1)
    wait_for(slurm, process)
    process.terminate()
    process.join(60)
    (run,) = Path("runs").iterdir()
    before = seconds(run)
    assert slurm.read_text() == "requeue 41\n"

    os.environ["SLURM_RESTART_COUNT"] = "1"
    assert cli(*args) == 0
    assert list(Path("runs").iterdir()) == [run]
    assert pack_bytes(run) == pack_bytes(digits_run)
    assert seconds(run)[:4] == before  # Those epochs were not run again.


def test_the_fits_of_one_job_have_a_folder_each(slurm):
    for seed in (0, 0, 1):
        assert cli(*fit_args(..., {"seed_everything": seed, "trainer.max_epochs": 1})) == 0
    assert sorted(results(run)["seed"] for run in Path("runs").iterdir()) == [0, 0, 1]


def test_workers_that_torchrun_starts_again_go_on(digits_run):
    fit("run", {"trainer.max_epochs": 4})
    os.environ["TORCHELASTIC_RESTART_COUNT"] = "1"
    assert pack_bytes(fit("run")) == pack_bytes(digits_run)


def test_a_requeued_python_script_goes_on_from_the_last_whole_epoch(slurm):
    class Preempted(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.current_epoch == 4:
                signal.raise_signal(signal.SIGUSR1)
                raise TimeoutError

    class Epochs(Callback):
        def on_train_epoch_start(self, trainer, _):
            trained.append(trainer.current_epoch)

    with pytest.raises(TimeoutError):
        python_fit("run", callbacks=[Preempted()])
    trained = []
    python_fit("run", callbacks=[Epochs()])
    python_fit("whole")
    assert trained == [4, 5]
    assert pack_bytes("run") == pack_bytes("whole")


@pytest.mark.parametrize("url", ["s3://bucket/run", "file:///run", "simplecache::gs://bucket/run"])
def test_a_url_never_becomes_a_folder(url, capsys, digits_run):
    assert "is a URL" in refusal(capsys, *fit_args(url))
    assert "is a URL" in refusal(capsys, "fit", *TRUSTED_CKPT, f"{url}/last.ckpt")
    pack = digits_run / "pack.safetensors"
    assert "is a URL" in refusal(capsys, "extract", pack, "--task", "a", "--out", f"{url}/a.safetensors")
    assert "is a URL" in refusal(capsys, "report", digits_run, "--out", f"{url}/a.html")
    with pytest.raises(PacklightError, match="is a URL"):
        python_fit(url)
    assert not list(Path().iterdir())


def test_a_users_own_checkpoints_may_go_to_a_url():
    python_fit("run", callbacks=[ModelCheckpoint("memory://kept", filename="own")])
    with fsspec.open("memory://kept/own.ckpt") as file:
        assert torch.load(file)["packlight"]["position"]["epochs"] == 6
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_a_users_checkpoint_plugin_is_kept():
    class Noting(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            written.append(Path(path).name)
            super().save_checkpoint(checkpoint, path, storage_options)

    written = []
    python_fit("run", plugins=[Noting()], enable_checkpointing=False)
    assert written == ["last.ckpt"] * 7


def test_writing_in_the_background_is_refused_beside_a_journal(capsys):
    many = [{**TASKS[0], "name": f"task{number}"} for number in range(17)]
    settings = {**ON_A_BASE, "data.tasks": many, "trainer.plugins": ["AsyncCheckpointIO"]}
    assert "AsyncCheckpointIO cannot serve" in refusal(capsys, *fit_args("run", settings))

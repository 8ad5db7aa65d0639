import os
import signal
import subprocess
import time
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import (
    ON_A_BASE,
    SMALL,
    TASKS,
    cli,
    fit,
    fit_args,
    flags,
    pack_bytes,
    pack_of,
    process_args,
    refusal,
    results,
    start,
    write_images,
)

from packlight.report.runs import load_runs
from packlight.runs import slurm
from packlight.runs.placement import Placement

JOBS = {**ON_A_BASE, "jobs": 2}
DIVERGES = {"task": "a", "lr": 1e38}
TRAINER = {"accelerator": "auto", "devices": "auto", "num_nodes": 1}


@pytest.fixture(scope="module")
def in_sequence(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("sequence") / "run", ON_A_BASE)


def jobs_of(commands):
    return [Path(args[args.index("--out") + 1]).name for args in commands]


def without_times(value):
    if isinstance(value, dict):
        return {key: without_times(inner) for key, inner in value.items() if key != "seconds"}
    return value


def assert_same_run(one, other):
    assert pack_bytes(one) == pack_bytes(other)
    assert without_times(results(one)) == without_times(results(other))
    # How often a run validates follows from the sizes of all its tasks.
    columns = ["epoch", "step", "task", "phase", "train_loss", "lr"]
    assert pd.read_csv(f"{one}/metrics.csv")[columns].equals(pd.read_csv(f"{other}/metrics.csv")[columns])
    assert Path(one, "config.yaml").read_text() == Path(other, "config.yaml").read_text()


def wait_for(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.long
def test_local_processes_stop_with_their_command_and_give_the_tensors_of_a_sequence(launched):
    settings = {**ON_A_BASE, "data.tasks": TASKS[:2]}
    Path("holding.py").write_text(
        "import time, lightning\n"
        "class Hold(lightning.pytorch.Callback):\n"
        "    def on_train_batch_end(self, trainer, *_):\n"
        "        time.sleep(0.5 * trainer.current_epoch)\n"
    )
    held = {"jobs": 2, "trainer.callbacks": [{"class_path": "holding.Hold"}]}
    command = start(*fit_args("run", settings | held), output="first")
    wait_for(lambda: any(Path("run/jobs").glob("*/results.json")) or not command.is_alive())
    assert command.is_alive(), Path("first.stderr").read_text()
    command.kill()
    wait_for(lambda: not any(Path("run/jobs").glob("*/.lock")))
    assert not all(results(job.parent)["finished"] for job in Path("run/jobs").glob("*/results.json"))
    fit("run", {**settings, "jobs": 2})
    assert_same_run("run", fit("sequence", settings))
    assert {file.name for file in Path("run/jobs").glob("*/*")} == {
        *("job.yaml", "config.yaml", "fit.log", "merged.json")
    }


@pytest.mark.long
def test_settings_by_task_reach_their_jobs(launched, digits_run, capsys):
    settings = {
        **ON_A_BASE,
        "data.tasks": [*TASKS[:2], {"name": "d", "source": "digits", "split": 4, "per_class": 5}],
        "data.order": ["d-3", "b", "a", "d-1", "d-2"],
        "model.lr": [0.01, 0.02, 0.03, 0.04, 0.05],
        "model.overrides": [{"task": "a", "epochs": 1}, {"schedule": "constant"}],
        "model.teachers": [{"task": "b", "teacher": str(digits_run / "pack.safetensors")}],
    }
    fit("run", {**settings, "jobs": 1})
    assert jobs_of(launched) == ["1-d-3", "3-a", "5-d-2"]
    assert "mean top-1" in capsys.readouterr().out
    assert_same_run("run", fit("sequence", settings))
    assert cli("report", "run") == 0


def test_tasks_are_added_to_a_pack_and_updated_in_place(launched, in_sequence):
    settings = {
        **ON_A_BASE,
        "model.pack": in_sequence / "pack.safetensors",
        "model.update": ["b", "a"],
        "data.tasks": [
            {**TASKS[2], "name": "new"},
            {**TASKS[1], "per_class": 9},
            {**TASKS[0], "per_class": 7},
        ],
    }
    fit("run", {**settings, "jobs": "auto"})
    assert pack_of("run").tasks == ["a", "b", "c", "new"]
    assert_same_run("run", fit("sequence", settings))


@pytest.mark.long
def test_a_failed_task_loses_no_other_and_can_be_mended(launched, capsys):
    more = [{**TASKS[1], "name": f"more {number}", "per_class": 4} for number in range(2)]
    settings = {**ON_A_BASE, "data.tasks": [*TASKS, *more], "model.epochs": 1, "jobs": 1}
    error = refusal(capsys, *fit_args("run", {**settings, "model.overrides": [DIVERGES]}))
    assert "1 of 5 tasks did not finish.\n'a': task 'a' diverged" in error
    assert "Its log is run/jobs/1-a/fit.log" in error
    assert list(results("run")["tasks"]) == pack_of("run").tasks == ["b", "c", *(t["name"] for t in more)]
    assert not results("run")["finished"]
    assert "other settings: 'model.lr'" in refusal(capsys, *fit_args("run", {**settings, "model.lr": 0.5}))
    assert "--jobs" in refusal(capsys, *fit_args("run", {**settings, "jobs": ...}))
    launched.clear()
    fit("run", settings)
    fit("run", settings)
    assert jobs_of(launched) == ["1-a"]
    assert_same_run("run", fit("sequence", {**settings, "jobs": ...}))


def test_jobs_resume_after_a_limit_or_an_interrupt(launched, in_sequence, capsys, monkeypatch):
    assert "stopped at a limit" in refusal(capsys, *fit_args("run", {**JOBS, "trainer.max_epochs": 1}))
    with monkeypatch.context() as patch:  # After the pack is written, and before anything says so.
        patch.setattr(
            "packlight.runs.merged_run.write_atomically", lambda *_: signal.raise_signal(signal.SIGINT)
        )
        assert cli(*fit_args("run", JOBS)) == 130
    assert "interrupted. The same command continues the run." in capsys.readouterr().err
    Path("run").rename("moved")
    fit("moved", JOBS)
    assert jobs_of(launched) == ["1-a", "2-b", "3-c"] * 2
    assert all("--ckpt_path" in args for args in launched[3:])
    assert_same_run("moved", in_sequence)


def test_images_may_move_but_not_change(launched, capsys):
    write_images("here/pets")
    settings = {**JOBS, "data.tasks": [{"name": "pets", "root": "pets"}], "data.root": "here"}
    refusal(capsys, *fit_args("run", {**settings, "trainer.max_epochs": 1}))
    Path("here").rename("there")
    fit("run", {**settings, "data.root": "there"})
    write_images("there/pets", seed=1)
    assert "task 'pets' have changed" in refusal(capsys, *fit_args("run", {**settings, "data.root": "there"}))


WRONG = [
    ({"model.base": False}, "only on a base"),
    ({"model": "FineTune"}, "this is FineTune"),
    ({"jobs": "many"}, "--jobs must be auto"),
    ({"trainer.devices": 2}, "one device"),
    ({"trainer.fast_dev_run": True}, "fast_dev_run"),
    (
        {"trainer.logger": {"class_path": "CSVLogger", "init_args": {"save_dir": "x", "version": 1}}},
        "fixed id",
    ),
    ({"trainer.default_root_dir": "run/%j"}, "without %"),
    ({"model.lr": [0.1]}, "each of the 3 tasks"),
    ({"data.tasks": [TASKS[0], {"name": "x", "root": "broken"}]}, "0.png"),
    ({"slurm": "{partitoin: gpu}"}, "'partition'"),
    ({"slurm": "{time: 4:00:00}"}, "minutes"),
    ({"slurm": "{nodes: 2}"}, "nodes must be 1"),
    ({"slurm": "gpu"}, "takes settings like"),
    ({"slurm": "{}"}, "needs SLURM's sbatch"),
]


@pytest.mark.parametrize(("settings", "cause"), WRONG, ids=[cause for _, cause in WRONG])
def test_what_jobs_cannot_do_is_refused_before_any_starts(settings, cause, launched, capsys):
    os.environ["PATH"] = str(Path.cwd())
    (write_images("broken") / "cat/0.png").write_bytes(b"not an image")
    assert cause in refusal(capsys, *fit_args("run", {**JOBS, **settings}))
    assert not launched
    assert not Path("run").exists()


def test_help_shows_the_flags(capsys):
    with pytest.raises(SystemExit):
        cli("fit", "--help")
    printed = capsys.readouterr().out
    assert "--jobs N" in printed
    assert "--slurm SETTINGS" in printed


def test_each_job_gets_a_gpu_or_its_share_of_the_threads(monkeypatch):
    def slots(jobs, fits, key, **trainer):
        return [slot[key] for slot in Placement.of(jobs, None).slots(fits, TRAINER | trainer)]

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    os.environ["CUDA_VISIBLE_DEVICES"] = "3,GPU-1f"
    assert slots("auto", 5, "CUDA_VISIBLE_DEVICES") == ["3", "GPU-1f"]
    assert slots(3, 5, "CUDA_VISIBLE_DEVICES") == ["3", "GPU-1f", "3"]
    assert slots(0, 20, "OMP_NUM_THREADS", accelerator="cpu") == ["1"] * 8
    assert slots(0, 2, "OMP_NUM_THREADS", accelerator="cpu") == ["4"] * 2
    os.environ["OMP_NUM_THREADS"] = "8"
    assert slots(2, 5, "OMP_NUM_THREADS") == ["8"] * 2


@pytest.mark.long
def test_the_runs_of_a_study_go_out_as_jobs(launched, capsys):
    shared = flags({**SMALL, "model.epochs": 1, "data.tasks": TASKS[:2]})
    study = ["study", "order", "--seeds", 4, "--jobs", 2, *shared]
    assert "learning rate" in refusal(capsys, *study, "--model.lr", -1)
    assert not launched
    assert "did not finish" in refusal(capsys, *study, "--trainer.max_epochs", 1)
    assert cli(*study) == 0
    assert len(launched) == 4
    assert [list(run.tasks) for run in load_runs("runs/order")] == [["a", "b"], ["b", "a"]]
    alone = fit("alone", {"model.epochs": 1, "data.tasks": TASKS[:2], "seed_everything": 4})
    assert pack_bytes("runs/order/order-1/seed4") == pack_bytes(alone)


# sbatch runs the script in the background, with variables that would make Lightning wait for another rank.
FAKE_SLURM = {
    "sbatch": """grep -q partition=none "$1" && echo "invalid partition" >&2 && exit 1
cp "$1" submitted.sh
SLURM_JOB_ID=$$ SLURM_NTASKS=2 SLURM_PROCID=0 SLURM_LOCALID=0 bash "$1" >> slurm.log 2>&1 &
echo "Submitted batch job $$"
""",
    "srun": 'shift 5; exec "$@"',
    "sacct": "echo 'JobID|State|NodeList'",
    "scancel": "",
}


@pytest.mark.long
def test_slurm_is_one_setting(in_sequence, capsys):
    Path("bin").mkdir()
    for name, script in FAKE_SLURM.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}")
        Path("bin", name).chmod(0o755)
    os.environ["PATH"] = f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}"
    os.environ |= process_args()["env"]
    settings = {**ON_A_BASE, "data.order": ["b"]}
    assert "invalid partition" in refusal(
        capsys, *fit_args("a run", {**settings, "slurm": "{partition: none}"})
    )
    fit("a run", {**settings, "slurm": "{partition: gpu, mem_gb: 8}"})
    assert pack_of("a run").task("b").seal == pack_of(in_sequence).task("b").seal
    assert {"#SBATCH --partition=gpu", "#SBATCH --time=720", "#SBATCH --mem=8G"} <= set(
        Path("submitted.sh").read_text().splitlines()
    )


@pytest.mark.parametrize("state", ["SUSPENDED", "CONFIGURING", "REQUEUE_HOLD", "RESIZING", "STOPPED"])
def test_a_job_that_slurm_has_paused_has_not_ended(state, monkeypatch):
    kind = slurm.Executor.job_class
    monkeypatch.setattr(kind, "watcher", type(kind.watcher)())
    job = kind(Path.cwd(), "7")
    for found, ended in ((state, False), ("RUNNING", False), ("CANCELLED by 5", True)):
        monkeypatch.setattr(subprocess, "check_output", lambda *_, now=found, **__: f"JobID|State\n7|{now}")
        kind.watcher.update()
        assert job.done() == ended


def test_patience_gives_the_same_pack_side_by_side(launched):
    patient = {**ON_A_BASE, "data.tasks": TASKS[:2], "model.epochs": 9, "model.patience": 1}
    together, apart = fit("together", patient), fit("apart", {**patient, "jobs": 2})
    assert pack_bytes(apart) == pack_bytes(together)
    assert results(apart)["epochs"] == results(together)["epochs"]

"""However two ranks are started, they give the same pack."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from recipes import PACKS
from support import (
    TWO_RANKS,
    VARIABLES,
    command,
    fit,
    fit_args,
    fork,
    forked,
    in_workers,
    logits,
    meeting_place,
    pack_bytes,
    process_args,
    python_fit,
    refusal,
    results,
    together,
)

from packlight import PacklightError

QUICK = [
    ("ddp_spawn", "scratch"),
    ("ddp_notebook", "taught"),
    ("ddp_notebook", "lowrank"),
    ("nodes", "lowrank"),
    ("srun", "scratch"),
]


def torchrun(args):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    launcher += [f"--master-port={meeting_place()['MASTER_PORT']}", "-m", "packlight"]
    return subprocess.run([*launcher, *args], env=os.environ | VARIABLES, capture_output=True, text=True)


def nodes(args):
    """The second has a disk of its own, which must stay empty."""
    Path("second").mkdir()
    each = [{"NODE_RANK": "0"}, {"NODE_RANK": "1", "PWD": str(Path("second").absolute())}]
    done = together([*args, "--trainer.num_nodes=2", "--trainer.devices=1", "--trainer.strategy=ddp"], each)
    assert not list(Path("second").iterdir())
    return done


def srun(args):
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "fit", "SLURM_NTASKS": "2", "SLURM_NODEID": "0"}
    job["SLURM_NTASKS_PER_NODE"] = "2"
    each = [{**job, "SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    return together([*args, "--trainer.devices=2"], each)


LAUNCHERS = {
    "ddp": lambda args: command(*args, "--trainer.devices=2", "--trainer.strategy=ddp"),
    "ddp_spawn": lambda args: forked(*args, "--trainer.devices=2", "--trainer.strategy=ddp_spawn"),
    "ddp_notebook": lambda args: forked(*args, "--trainer.devices=2", "--trainer.strategy=ddp_notebook"),
    "torchrun": torchrun,
    "nodes": nodes,
    "srun": srun,
}


@pytest.fixture(scope="module")
def by_hand(tmp_path_factory):
    """The run of a recipe whose two ranks were started one by one."""
    folder, checked = tmp_path_factory.mktemp("ranks"), {"trainer.callbacks": ["support.SendsNoBuffers"]}

    def run(recipe):
        if not (folder / recipe).exists():
            fit(folder / recipe, {**PACKS[recipe], **TWO_RANKS, **checked})
        return folder / recipe

    return run


@pytest.mark.parametrize(
    ("launcher", "recipe"),
    [
        pytest.param(launcher, recipe, marks=() if (launcher, recipe) in QUICK else pytest.mark.slow)
        for launcher in LAUNCHERS
        for recipe in PACKS
    ],
)
@pytest.mark.long
def test_every_launcher_gives_the_same_pack_in_one_folder(launcher, recipe, by_hand):
    done = LAUNCHERS[launcher](fit_args(..., {**PACKS[recipe], "model.step_epochs": 3}))
    assert done.returncode == 0, done.stderr
    (run,) = Path("runs").iterdir()
    assert results(run)["devices"] == 2
    assert pack_bytes(run) == pack_bytes(by_hand(recipe))
    assert done.stderr.count("Ignoring model.step_epochs") == done.stdout.count("Files in") == 1


@pytest.mark.slow
def test_a_fork_after_work_on_several_threads_does_not_hang():
    settings = {**PACKS["lowrank"], "data.image_size": 64, "trainer.strategy": "ddp_notebook"}
    program = process_args(*fit_args("run", {**settings, "trainer.devices": 2, "trainer.max_epochs": 1}))
    program["env"]["OMP_NUM_THREADS"] = "2"
    assert subprocess.run(**program, timeout=120).returncode == 0


def test_slurms_tasks_must_be_given_by_node(capsys):
    os.environ |= {"SLURM_NTASKS": "2"}
    assert "--ntasks-per-node=2" in refusal(capsys, *fit_args("run"))


def test_a_workers_error_is_the_commands():
    wild = {"model.clip_norm": 0, "model.lr": 1e30}
    done = LAUNCHERS["ddp_notebook"](fit_args("run", wild))
    assert done.returncode == 1
    assert "packlight: error: task 'a' diverged" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("strategy", ["ddp_notebook", pytest.param("ddp_spawn", marks=pytest.mark.slow)])
def test_in_python_the_module_has_what_its_workers_learnt(strategy):
    process = fork(in_workers, strategy, str(Path.cwd()))
    process.join(200)
    assert process.exitcode == 0
    found = torch.load("found.pt")
    assert all(torch.equal(found[task], logits("run", task)) for task in "ab")
    assert results("run", "results-validate.json")["mean_top1"] == results("run")["mean_top1"]


@pytest.mark.parametrize(
    "strategy",
    ["fsdp", "deepspeed_stage_2", {"class_path": "ModelParallelStrategy"}, {"class_path": "FSDPStrategy"}],
)
def test_strategies_that_split_weights_are_refused(strategy, capsys):
    assert "splits each weight" in refusal(capsys, *fit_args("run", {"trainer.strategy": strategy}))
    assert not Path("run").exists()


def test_so_is_a_users_subclass_of_one():
    class Own(ModelParallelStrategy):
        pass

    with pytest.raises(PacklightError, match="splits each weight"):
        python_fit("run", strategy=Own(), devices=1)


@pytest.mark.parametrize(
    ("variables", "devices"),
    [
        ({"TORCHELASTIC_RUN_ID": "x", "RANK": "0", "LOCAL_RANK": "0", "GROUP_RANK": "0"}, 1),
        ({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}, 2),
    ],
)
def test_another_number_of_processes_than_devices_is_refused(variables, devices, capsys):
    os.environ |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "SLURM_NODEID": "0", **variables}
    assert "the launcher started" in refusal(capsys, *fit_args("run", {"trainer.devices": devices}))

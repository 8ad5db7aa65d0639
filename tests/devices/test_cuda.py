"""What must hold on a real GPU. `pytest -m cuda` runs it."""

import os
import signal
from pathlib import Path

import pytest
import torch
import yaml
from recipes import PACKS, RECIPES
from support import (
    DROPOUT_NET,
    ON_A_BASE,
    PACK_KINDS,
    TRUSTED_CKPT,
    VARIABLES,
    WITNESS,
    cli,
    fit_args,
    forked,
    logits,
    pack_bytes,
    probe,
    random_pack,
    results,
    start,
    together,
    unchanged,
    wait_for,
    write_images,
)
from torch.utils._pytree import tree_leaves

from packlight import load_pack
from packlight.inference.shared_backbone import SharedBackbone
from packlight.networks.backbones import BackboneSpec
from packlight.seeds import seeded

pytestmark = pytest.mark.cuda

# With `devices: auto` and several GPUs, Lightning would start the other ranks by running pytest again.
ONE_GPU = {"trainer.accelerator": "cuda", "trainer.devices": 1}
ON_GPU = {**ONE_GPU, "trainer.deterministic": True}
PRECISIONS = ["32-true", "bf16-mixed", "16-mixed"]


@pytest.fixture(autouse=True)
def plain_algorithms_afterwards():
    yield
    torch.use_deterministic_algorithms(False)
    torch.cuda.set_sync_debug_mode(0)


def fit(folder, settings):
    """Fit in this process. `support.fit` would fork, because `devices` is set."""
    assert cli(*fit_args(folder, settings)) == 0
    return Path(folder)


def whole_and_resumed(settings):
    fit("resumed", {**settings, "trainer.max_epochs": 1})
    assert cli("fit", *TRUSTED_CKPT, "resumed/last.ckpt") == 0
    return fit("whole", settings), Path("resumed")


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_resumes_exactly_and_old_tasks_stay(recipe, precision):
    watched = WITNESS if recipe in PACKS else {}
    runs = whole_and_resumed({**RECIPES[recipe], **watched, **ON_GPU, "trainer.precision": precision})
    whole, resumed = ([file.read_bytes() for file in sorted(run.rglob("*.safetensors"))] for run in runs)
    assert whole and whole == resumed
    if watched:
        assert unchanged("whole") == [True] * 2


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_task_on_a_base_learns_and_owes_nothing_to_those_before_it(precision):
    settings = {**ON_A_BASE, **ON_GPU, "trainer.precision": precision, "model.epochs": 4}
    together, alone = fit("together", settings), fit("alone", {**settings, "data.order": ["c"]})
    assert results(together)["mean_top1"] > 0.8
    assert torch.equal(logits(together, "c"), logits(alone, "c"))


@pytest.mark.parametrize("setting", ["compile", "cuda_graphs"])
@pytest.mark.parametrize("recipe", ["scratch", "lowrank", "mask", "taught"])
def test_compiled_runs_resume_exactly_and_old_tasks_stay(recipe, setting):
    torch.compiler.reset()
    settings = {**RECIPES[recipe], **WITNESS, **ON_GPU, f"model.{setting}": True}
    whole, resumed = whole_and_resumed({**settings, "trainer.precision": "bf16-mixed"})
    assert unchanged(whole) == unchanged(resumed) == [True] * 2
    assert pack_bytes(whole) == pack_bytes(resumed)


def test_images_on_the_host_give_the_same_pack():
    settings = {**ON_GPU, "data.augment": ["crop", "flip"]}
    assert pack_bytes(fit("host", {**settings, "data.on_device": False})) == pack_bytes(fit("gpu", settings))


def test_streamed_images_give_the_same_pack():
    settings = {**ON_GPU, "data.tasks": [{"name": "pets", "root": str(write_images("pets", count=30))}]}
    streamed = fit("streamed", {**settings, "data.memory_gb": 0, "data.workers": 2})
    assert pack_bytes(streamed) == pack_bytes(fit("held", settings))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("recipe", ["scratch", "scratch-masks", "lowrank", "mask", "VIDStudent", "LwF"])
def test_no_step_waits_for_the_gpu(recipe, precision):
    guard = {"trainer.callbacks": [{"class_path": "support.NeverWaits"}], "data.batch_size": 8}
    settings = {**RECIPES[recipe], "model.prune_steps": ..., **guard, "trainer.precision": precision}
    assert results(fit("run", {**settings, **ONE_GPU}))["finished"]


def test_a_killed_run_resumes_to_the_same_pack_and_a_cpu_opens_it():
    settings = {**DROPOUT_NET, **ON_GPU, "trainer.precision": "bf16-mixed"}
    dawdling = {"trainer.callbacks": [{"class_path": "support.Dawdle"}]}
    process = start(*fit_args("run", {**settings, **dawdling}), output="log")
    wait_for("waiting", process)
    os.kill(process.pid, signal.SIGKILL)
    process.join()
    assert cli("fit", *TRUSTED_CKPT, "run/last.ckpt") == 0
    assert pack_bytes("run") == pack_bytes(fit("whole", settings))

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    done = forked("validate", *TRUSTED_CKPT, "run/last.ckpt", "--trainer.devices", 1)
    assert done.returncode == 0, done.stderr
    assert results("run", "results-validate.json")["mean_top1"] == pytest.approx(
        results("run")["mean_top1"], abs=0.02
    )


def test_the_bare_command_takes_the_gpu_in_bfloat16():
    assert cli("fit", "--trainer.devices", 1) == 0
    (run,) = Path("runs").iterdir()
    assert yaml.safe_load((run / "config.yaml").read_text())["trainer"]["precision"] == "bf16-mixed"
    assert {t.device.type for t in tree_leaves(torch.load(run / "last.ckpt")["state_dict"])} == {"cuda"}
    assert results(run)["mean_top1"] > 0.97


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_notebook"])
def test_one_rank_under_nccl_gives_the_plain_pack(strategy):
    settings = {**PACKS["lowrank"], **ON_GPU, "trainer.precision": ...}
    done = forked(*fit_args("run", {**settings, "trainer.strategy": strategy}))
    assert done.returncode == 0, done.stderr
    assert pack_bytes("run") == pack_bytes(fit("plain", settings))


@pytest.mark.parametrize("recipe", ["scratch-masks", "lowrank", "taught"])
def test_two_ranks_on_one_gpu_agree_under_synchronised_batchnorm(recipe):
    gloo = {
        "class_path": "DDPStrategy",
        "init_args": {"process_group_backend": "gloo"},
    }  # NCCL shares no GPU.
    ranks = {"trainer.strategy": gloo, "trainer.num_nodes": 2, "trainer.sync_batchnorm": True}
    settings = {**PACKS[recipe], **WITNESS, **ON_GPU, **ranks, "trainer.precision": "bf16-mixed"}
    done = together(fit_args("run", settings), [{"NODE_RANK": n} for n in "01"])
    assert done.returncode == 0, done.stderr
    assert unchanged("run") == [True] * 2
    torch.testing.assert_close(*(torch.load(f"run/b-rank{rank}.pt") for rank in "01"), rtol=0, atol=0)


def test_jobs_that_share_the_gpu_give_the_same_pack():
    settings = {**PACKS["lowrank"], **ON_GPU}
    os.environ |= VARIABLES
    assert cli(*fit_args("jobs", settings), "--jobs", 2) == 0
    assert pack_bytes("jobs") == pack_bytes(fit("in_turn", settings))


def test_seeding_covers_the_gpu_and_leaves_its_stream_alone():
    torch.zeros(1, device="cuda")
    before, drawn = torch.cuda.get_rng_state(), []
    for key in "aab":
        with seeded(key):
            drawn.append(torch.rand(3, device="cuda").tolist())
    assert drawn[0] == drawn[1] != drawn[2]
    assert torch.equal(before, torch.cuda.get_rng_state())


@pytest.mark.parametrize("kind", PACK_KINDS)
def test_the_predictor_agrees_with_the_cpu(kind, monkeypatch):
    expected = random_pack("pack", kind=kind, spec=BackboneSpec("convnet", {"widths": [32, 64]}))
    tasks, predictor = [*expected] * 2, load_pack("pack").predictor("cuda")
    predictor.logits(probe(), tasks)
    if kind == "lowrank":  # These go in one pass, and without waiting.
        monkeypatch.delattr(SharedBackbone, "_alone")
        torch.cuda.set_sync_debug_mode("error")
    found = predictor.logits(probe(), tasks)
    torch.cuda.set_sync_debug_mode(0)
    for row, task in enumerate(tasks):
        torch.testing.assert_close(found[row].cpu(), expected[task][row], atol=1e-2, rtol=1e-2)

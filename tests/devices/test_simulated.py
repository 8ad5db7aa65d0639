"""Every method and adapter on a device that has no float64, and takes no tensor from the CPU."""

import copy
import json
from pathlib import Path

import pytest
import torch
from recipes import PACKS, RECIPES
from simulated_device import DEVICE, DeviceError, simulated_mps
from support import (
    TASKS,
    TRUSTED_CKPT,
    cli,
    fit,
    fit_args,
    logits,
    pack_of,
    probe,
    random_pack,
    refusal,
    results,
    write_images,
)
from torch import nn

from packlight import PacklightError, load_pack
from packlight.distill.terms import AttentionTerm
from packlight.norm import fold_batchnorm, recalibrate

ON_DEVICE = {"trainer.accelerator": "mps"}


@pytest.fixture
def simulation():
    with simulated_mps() as simulation:
        yield simulation


@pytest.mark.parametrize(
    "fault",
    [
        lambda there: there.double(),
        lambda there: there.sum(dtype=torch.float64),
        lambda there: torch.zeros(2, dtype=torch.float64, device=there.device),
        lambda there: torch.zeros(2, dtype=torch.float64).to(there.device),
        lambda there: there.view(1, 2) + torch.ones(2),
        lambda there: torch.ones(()).add_(there.sum()),
        lambda there: torch.ones(2)[there.long()],
        lambda there: nn.Linear(2, 2)(there),
        lambda there: nn.Linear(2, 2).to(there.device)(there.cpu()),
        lambda there: there.numpy(),
        lambda there: torch.rand(2, generator=torch.Generator(), device=there.device),
    ],
)
def test_the_simulation_refuses_what_a_device_does(fault, simulation):
    there = torch.ones(2).to(DEVICE)
    assert (there[torch.tensor([0])] * torch.tensor(2.0)).cpu().double().tolist() == [2]
    with pytest.raises(DeviceError):
        fault(there)


@pytest.mark.parametrize("recipe", RECIPES)
def test_fit_resume_test_export_and_predictor(recipe, simulation):
    settings = {**RECIPES[recipe], **ON_DEVICE, "data.on_device": recipe not in ("gains", "LwF")}
    run = fit("run", {**settings, "trainer.max_epochs": 1})
    assert cli("fit", *TRUSTED_CKPT, "run/last.ckpt") == 0
    assert simulation.calls["backward"] >= 4 and results(run)["finished"]
    assert cli("validate", *TRUSTED_CKPT, "run/last.ckpt", "--trainer.accelerator", "mps") == 0
    assert results(run, "results-validate.json")["mean_top1"] == results(run)["mean_top1"]

    file = min(run.rglob("*.safetensors"))
    assert cli("export", file, "--task", "a", "--out", "a.safetensors", "--allow-import") == 0
    pack = load_pack(file, allow_import=True)
    tasks = (pack.tasks * 6)[:6]
    for row, found in enumerate(pack.predictor(DEVICE).logits(probe(), tasks)):
        assert found.device == DEVICE
        expected = pack.network(tasks[row])(probe())[row]
        torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=1e-4)
    switcher = pack.switcher().to(DEVICE).select("a")
    assert torch.equal(switcher(probe().to(DEVICE)).cpu(), pack.network("a")(probe()))


def test_the_device_trains_what_the_cpu_does(simulation):
    there, here = fit("there", {**PACKS["gains"], **ON_DEVICE}), fit("here", PACKS["gains"])
    torch.testing.assert_close(logits(there, "b"), logits(here, "b"), atol=1e-3, rtol=0)


def test_adding_a_task_and_every_command_that_takes_a_device(simulation, capsys):
    pets, pack = write_images("pets", count=12), "new/pack.safetensors"
    fit("old", {**PACKS["lowrank"], "data.tasks": TASKS[:1], **ON_DEVICE})
    added = {"model.pack": "old/pack.safetensors", "model.allow_import": True, "model.pretrained": ...}
    fit("new", {**PACKS["lowrank"], **ON_DEVICE, **added, "data.tasks": [{"name": "pets", "root": "pets"}]})
    on_device = ["--device", "mps", "--allow-import"]
    assert cli("calibrate", pack, "--task", "pets", pets, "--out", pack, *on_device) == 0
    assert cli("evaluate", pack, "--task", "pets", pets, *on_device) == 0
    fish = write_images("more", ["fish"], 12) / "fish"
    assert cli("add-class", pack, "--task", "pets", fish, "--out", pack, *on_device) == 0
    assert pack_of("new").classes("pets") == ["cat", "dog", "fish"]
    capsys.readouterr()
    assert cli("predict", pack, pets, *on_device) == 0
    assert {json.loads(line)["task"] for line in capsys.readouterr().out.splitlines()} == {"pets"}


def test_recalibrating_and_folding_keep_their_accuracy(simulation):
    torch.manual_seed(0)
    batches, norm = [1e4 + shift + torch.randn(64, 4, 5, 5) for shift in (0, 3)], nn.BatchNorm2d(4)
    recalibrate(norm.to(DEVICE), batches)
    variance, mean = torch.var_mean(torch.cat(batches).double(), (0, 2, 3))
    torch.testing.assert_close(norm.running_var.cpu(), variance.float(), rtol=1e-6, atol=0)
    torch.testing.assert_close(norm.running_mean.cpu(), mean.float(), rtol=1e-7, atol=0)

    here = recalibrate(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), [probe()])
    there = fold_batchnorm(copy.deepcopy(here).to(DEVICE), probe().to(DEVICE))
    assert torch.equal(there[0].weight.cpu(), fold_batchnorm(here, probe())[0].weight)


def test_maps_are_pooled_as_on_the_cpu(simulation):
    teacher, student = torch.rand(2, 3, 7, 12), torch.rand(2, 4, 5, 4)
    term = AttentionTerm(teacher.shape[1:], student.shape[1:])
    pooled, _ = term.sized(teacher.to(DEVICE), student.to(DEVICE))
    torch.testing.assert_close(pooled.cpu(), nn.functional.adaptive_avg_pool2d(teacher, (5, 4)))


def test_float64_is_refused_by_name(simulation, capsys):
    assert "no float64" in refusal(capsys, *fit_args("run", {**ON_DEVICE, "trainer.precision": "64-true"}))
    assert not Path("run").exists()
    random_pack("pack", dtype=torch.float64)
    with pytest.raises(PacklightError, match="float64"):
        load_pack("pack").predictor(DEVICE)

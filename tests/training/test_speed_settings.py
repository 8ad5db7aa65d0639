"""What makes a run faster must leave its results as they were. The speed itself is for benchmarks/."""

from types import SimpleNamespace

import pytest
import torch
import yaml
from support import (
    ON_A_BASE,
    TASKS,
    WITNESS,
    fit,
    fit_args,
    logits,
    pack_bytes,
    refusal,
    unchanged,
    write_images,
)
from torch._dynamo.testing import CompileCounter

from packlight import TaskData
from packlight.data.datamodule import TaskInfo
from packlight.methods.packnet_task import PackNetTask
from packlight.networks.classifier import Preprocess
from packlight.runs import hardware
from packlight.training.optimizers import build_optimizer
from packlight.training.schedule import Phase


@pytest.fixture
def compilations(monkeypatch):
    """torch.compile traces as it always does, and a counter stands in for the code generator."""
    counter, real = CompileCounter(), torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda network, mode: real(network, backend=counter))
    return counter


@pytest.mark.parametrize(("norm", "graphs"), [("per_task", 1), ("frozen", 2)])
def test_compiling_happens_once_for_each_state_of_the_norm_and_not_for_each_task(norm, graphs, compilations):
    settings = {"model.norm": norm, "data.batch_size": 14}
    assert pack_bytes(fit("compiled", {**settings, "model.compile": True})) == pack_bytes(
        fit("eager", settings)
    )
    assert compilations.frame_count == graphs


def test_a_compiled_student_gets_its_taps(digits_run, compilations):
    teacher = {"model.teacher": digits_run / "pack.safetensors", "model.teacher_task": "a"}
    settings = {"model": "VIDStudent", "data.tasks": TASKS[:1], **teacher}
    assert pack_bytes(fit("compiled", {**settings, "model.compile": True})) == pack_bytes(
        fit("eager", settings)
    )
    assert 1 <= compilations.frame_count <= 2


def test_one_graph_serves_every_mask_on_a_base(compilations):
    masked = {**ON_A_BASE, "model.adapter": "mask"}
    assert pack_bytes(fit("compiled", {**masked, "model.compile": True})) == pack_bytes(fit("eager", masked))
    assert compilations.frame_count == 1


@pytest.mark.long
def test_one_graph_serves_every_low_rank_task(compilations):
    compiled, eager = fit("compiled", {**ON_A_BASE, "model.compile": True}), fit("eager", ON_A_BASE)
    # The graph adds the factors to the weights, where eager mode runs them beside: only rounding differs.
    torch.testing.assert_close(logits(compiled, "c"), logits(eager, "c"), atol=1e-2, rtol=0)
    assert compilations.frame_count == 1


@pytest.mark.slow
def test_generated_code_holds_old_tasks():
    assert unchanged(fit("run", {**WITNESS, "model.compile": True})) == [True] * 3


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_fused_steps_are_the_plain_ones_even_if_a_gradient_comes_late(name):
    ends = []
    for args in ({}, {"fused": False}):
        torch.manual_seed(0)
        parameters = [
            torch.nn.Parameter(torch.randn(4, 3, 3, 3).to(memory_format=torch.channels_last)) for _ in "ab"
        ]
        optimizer = build_optimizer(
            Phase("t", "train", 1, 0.1, optimizer=name, optimizer_args=args), parameters
        )
        assert optimizer.defaults["fused"] == (not args)
        for used in (1, 2, 2):
            optimizer.zero_grad()
            sum(parameter.sin().sum() for parameter in parameters[:used]).backward()
            optimizer.step()
        ends.append(parameters)
    torch.testing.assert_close(*ends)


def test_wholly_frozen_parameters_get_no_gradient(monkeypatch):
    seen = {}

    def note(module, optimizer):
        seen[module.phase.task] = {key for key, p in module.backbone.named_parameters() if p.grad is not None}

    monkeypatch.setattr(PackNetTask, "on_before_optimizer_step", note)
    fit("run", {"model.prune_ratio": [0.002, 0], "data.tasks": TASKS[:2]})  # It frees none of block1's 216.
    assert seen["b"] == {"block2.conv.weight", "block3.conv.weight"}
    assert len(seen["a"]) == 9


@pytest.mark.parametrize(("capable", "precision"), [(True, "bf16-mixed"), (False, "32-true")])
def test_precision_follows_the_hardware_and_stays_on_resuming(capable, precision, monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda: capable)
    run = fit("run", {"trainer.precision": ..., "trainer.max_epochs": 2})
    assert yaml.safe_load((run / "config.yaml").read_text())["trainer"]["precision"] == precision
    monkeypatch.setattr(hardware, "has_bfloat16", lambda: not capable)
    fit("run", {"trainer.precision": ..., "ckpt_path": "run/last.ckpt"})
    assert pack_bytes(run) == pack_bytes(fit("told", {"trainer.precision": precision}))


@pytest.mark.parametrize(("native", "precision"), [(True, "bf16-mixed"), (False, "32-true")])
def test_a_gpu_gets_bfloat16_only_if_it_need_not_emulate_it(native, precision, monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda: not native)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation or native
    )
    assert hardware.default_precision("auto") == precision != hardware.default_precision("cpu")


def test_a_mac_trains_in_float32(monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert {hardware.default_precision(name) for name in ("auto", "gpu", "mps")} == {"32-true"}


def test_images_on_the_device_give_the_same_pack(digits_run, capsys):
    assert pack_bytes(fit("run", {"data.on_device": True})) == pack_bytes(digits_run)
    assert "raise data.memory_gb" in refusal(
        capsys, *fit_args("x", {"data.on_device": True, "data.memory_gb": 0})
    )
    assert "needs a CUDA device" in refusal(capsys, *fit_args("x", {"model.cuda_graphs": True}))


@pytest.mark.parametrize(
    ("device", "gpu_bytes", "settings", "stays"),
    [
        ("cuda", 1e6, {}, True),
        ("cuda", 1e5, {}, False),
        ("cuda", 1e5, {"on_device": True}, True),
        ("cuda", 1e6, {"on_device": False}, False),
        ("cuda", 1e6, {"memory_gb": 0}, False),
        ("cuda", 1e6, {"augment": lambda image: image}, False),
        ("mps", 1e6, {}, False),
    ],
)
def test_images_stay_on_a_gpu_unasked_if_they_are_few_and_need_no_host(
    device, gpu_bytes, settings, stays, monkeypatch
):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gpu_bytes)
    )
    data = TaskData([{"name": "pets", "root": str(write_images("pets"))}], **settings)
    data.serve(None, {"pets": TaskInfo(["cat", "dog"], Preprocess(32, 32))})  # 12 such images take 37 kB.
    data.stores.open("train", "val")
    assert data.stores.stay_on(torch.device(device)) == stays

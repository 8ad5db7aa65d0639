"""A base whose head gets several stages: the default recipe, on a ViT that is small enough for tests."""

import copy
import json
import re
from pathlib import Path

import onnxruntime
import pytest
import timm
import torch
from safetensors import safe_open
from support import (
    ROOT,
    TASKS,
    TRUSTED_CKPT,
    TWO_RANKS,
    cli,
    fit,
    fit_args,
    logits,
    pack_bytes,
    pack_of,
    probe,
    refusal,
    results,
    tiny_vit,
    write_images,
)

from packlight.networks.backbones import BackboneSpec, build_headless


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    return {
        "model.backbone": tiny_vit(tmp_path_factory.mktemp("vit")),
        "model.backbone_args": {"stages": [1, 3], "dynamic_img_size": True},
        "model.retrain_epochs": ...,
        "data.tasks": TASKS[:2],
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory, staged):
    return fit(tmp_path_factory.mktemp("staged") / "run", staged)


def test_features_are_timms_own_and_then_each_stages_mean_and_deviation():
    network = build_headless(BackboneSpec("resnet10t", {"stages": [2, 4]}), 32).network.eval()
    plain, images = timm.create_model("resnet10t", num_classes=0).eval(), probe(64)
    plain.load_state_dict(network.state_dict())
    maps = plain.forward_intermediates(images, intermediates_only=True)
    pooled = [one for n in (2, 4) for one in (maps[n].mean((2, 3)), maps[n].std((2, 3), correction=0))]
    twin = copy.deepcopy(network)
    network.conv1[0].weight.data.zero_()  # A copy must not run the original's layers.
    torch.testing.assert_close(twin(images), torch.cat([plain(images), *pooled], 1), atol=2e-3, rtol=0)


def test_only_the_layers_after_the_first_stage_are_adapted(run):
    parts = pack_of(run).task("a").loaded().parts
    for part in ("lowrank", "state"):
        assert {key.split(".")[1] for key in parts[part]} == {"2", "3"}
    assert results(run)["plan"]["tasks"]["a"]["augment"] == ["shift"]


def test_the_head_is_fitted_again_to_the_adapted_features(staged, run):
    """A rate that wrecks the first head's features still leaves a head that suits them."""
    wrecked = fit("wrecked", {**staged, "model.lowrank_lr": 3.0, "data.tasks": TASKS[1:2]})
    assert results(wrecked)["tasks"]["b"]["top1"] > 0.8
    assert results(run)["tasks"]["b"]["top1"] > 0.8


def test_a_task_is_the_same_alone_and_resumed(staged, run):
    alone = fit("alone", {**staged, "data.tasks": TASKS[1:2]})
    assert pack_of(alone).task("b").seal == pack_of(run).task("b").seal
    fit("stopped", {**staged, "trainer.max_epochs": 1})
    assert cli("fit", *TRUSTED_CKPT, "stopped/last.ckpt", "--trainer.max_epochs", -1) == 0
    assert pack_bytes("stopped") == pack_bytes(run)


@pytest.mark.long
def test_two_ranks_train_it(staged):
    assert results(fit("run", {**staged, **TWO_RANKS}))["tasks"]["b"]["top1"] > 0.8


@pytest.mark.parametrize("method", ["IndividualNetworks", "ClassifierOnly", "JointTraining"])
def test_baselines_take_it(staged, method):
    assert results(fit("run", {**staged, "model": method}))["tasks"]["b"]["top1"] > 0.8


@pytest.mark.parametrize(
    ("method", "rates"),
    [("PackNetTask", "gains Adam 0.00225, lowrank Adam 0.03"), ("FineTune", "0.000675, weights Adam 0.0006")],
)
def test_default_rates_stay_below_those_that_ruin_dinov2(method, rates, staged, capsys):
    fit("run", {**staged, "model": method, "model.lr": ..., "data.tasks": TASKS[:1]})
    assert rates in capsys.readouterr().out


def test_tasks_share_one_pass(run):
    predictor, tasks = pack_of(run).predictor(), list("ababab")
    for row, (task, found) in enumerate(zip(tasks, predictor.logits(probe(), tasks), strict=True)):
        torch.testing.assert_close(found, logits(run, task)[row], atol=2e-3, rtol=1e-3)
    assert list(predictor._backbone._mixes.values()) == [True]
    assert predictor.features(probe()).shape[1] == 2 * 24  # The stages do not widen the statistics.


def test_the_manuals_program_runs_an_exported_task(run):
    pack_of(run).export("a", "task.safetensors")
    (program,) = re.findall(r"```python\n(.*?stages_head.*?)```", (ROOT / "docs/packs.md").read_text(), re.S)
    with safe_open("task.safetensors", "pt") as file:
        way = json.loads(file.metadata()["preprocess"])
    mean, std = (torch.tensor(way[key]).view(3, 1, 1) for key in ("mean", "std"))
    exec(program.rpartition("```python\n")[2], scope := {"images": (probe() - mean) / std})
    torch.testing.assert_close(scope["logits"], logits(run, "a"), atol=2e-3, rtol=1e-3)


@pytest.mark.long
def test_onnx_gives_the_same_logits(run):
    pack_of(run).export("a", "task.onnx")
    (found,) = onnxruntime.InferenceSession("task.onnx").run(None, {"images": probe().numpy()})
    torch.testing.assert_close(torch.tensor(found), logits(run, "a"), atol=2e-3, rtol=1e-3)


def test_a_class_can_be_added(staged):
    images = write_images("images", ["cat", "dog", "owl"], 12)
    Path(images, "owl").rename("owl")
    pack = fit("run", {**staged, "data.tasks": [{"name": "pets", "root": "images"}]}) / "pack.safetensors"
    assert cli("add-class", pack, "owl", "--out", pack) == 0
    assert pack_of("run").evaluate(write_images("unseen", ["cat", "dog", "owl"], 12, seed=1))["top1"] > 0.9


@pytest.mark.parametrize(
    ("stages", "cause"), [([1, 4], "at most 3"), ([3, 1], "must ascend"), (2, "a list of numbers")]
)
def test_wrong_stages_are_refused(staged, stages, cause, capsys):
    assert cause in refusal(capsys, *fit_args("run", {**staged, "model.backbone_args": {"stages": stages}}))


def test_its_head_is_always_fitted_and_needs_no_temperature(staged, run, capsys):
    assert pack_of(run).task("a").loaded().parts["statistics"]["temperature"] == 1
    assert "Leave fit_heads out" in refusal(capsys, *fit_args("run", {**staged, "model.fit_heads": False}))


def test_an_optimizer_that_would_train_nothing_gets_a_notice(staged, capsys, caplog):
    fit("run", {**staged, "model.optimizer": "SGD", "data.tasks": TASKS[1:2]})
    assert "Ignoring model.optimizer" in caplog.text
    assert "(head fitted, " in capsys.readouterr().out

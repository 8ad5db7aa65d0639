"""Backbones from timm's repositories, with patches, with adaptive pooling, and with damaged weights."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import timm
import torch
from simulated_device import DEVICE, simulated_mps
from support import TASKS, fit, fit_args, pack_of, probe, random_pack, refusal
from timm.models import save_for_hf
from torch import nn
from torchvision import models

from packlight import load_pack
from packlight.errors import PacklightError
from packlight.networks.backbones import BackboneSpec, build_backbone, build_network, sized
from packlight.networks.patches import fitting_size
from packlight.pack.format import read_pack, save_pack
from packlight.pack.seal import chained

QUICK = {"model.backbone_args": ..., "model.epochs": 1, "model.statistics": False, "data.tasks": TASKS[1:2]}
PRETRAINED = {**QUICK, "model.pretrained": True, "model.retrain_epochs": ..., "data.image_size": 32}


def write_repository(name, **arguments):
    """A timm folder whose arguments, number of classes and preprocessing are not the architecture's own."""
    network = timm.create_model(name, num_classes=7, **arguments)
    network.pretrained_cfg |= {"mean": (0.1, 0.2, 0.3), "interpolation": "nearest"}
    save_for_hf(network, "repository", model_args=arguments, safe_serialization=True)
    return network.state_dict()


@pytest.mark.parametrize(
    ("name", "architecture", "arguments", "key"),
    [
        ("local-dir:repository", "test_vit", {"depth": 1, "img_size": 48}, "blocks.0.attn.qkv.weight"),
        ("hf-hub:someone/model", "test_resnet", {"stem_width": 8}, "conv1.0.weight"),
    ],
)
def test_a_repository_trains_and_its_pack_needs_it_no_more(name, architecture, arguments, key, monkeypatch):
    published = write_repository(architecture, **arguments)
    monkeypatch.setattr(
        "timm.models._hub.hf_hub_download", lambda repo_id, filename, **_: f"repository/{filename}"
    )
    settings = {**PRETRAINED, "model.backbone": name}
    fit("first", settings)
    fit("run", {**settings, "model.pack": "first/pack.safetensors", "data.tasks": TASKS[:1]})
    shutil.rmtree("repository")
    pack = pack_of("run")
    assert pack.contents.spec.name == architecture
    assert torch.equal(pack.contents.weights[key], published[key])
    assert (pack.preprocess("b").mean, pack.preprocess("b").interpolation) == ((0.1, 0.2, 0.3), "nearest")
    assert pack.network("a")(probe(32)).shape[1] == 3


def test_a_repository_teaches():
    write_repository("test_resnet")
    teacher = {"model.teacher": "local-dir:./repository", "model.teacher_size": 32, "data.image_size": 32}
    run = fit("run", {**QUICK, "model": "VIDStudent", **teacher})
    assert "local-dir:./repository" in (run / "results.json").read_text()


@pytest.mark.parametrize("config", [None, "{", json.dumps({"model_type": "resnet"})])
def test_a_folder_that_is_not_timms_is_named(config, capsys):
    if config:
        Path("config.json").write_text(config)
    error = refusal(capsys, *fit_args("run", {**PRETRAINED, "model.backbone": "local-dir:."}))
    assert "config.json of backbone 'local-dir:.'" in error


def rewrite_pack(spec, **results):
    contents = read_pack("pack")
    tasks = [replace(task, results=results) for task in contents.tasks]
    save_pack(chained(replace(contents, spec=spec, tasks=tasks)), Path("pack"))


@pytest.mark.parametrize("allow_import", [False, True])
def test_a_name_in_a_pack_reads_no_repository(allow_import):
    write_repository("test_resnet")
    random_pack("pack", tasks=1, spec=BackboneSpec("test_resnet"), size=32)
    rewrite_pack(BackboneSpec("local-dir:repository"))
    with pytest.raises(PacklightError):
        load_pack("pack", allow_import).network("täsk 0")


def test_an_old_pack_without_its_input_scaling_is_refused(capsys):
    spec = BackboneSpec("torchvision.models.googlenet", {"aux_logits": False, "init_weights": False})
    random_pack("pack", tasks=1, spec=spec, size=32)
    load_pack("pack").network("täsk 0")  # It was trained from scratch.
    rewrite_pack(spec, pretrained=True)
    assert load_pack("pack").tasks == ["täsk 0"]
    assert "transform_input" in refusal(capsys, "export", "pack", "--out", "out.safetensors")
    assert "transform_input" in refusal(capsys, "predict", "pack", "image.png")
    added = {**QUICK, "model.pack": "pack", "data.image_size": 32}
    assert "transform_input" in refusal(capsys, *fit_args("run", added))


def test_a_factory_that_rescales_only_when_pretrained_is_refused(capsys, monkeypatch):
    def make(pretrained=False):
        return models.GoogLeNet(transform_input=pretrained, aux_logits=False, init_weights=False)

    monkeypatch.setattr("odd_networks.make", make, raising=False)
    error = refusal(capsys, *fit_args("run", {**PRETRAINED, "model.backbone": "odd_networks.make"}))
    assert "always pass transform_input=True" in error


@pytest.mark.parametrize("role", ["model.backbone", "model.teacher"])
@pytest.mark.parametrize(
    ("key", "value"), [("0.weight", torch.nan), ("0.bias", -torch.inf), ("1.running_var", torch.inf)]
)
def test_damaged_weights_are_named_before_training(role, key, value, capsys, monkeypatch):
    def make(pretrained=False):
        network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
        network.register_buffer("mask", torch.tensor(-torch.inf))
        network.state_dict()[key].view(-1)[0] = value
        return network

    monkeypatch.setattr("odd_networks.make", make, raising=False)
    settings = PRETRAINED if role == "model.backbone" else {**QUICK, "model": "VIDStudent"}
    error = refusal(capsys, *fit_args("run", {**settings, role: "odd_networks.make"}))
    assert f"NaN or infinite values in {key!r}." in error


def sees_the_last_pixel(spec, size):
    image = torch.zeros(1, 3, size, size)
    image[..., -1, -1] = torch.nan
    return bool(build_backbone(sized(spec, size), size).network.eval()(image).isnan().any())


STRICT = {"dynamic_img_size": False}
SWIN = {"embed_dim": 12, "depths": [1, 1], "num_heads": [1, 1]}
HYBRID = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.Conv2d(4, 4, 8, 8))


@pytest.mark.parametrize(
    ("spec", "size", "expected"),
    [
        (BackboneSpec("vit_small_patch14_dinov2", {"depth": 1}), 64, 70),
        (BackboneSpec("test_vit", STRICT), 33, 32),
        (BackboneSpec("test_vit", STRICT), 40, 48),
        (BackboneSpec("test_vit", STRICT), 48, 48),
        (BackboneSpec("test_convnext"), 65, 64),
        (BackboneSpec("test_convnext"), 100, 100),
        (BackboneSpec("swin_tiny_patch4_window7_224", SWIN), 35, 36),
        (BackboneSpec("pit_ti_224", {"depth": [1, 1, 1]}), 62, 64),  # Its patches overlap.
        (BackboneSpec.of(HYBRID, {}), 44, 48),
        (BackboneSpec.of(nn.Sequential(nn.Unfold((2, 3), stride=(2, 3)), nn.Conv1d(18, 4, 1)), {}), 16, 18),
        (BackboneSpec("test_resnet"), 33, 33),
        (BackboneSpec("test_efficientnet"), 50, 50),
    ],
)
def test_the_fitting_size_ignores_no_pixel(spec, size, expected):
    before = torch.get_rng_state()
    assert fitting_size(spec, size) == expected
    assert torch.equal(torch.get_rng_state(), before)
    assert sees_the_last_pixel(spec, expected)
    assert sees_the_last_pixel(spec, size) == (size == expected)


def test_a_network_that_is_built_for_an_unfitting_size_is_refused():
    for spec in (
        BackboneSpec("test_vit", {"img_size": 36, **STRICT}),
        BackboneSpec.of(timm.create_model("test_vit", img_size=36, **STRICT), {}),
    ):
        with pytest.raises(PacklightError, match="Build it for 32"):
            fitting_size(spec, 36)


@pytest.mark.parametrize("size", [64, 130, 224, 300])
def test_pooling_like_vggs_avoids_torchs_kernel_on_a_device(size):
    original = nn.Sequential(nn.Conv2d(3, 4, 32, 32), nn.AdaptiveAvgPool2d((7, 7)), nn.Conv2d(4, 2, 7))
    network, images = build_network(BackboneSpec.of(original, {})), probe(size)
    expected = original(images)
    assert network.state_dict().keys() == original.state_dict().keys()
    assert torch.equal(network(images), expected)
    with simulated_mps() as simulation:
        found = network.to(DEVICE)(images.to(DEVICE)).cpu()
    assert "adaptive_avg_pool2d" not in simulation.calls
    torch.testing.assert_close(found, expected)

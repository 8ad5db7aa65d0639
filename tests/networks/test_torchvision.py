"""Every family of torchvision's classifiers trains and is exported."""

import json

import onnxruntime
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from support import TASKS, cli, fit, fit_args, pack_of, probe, refusal
from torch import nn
from torchvision import models

# The smallest of each family, and an image size that it takes.
FAMILIES = {
    **{"alexnet": 64, "convnext_tiny": 32, "densenet121": 32, "efficientnet_b0": 32, "efficientnet_v2_s": 32},
    **{"googlenet": 32, "inception_v3": 96, "maxvit_t": 224, "mnasnet0_5": 32, "mobilenet_v2": 32},
    **{"mobilenet_v3_small": 32, "regnet_x_400mf": 32, "regnet_y_400mf": 32, "resnet18": 32},
    **{"resnext50_32x4d": 32, "wide_resnet50_2": 32, "shufflenet_v2_x0_5": 32, "squeezenet1_1": 32},
    **{"swin_t": 32, "swin_v2_t": 32, "vgg11": 32, "vgg11_bn": 32, "vit_b_32": 64},
}


def one_step(name, size):
    return {
        "model.backbone": name if "." in name else f"torchvision.models.{name}",
        "model.backbone_args": ...,
        "model.epochs": 1,
        "model.retrain_epochs": 0,
        "model.lr": 1e-3,
        "model.recalibrate": False,
        "data.tasks": [{**TASKS[1], "per_class": 2}],
        "data.image_size": size,
        "data.holdout": 0.01,
    }


def test_the_list_has_every_family():
    def families(names):
        return {models.get_model_builder(name).__module__ for name in names}

    assert families(FAMILIES) == families(models.list_models(models))


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_a_family_takes_a_step_and_is_exported(name):
    with torch.enable_grad():
        run = fit("run", one_step(name, FAMILIES[name]))
    network, images = pack_of(run).network("b"), probe(FAMILIES[name], 3)
    expected = network(images)
    assert cli("export", run / "pack.safetensors", "--out", "b.onnx") == 0
    (found,) = onnxruntime.InferenceSession("b.onnx").run(None, {"images": images.numpy()})
    assert (torch.from_numpy(found) - expected).norm() <= 1e-3 * expected.norm()

    # No head fits SqueezeNet's classifier, which ends in a ReLU, or MaxViT's, which has no bias.
    refused = name in ("squeezenet1_1", "maxvit_t")
    assert cli("export", run / "pack.safetensors", "--out", "b.safetensors") == refused
    if not refused:
        with safe_open("b.safetensors", "pt") as file:
            original = models.get_model(name, **json.loads(file.metadata()["arguments"])).eval()
        state, exported = original.state_dict(), load_file("b.safetensors")
        assert state.keys() == exported.keys()
        state.update(exported)  # MNASNet wants the version that only its own state dict carries.
        original.load_state_dict(state)
        assert (original(network.standardise(images)) - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("name", "size"), [("googlenet", 32), pytest.param("inception_v3", 96, marks=pytest.mark.slow)]
)
def test_a_pack_runs_published_weights_as_their_builder_does(name, size, monkeypatch):
    """With weights, these builders also rescale the input, and GoogLeNet's drops its auxiliary heads."""
    made_up = models.get_model(name, init_weights=False)
    for layer in made_up.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        made_up.aux_logits = False
        for head in ("AuxLogits", "aux1", "aux2"):
            if hasattr(made_up, head):
                getattr(made_up, head).forward = lambda _: None
        made_up(torch.randn(8, 3, size, size))
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: made_up.state_dict())
    head_only = {"model.pretrained": True, "model.adapter": "gains", "model.norm_lr": 0}
    network = pack_of(fit("run", {**one_step(name, size), **head_only, "model.statistics": False})).network(
        "b"
    )
    published = models.get_model(name, weights="DEFAULT").eval()
    published.fc = nn.Identity()
    assert torch.equal(network.backbone(probe(size)), published(probe(size)))


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("googlenet", 8),
        ("squeezenet1_1", 8),
        ("vit_b_32", 40),
        ("maxvit_t", 64),
        ("odd_networks.needs_large_images", 8),
    ],
)
def test_a_size_that_cannot_be_taken_is_named(name, size, capsys):
    error = refusal(capsys, *fit_args("run", one_step(name, size)))
    assert f"{size} x {size} pixels" in error and "data.image_size" in error

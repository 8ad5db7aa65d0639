import pytest
import torch
from torch import nn

from packlight.distill.pairs import stage_ends
from packlight.errors import PacklightError
from packlight.networks.backbones import BackboneSpec, build_backbone, sized
from packlight.networks.taps import Survey, as_map, tapped


def survey(name, size=64, **args):
    backbone = build_backbone(sized(BackboneSpec(name, args), size), size)
    return Survey(backbone.network, torch.zeros(2, 3, size, size), "student")


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("convnet", ["block1", "block2", "block3", "block4"]),
        ("mlp", ["block1", "block2", "block3", "block4"]),
        ("wrn-16-1", ["group1", "group2", "act"]),
        ("resnet18", ["layer1", "layer2", "layer3", "layer4"]),
        ("torchvision.models.resnet50", ["layer1", "layer2", "layer3", "layer4"]),
        ("vit_tiny_patch16_224", ["blocks.2", "blocks.5", "blocks.8", "blocks.11"]),
    ],
)
def test_stage_ends(name, ends):
    assert stage_ends(survey(name))[-4:] == ends


@pytest.mark.parametrize(("name", "millions"), [("wrn-40-2", 2.2), ("wrn-16-2", 0.7), ("wrn-16-1", 0.2)])
def test_wide_resnets_have_the_published_size(name, millions):
    network = build_backbone(BackboneSpec(name), 32).network
    assert round(sum(parameter.numel() for parameter in network.parameters()) / 1e6, 1) == millions


def test_resnet50_with_a_14_by_14_last_map():
    assert survey("resnet50", 224, output_stride=16).shape("layer4") == (2048, 14, 14)


def test_a_tap_survives_an_in_place_relu_and_leaves_no_hook():
    network = nn.Sequential(nn.Identity(), nn.ReLU(inplace=True))
    with tapped(network, ["0"]) as taps:
        network(-torch.ones(2, 3))
    assert taps["0"].flatten().tolist() == [-1] * 6
    assert not network[0]._forward_hooks


def test_tokens_become_a_map_without_the_class_token():
    tokens = torch.arange(5.0)[None, :, None].expand(2, 5, 3)
    assert as_map(tokens)[1, 2].tolist() == [[1, 2], [3, 4]]


def test_a_layer_that_runs_twice_is_refused():
    with pytest.raises(PacklightError, match="runs 2 times"):
        survey("torchvision.models.resnet18").shape("layer1.0.relu")

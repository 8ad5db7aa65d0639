import copy

import pytest
import timm
import torch
from torch import nn

from packlight.adapters import LowRank
from packlight.adapters.protocol import AdaptedBackbone
from packlight.networks.state import assign, state_of
from packlight.packnet.ownership import prunable_weights
from packlight.training.adapter_choice import default_rank


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.attention = nn.Linear(6, 8), nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, images):
        tokens = self.embed(images.flatten(1, 2))
        return self.attention(tokens, tokens, tokens)[0]


def convolutions():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1),
        nn.Tanh(),
        nn.Conv2d(8, 6, (3, 1), padding=2, dilation=2, padding_mode="reflect", bias=False),
        nn.Flatten(2),
        nn.Linear(21, 5),
    )


def grouped():
    return nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, groups=2), nn.Conv2d(8, 8, 3, groups=8))


def trained(make, rank=2):
    """A frozen backbone, and factors as they might be after training."""
    torch.manual_seed(0)
    backbone = make()
    weights = prunable_weights(backbone)
    adapter = LowRank(weights, rank)
    adapter.start(weights, dict)
    for up in adapter.up:
        nn.init.normal_(up)
    return backbone.requires_grad_(False), adapter, torch.randn(4, 3, 6, 6)


@pytest.mark.parametrize("make", [convolutions, Attending])
def test_outputs_and_folded_weights_are_those_of_peft(make):
    import peft

    backbone, adapter, images = trained(make)
    if make is convolutions:
        backbone[2].padding_mode = "zeros"  # peft pads its side path with zeros, whatever the layer does.
    layers = {key: key.removesuffix(".in_proj_weight").removesuffix(".weight") for key in adapter.keys}
    targets = [name for name in layers.values() if not name.endswith("out_proj")]  # Attention includes it.
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=targets)
    oracle = peft.get_peft_model(copy.deepcopy(backbone), config)
    for key, *factors in adapter.factors():
        layer = oracle.base_model.model.get_submodule(
            layers[key].replace(".out_proj", ".base_layer.out_proj")
        )
        for own, factor in zip((layer.lora_A, layer.lora_B), factors, strict=True):
            own["default"].weight.data.copy_(factor.view_as(own["default"].weight))
    torch.testing.assert_close(AdaptedBackbone(backbone, adapter)(images), oracle(images))
    folded = LowRank.adapted(state_of(backbone), adapter.stored(backbone, {}))
    torch.testing.assert_close(folded, dict(oracle.merge_and_unload().state_dict()), atol=2e-3, rtol=0)


@pytest.mark.parametrize("make", [convolutions, Attending, grouped])
def test_the_stored_network_is_the_one_that_was_trained(make):
    backbone, adapter, images = trained(make)
    before, live = backbone(images), AdaptedBackbone(backbone, adapter)(images)
    assert torch.equal(backbone(images), before)
    assert (live - before).abs().max() > 0.1
    assign(backbone, LowRank.adapted(state_of(backbone), adapter.stored(backbone, {})))
    torch.testing.assert_close(backbone(images), live, atol=5e-3, rtol=0)


@pytest.mark.parametrize("make", [convolutions, Attending, grouped])
def test_gradients_are_those_of_the_summed_weights(make):
    backbone, adapter, images = trained(make)
    summed = {
        key: backbone.get_parameter(key) + torch.einsum("or,r...->o...", up, down)
        for key, down, up in adapter.factors()
    }
    outputs = AdaptedBackbone(backbone, adapter)(images), torch.func.functional_call(backbone, summed, images)
    found, expected = (torch.autograd.grad(one.sin().sum(), [*adapter.parameters()]) for one in outputs)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_depthwise_layers_are_left_alone_and_a_rank_is_at_most_a_full_one():
    _, adapter, _ = trained(grouped, rank=5)
    assert {key: len(down) for key, down, _ in adapter.factors()} == {"0.weight": 3, "1.weight": 5}


def test_a_task_starts_as_the_base_and_stores_nothing_until_it_has_learnt():
    backbone, adapter, images = trained(convolutions)
    adapter.start(prunable_weights(backbone), dict)
    assert torch.equal(AdaptedBackbone(backbone, adapter)(images), backbone(images))
    assert adapter.stored(backbone, {}) == {}


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "vit_small_patch16_224"])
def test_the_default_rank_keeps_a_task_within_a_hundredth_of_the_backbone(name):
    with torch.device("meta"):
        backbone = timm.create_model(name, num_classes=0)
    state, weights = state_of(backbone), prunable_weights(backbone)
    adapter = LowRank(weights, default_rank(state, weights, backbone.num_features))
    gains = sum(p.numel() for p in backbone.parameters() if p.ndim == 1)
    task = 2 * sum(p.numel() for p in adapter.parameters()) + 4 * (gains + 20 * (backbone.num_features + 1))
    assert 0.005 < task / sum(tensor.nbytes for tensor in state.values()) < 0.01

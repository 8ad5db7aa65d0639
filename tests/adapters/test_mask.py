import pytest
import torch
from torch import nn

from packlight.adapters.mask import Mask, initial_scores, masked
from packlight.adapters.protocol import AdaptedBackbone


def test_a_score_gets_the_gradient_that_a_real_valued_mask_would():
    torch.manual_seed(0)
    weight, scores, images = torch.randn(4, 6), torch.randn(4, 6, requires_grad=True), torch.randn(5, 6)
    bits = (scores >= 0).float().requires_grad_()
    ours, oracle = ((images @ w.T).tanh().sum() for w in (masked(weight, scores), weight * bits))
    assert ours == oracle
    torch.testing.assert_close(torch.autograd.grad(ours, scores), torch.autograd.grad(oracle, bits))


@pytest.mark.parametrize("scale", [1e-3, 50.0])
def test_scores_start_from_magnitudes_whatever_the_scale(scale):
    weight, maskable = scale * torch.tensor([1.0, -3.0, 2.0, 90.0]), torch.tensor([True, True, True, False])
    scores = initial_scores(weight, maskable)
    assert scores[:3].tolist() == pytest.approx([0.5, 1.5, 1.0])
    assert scores[3] > 1e6


@pytest.mark.parametrize("maskable", [True, False])
def test_a_layer_with_nothing_to_mask_gets_finite_scores(maskable):
    assert initial_scores(torch.zeros(3), torch.full((3,), maskable)).isfinite().all()


def test_a_tied_weight_is_masked_in_every_place_and_put_back():
    first, second = nn.Linear(1, 1), nn.Linear(1, 1)
    second.weight = weight = first.weight
    masks = Mask({"0.weight": weight})
    masks.scores[0].data.fill_(-1)
    for layers in ([first, second], [first, second, first]):
        assert AdaptedBackbone(nn.Sequential(*layers), masks)(torch.ones(1)) == layers[-1].bias
        assert first.weight is second.weight is weight


def test_masking_leaves_the_backbone_alone_and_scores_in_full_precision():
    backbone = nn.Linear(2, 1, bias=False)
    backbone.weight.data = torch.tensor([[2.0, 3.0]])
    masks = Mask({"weight": backbone.weight})
    masks.scores[0].data[0, 0] = -1
    network = AdaptedBackbone(backbone, masks).bfloat16()
    assert network(torch.ones(1, 2, dtype=torch.bfloat16)).item() == 3
    assert backbone.weight.tolist() == [[2, 3]]
    assert masks.scores[0].dtype == torch.float32
    assert masks.hidden()["weight"].tolist() == [[True, False]]

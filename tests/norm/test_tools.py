import copy
import pickle

import pytest
import torch
from torch import nn

from packlight.errors import PacklightError
from packlight.networks.backbones import BackboneSpec, build_network
from packlight.norm import (
    ReferenceBatchNorm,
    fold_batchnorm,
    freeze_statistics,
    recalibrate,
    unfreeze_statistics,
)
from packlight.norm.reference import batchnorm_layers


def small():
    torch.manual_seed(0)
    first = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
    return nn.Sequential(first, nn.Linear(16, 3), ReferenceBatchNorm(3), nn.Dropout(0.5))


def shaken(network):
    """With statistics, gains and eps that make a wrong fold visible."""
    torch.manual_seed(0)
    for layer in batchnorm_layers(network).values():
        layer.eps = 0.1
        for tensor in (layer.weight, layer.running_var):
            tensor is None or nn.init.uniform_(tensor, 0.5, 1.5)
        for tensor in (layer.bias, layer.running_mean):
            tensor is None or nn.init.normal_(tensor, std=0.2)
    return network.eval()


@pytest.mark.parametrize(
    "change",
    [
        nn.Sequential,
        copy.deepcopy,
        lambda n: pickle.loads(pickle.dumps(n)),
        nn.SyncBatchNorm.convert_sync_batchnorm,
    ],
    ids=["parent", "copy", "pickle", "sync"],
)
def test_frozen_statistics_outlast_train(change):
    network = change(freeze_statistics(small()))
    before = copy.deepcopy(network.state_dict())
    for module in network.eval().modules():
        module.train()
    network.train()(torch.randn(5, 2, 4, 4)).sum().backward()
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert [m.training for m in network.modules() if isinstance(m, nn.Dropout)] == [True]
    assert all(layer.training for layer in unfreeze_statistics(network).modules())


@pytest.mark.parametrize("sizes", [[20, 20], [1, 7, 32], [40]])
def test_recalibration_on_class_sorted_batches_equals_the_whole_set(sizes):
    network = freeze_statistics(shaken(small()).double().train())
    images = torch.randn(40, 2, 4, 4).double() + torch.tensor([-5.0, 5.0]).repeat_interleave(20).view(
        -1, 1, 1, 1
    )
    oracle = unfreeze_statistics(copy.deepcopy(network))
    for layer in batchnorm_layers(oracle).values():
        layer.momentum = 1
    oracle(images)
    recalibrate(network, ((batch, "labels") for batch in images.split(sizes)))
    for ours, theirs in zip(*(batchnorm_layers(n).values() for n in (network, oracle)), strict=True):
        torch.testing.assert_close(
            (ours.running_mean, ours.running_var), (theirs.running_mean, theirs.running_var)
        )
    assert network.training
    assert network[3].training


def test_a_failed_recalibration_keeps_the_old_statistics():
    network = shaken(small())
    before = copy.deepcopy(network.state_dict())
    for batches in ([], [torch.randn(1, 2, 4, 4)]):  # One image is too few only for the second layer.
        with pytest.raises(ValueError, match="recalibrating needs"):
            recalibrate(network, batches)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "left"),
    [("resnet18", 0), ("torchvision.models.vgg16_bn", 0), ("densenet121", 62), ("test_efficientnet", 0)],
)
def test_folded_networks_give_the_same_logits(name, left):
    network, images = shaken(build_network(BackboneSpec(name))), torch.randn(2, 3, 32, 32)
    with torch.no_grad():
        expected = network(images)
        folded = fold_batchnorm(network, torch.randn(1, 3, 32, 32))
        torch.testing.assert_close(
            folded(images), expected, rtol=1e-4, atol=1e-4 * expected.abs().max().item()
        )
        assert torch.equal(network(images), expected)
    assert len(batchnorm_layers(folded)) == left


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.conv, self.norm, self.wiring = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), wiring

    def forward(self, x):
        return self.wiring(self, self.conv(x))


@pytest.mark.parametrize(
    ("make", "shape", "folds"),
    [
        (lambda: nn.Sequential(nn.ConvTranspose2d(4, 4, 2), nn.BatchNorm2d(4)), (2, 4, 3, 3), True),
        (lambda: nn.Sequential(nn.ConvTranspose1d(4, 6, 2, groups=2), nn.BatchNorm1d(6)), (2, 4, 3), True),
        (
            lambda: nn.Sequential(nn.Conv3d(4, 4, 1, groups=4), nn.BatchNorm3d(4, affine=False)),
            (2, 4, 2, 2, 2),
            True,
        ),
        (lambda: nn.Sequential(nn.Linear(4, 4), ReferenceBatchNorm(4)), (3, 4), True),
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), (3, 4, 4), False),
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.BatchNorm1d(4)), (3, 4), False),
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, track_running_stats=False)), (3, 4), False),
        (lambda: Wired(lambda self, y: self.norm(y) + y), (2, 4, 3), False),
        (lambda: Wired(lambda self, y: (self.norm(y), y)), (2, 4, 3), False),
        (lambda: Wired(lambda self, y: self.conv(self.norm(y))), (2, 4, 3), False),
        (lambda: Wired(lambda self, y: self.norm(self.norm(y))), (2, 4, 3), False),
    ],
)
def test_folding_happens_only_where_the_graph_allows(make, shape, folds):
    network, x = shaken(make()).requires_grad_(False), torch.randn(shape)
    folded = fold_batchnorm(network, torch.randn(shape))
    torch.testing.assert_close(folded(x), network(x))
    assert (not batchnorm_layers(folded)) == folds


def test_a_use_that_the_graph_hides_is_caught():
    with pytest.raises(PacklightError, match="folding changed"):
        fold_batchnorm(shaken(Wired(lambda self, y: self.norm(y) + y.detach())), torch.randn(2, 4, 3))

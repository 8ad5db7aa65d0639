import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from torch import nn

from packlight.norm import ReferenceBatchNorm, batch_norm_backward, batch_norm_steps, use_reference_layers

TORCH_LAYERS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
OPTIONS = list(itertools.product(TORCH_LAYERS, (0.1, 0.0, 0.7, None), (True, False), (True, False)))


@pytest.mark.parametrize(("rank", "momentum", "affine", "track"), OPTIONS)
def test_equal_to_torch_over_all_options(rank, momentum, affine, track):
    torch.manual_seed(OPTIONS.index((rank, momentum, affine, track)))
    channels, eps = int(torch.randint(1, 5, ())), 10 ** -float(torch.randint(1, 7, ()))
    theirs = TORCH_LAYERS[rank](channels, eps, momentum, affine, track).double()
    ours = ReferenceBatchNorm(channels, eps, momentum, affine, track).double()
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    for training in (True, True, False, True, False):
        shape = [int(torch.randint(2, 6, ())), channels, *torch.randint(1, 4, (rank - 2,)).tolist()]
        x, grad = (3 * torch.randn(2, *shape, dtype=torch.float64) + 2).unbind()
        found = []
        for layer in (ours, theirs):
            output = layer.train(training)(x.requires_grad_())
            gradients = torch.autograd.grad(output, [x, *layer.parameters()], grad)
            found.append((output, gradients, layer.state_dict()))
        torch.testing.assert_close(*found)
    theirs.load_state_dict(ours.state_dict())


def test_the_worked_examples():
    layer, x = ReferenceBatchNorm(1), torch.arange(16.0).view(1, 1, 4, 4)
    assert (layer.steps(x).mean.item(), layer.steps(x).variance.item()) == (7.5, 21.25)
    assert layer(x).flatten()[[0, 1, -1]].tolist() == pytest.approx([-1.6270, -1.4100, 1.6270], abs=1e-4)
    assert layer.running_var.item() == pytest.approx(3.16667, abs=1e-5)
    layer, x = ReferenceBatchNorm(3), torch.arange(48.0).view(4, 3, 2, 2)
    assert layer.steps(x).mean.tolist() == [19.5, 23.5, 27.5]
    assert layer.steps(x).variance.tolist() == [181.25] * 3
    layer(x)
    assert layer.running_var.tolist() == pytest.approx([20.23333] * 3, abs=1e-5)


@pytest.mark.parametrize("shape", [(5, 3), (2, 3, 4), (2, 3, 2, 3), (2, 3, 1, 2, 2)])
def test_the_analytic_backward_pass_is_autograds(shape):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in (shape, 3, 3))
    grad, output = torch.randn_like(x), nn.functional.batch_norm(x, None, None, weight, bias, True, eps=0.1)
    analytic = batch_norm_backward(grad, batch_norm_steps(x, weight, bias, 0.1), weight, 0.1)
    torch.testing.assert_close(analytic, torch.autograd.grad(output, [x, weight, bias], grad))


@pytest.mark.parametrize(
    ("dtype", "mean", "deviation", "tolerance"),
    [(torch.float32, 1e4, 1, 1e-5), (torch.float16, 0, 300, 2e-3), (torch.bfloat16, 100, 10, 2e-2)],
)
def test_accuracy_far_from_zero_and_in_half_precision(dtype, mean, deviation, tolerance):
    torch.manual_seed(0)
    x = (mean + deviation * torch.randn(64, 3, 8, 8)).to(dtype)
    output = ReferenceBatchNorm(3).to(dtype)(x)
    assert output.dtype == dtype
    torch.testing.assert_close(
        output.double(), nn.BatchNorm2d(3).double()(x.double()), atol=tolerance, rtol=0
    )


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((4, 1), "expected 3 channels"),
        ((3,), "2 to 5 dim"),
        ((2, 3, 1, 1, 1, 1), "2 to 5 dim"),
        ((1, 3, 1), "more than one"),
    ],
)
def test_wrong_input_is_refused_and_changes_nothing(shape, cause):
    layer = ReferenceBatchNorm(3)
    with pytest.raises(ValueError, match=cause):
        layer(torch.zeros(shape))
    assert layer.num_batches_tracked == 0
    assert layer.eval()(torch.zeros(1, 3)).shape == (1, 3)


def test_an_in_place_relu_may_follow():
    x = torch.randn(4, 3, requires_grad=True)
    ReferenceBatchNorm(3, affine=False)(x).relu_().square().sum().backward()
    assert x.grad.any()


def test_swapping_keeps_timms_activations_and_keys():
    torch.manual_seed(0)
    network, x = timm.create_model("test_efficientnet").double(), torch.randn(4, 3, 32, 32).double()
    expected, keys = network(x), list(network.state_dict())
    use_reference_layers(network)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules())
    assert list(network.state_dict()) == keys
    torch.testing.assert_close(network(x), expected)


RANK = """
import sys, torch, torch.distributed as dist
from packlight.norm import ReferenceBatchNorm
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
x, grad = (whole.split([1, 4])[rank] for whole in torch.load("batch.pt"))
layer = ReferenceBatchNorm(3, sync=True).double()
output = layer(x.requires_grad_())
torch.save([output, *torch.autograd.grad(output, [x, layer.weight], grad), layer.state_dict()], f"{rank}.pt")
dist.destroy_process_group()
"""


def test_two_synchronised_processes_equal_one_on_the_joined_batch():
    torch.manual_seed(0)
    x, grad = torch.randn(5, 3, dtype=torch.float64) + 7, torch.randn(5, 3, dtype=torch.float64)
    torch.save([x, grad], "batch.pt")
    meeting = Path("meeting").absolute().as_uri()
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, str(rank), meeting]) for rank in (0, 1)]
    assert [process.wait(200) for process in ranks] == [0, 0]
    outputs, input_grads, weight_grads, states = zip(
        *(torch.load(f"{rank}.pt") for rank in (0, 1)), strict=True
    )
    layer = nn.BatchNorm1d(3).double()
    output = layer(x.requires_grad_())
    expected = [output, *torch.autograd.grad(output, [x, layer.weight], grad), *[layer.state_dict()] * 2]
    torch.testing.assert_close(
        [torch.cat(outputs), torch.cat(input_grads), sum(weight_grads), *states], expected
    )

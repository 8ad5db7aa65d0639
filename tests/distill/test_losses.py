import math

import numpy as np
import pytest
import torch
from scipy import special, stats

from packlight.distill.losses import (
    attention_loss,
    dkd_loss,
    fitnet_loss,
    kd_loss,
    mutual_information,
    vid_loss,
)
from packlight.distill.mixing import Mixer
from packlight.distill.terms import Means, Variance, VIDTerm

SEEDS = range(5)


def normal(seed, *shapes):
    torch.manual_seed(seed)
    return [3 * torch.randn(shape, dtype=torch.float64) for shape in shapes]


def test_the_worked_example():
    target, mean = torch.tensor([[[1, 2], [0, -1]], [[0, 4], [1, 2]]]).double().view(2, 1, 2, 1, 2)
    assert vid_loss(target, mean, torch.tensor([1.0, 4.0]).double()).item() == pytest.approx(
        1.2840735902799727, abs=1e-15
    )


@pytest.mark.parametrize("shape", [(4, 3), (4, 3, 5), (2, 3, 4, 7)])
def test_vid_is_the_gaussian_log_likelihood(shape):
    target, mean, deviation = normal(0, shape, shape, 3)
    scale = deviation.abs().view(-1, *[1] * (len(shape) - 2))
    expected = -stats.norm.logpdf(target, mean, scale).mean() - math.log(2 * math.pi) / 2
    assert vid_loss(target, mean, deviation.square()).item() == pytest.approx(expected)
    assert fitnet_loss(target, mean).item() == pytest.approx(((target - mean).numpy() ** 2).mean() / 2)


@pytest.mark.parametrize("seed", SEEDS)
def test_kd_and_dkd(seed):
    classes = 2 + 2 * seed
    teacher, student = normal(seed, (6, classes), (6, classes))
    labels = torch.randint(classes, (6,))
    p, q = (special.softmax(logits.numpy() / 3, axis=1) for logits in (teacher, student))
    assert kd_loss(teacher, student, 3).item() == pytest.approx(9 * stats.entropy(p, q, axis=1).mean())
    parts = [
        stats.entropy([t[y], 1 - t[y]], [s[y], 1 - s[y]])
        + 5 * stats.entropy(np.delete(t, y), np.delete(s, y))
        for t, s, y in zip(p, q, labels.tolist(), strict=True)
    ]
    assert dkd_loss(teacher, student, labels, 3, beta=5).item() == pytest.approx(9 * np.mean(parts))


@pytest.mark.parametrize("seed", SEEDS)
def test_attention_transfer(seed):
    teacher, student = normal(seed, (3, 5, 2, 4), (3, 2, 2, 4))
    energies = [(maps.numpy() ** 2).sum(1).reshape(3, 8) for maps in (teacher, student)]
    first, second = (energy / np.linalg.norm(energy, axis=1, keepdims=True) for energy in energies)
    assert attention_loss(teacher, student).item() == pytest.approx(((first - second) ** 2).mean())


@pytest.mark.parametrize(("rho", "scale", "nats"), [(0.9, 1, 0.8303656), (0.9, 3, 0.8303656), (0, 1, 0)])
def test_the_estimate_recovers_the_information_of_correlated_gaussians(rho, scale, nats):
    torch.manual_seed(0)
    student, noise = torch.randn(2, 20000, 1, 1, 1)
    teacher = scale * (rho * student + math.sqrt(1 - rho**2) * noise)
    term = VIDTerm(teacher.shape[1:], student.shape[1:], Means())
    optimizer = torch.optim.Adam(term.parameters(), 0.1)
    for _ in range(250):
        optimizer.zero_grad()
        loss, information = term(teacher, student)
        loss.backward()
        optimizer.step()
    assert information.item() == pytest.approx(nats, abs=0.02)
    assert mutual_information(teacher / scale, loss).item() == pytest.approx(nats, abs=0.02)
    assert term.variance().item() == pytest.approx(1 - rho**2, rel=0.05)
    exact = stats.norm.logpdf(teacher / scale, rho * student, math.sqrt(1 - rho**2))[:, 0]
    assert np.abs(term.log_likelihood(teacher, student).detach().numpy() - exact).mean() < 0.05


def test_no_channels_scale_or_offset_matters_and_a_constant_one_adds_no_information():
    teacher, student, scales = normal(0, (16, 3, 4, 4), (16, 2, 4, 4), (3, 1, 1))
    term = VIDTerm(teacher.shape[1:], student.shape[1:], Means(layers=3)).double()
    torch.testing.assert_close(
        term(teacher * scales.exp() + 50, student), term(teacher, student), atol=1e-2, rtol=0
    )
    assert VIDTerm(teacher.shape[1:], student.shape[1:], Means()).double()(0 * teacher, student)[1] < 0


def test_large_values_and_half_precision():
    assert Variance(2)().tolist() == pytest.approx([5, 5])
    assert Variance(1, initial=1000).half()().item() == pytest.approx(1000)
    assert Variance(1).bfloat16().alpha.dtype == torch.float32
    residual = torch.full((2, 1), 300.0).half()
    assert vid_loss(residual, 0 * residual, torch.ones(1)).item() == 45000
    assert dkd_loss(
        torch.tensor([[900.0, 0, 1]]), torch.tensor([[0, 900.0, 1]]), torch.tensor([0])
    ).isfinite()


def test_a_dimension_of_one_does_not_broadcast():
    with pytest.raises(ValueError, match="shapes differ"):
        vid_loss(torch.zeros(2, 3, 4, 4), torch.zeros(2, 3, 1, 4), torch.ones(3))
    with pytest.raises(ValueError, match="one a channel"):
        vid_loss(torch.zeros(2, 3), torch.zeros(2, 3), torch.ones(1))


@pytest.mark.parametrize(
    ("teacher", "student"),
    [((4, 6, 3), (2, 3, 5)), ((4, 7, 5), (9, 1, 1)), ((4, 1, 1), (2, 3, 3)), ((4, 1, 1), (2, 1, 1))],
)
def test_mean_networks_fit_any_two_shapes(teacher, student):
    term, source = (
        VIDTerm(torch.Size(teacher), torch.Size(student), Means(layers=3)),
        torch.randn(8, *student, requires_grad=True),
    )
    term(torch.randn(8, *teacher), source)[0].backward()
    assert source.grad.any()
    assert all(parameter.grad is not None for parameter in term.parameters())


@pytest.mark.parametrize("shape", [(40, 40), (20, 80), (80, 20)])
def test_cutmix_takes_its_share_of_images_of_any_shape(shape):
    images = torch.arange(2.0).view(2, 1, 1, 1).expand(2, 3, *shape)
    assert Mixer(0.25, (0.8, 0.4))(images)[0].mean() == pytest.approx(0.25)

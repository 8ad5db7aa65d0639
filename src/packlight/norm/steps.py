"""BatchNorm (Ioffe and Szegedy, 2015) as pure functions: four steps forward, and the way back."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Reduce = Callable[[Tensor], Tensor]


class Steps(NamedTuple):
    """What each step gave. `mean` and `variance` have one value a channel, taken over `size` values."""

    mean: Tensor
    variance: Tensor
    normalised: Tensor
    output: Tensor
    size: int


def batch_norm_steps(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    statistics: tuple[Tensor, Tensor] | None = None,
    total: Reduce = lambda local: local,
) -> Steps:
    """Normalise each channel (dimension 1) of `x` over all other dimensions.

    Half precision is computed in float32, and only `output` is rounded back.

    Args:
        x: N x C, with up to three more dimensions.
        weight: gamma, one a channel.
        bias: beta, one a channel.
        eps: Added to the variance.
        statistics: A mean and a variance to use in place of steps 1 and 2, as in eval mode.
        total: Sums a tensor over the processes that share the batch.
    """
    if not 2 <= x.ndim <= 5:
        raise ValueError(f"expected an input of 2 to 5 dimensions, N x C x ..., not one of {tuple(x.shape)}")
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if statistics is None:
        count = int(total(torch.tensor(x.numel() // x.shape[1], device=x.device)))
        if count == 1:
            raise ValueError(f"batch statistics need more than one value a channel, not {tuple(x.shape)}")
        # 1. The mean. Far from zero it is rounded, so what it leaves over is measured and removed too.
        rough = total(_sum(wide.detach())) / count
        centred = wide - _along(rough, x)
        leftover = total(_sum(centred)) / count
        mean, centred = rough + leftover, centred - _along(leftover, x)
        # 2. The biased variance, from centred values: E[x^2] - E[x]^2 would cancel to noise.
        variance = total(_sum(centred.square())) / count
    else:
        count = x.numel() // x.shape[1]
        mean, variance = (statistic.to(wide.dtype) for statistic in statistics)
        centred = wide - _along(mean, x)
    # 3. Normalise.
    normalised = centred / _along((variance + eps).sqrt(), x)
    # 4. Scale and shift.
    output = normalised if weight is None else normalised * _along(weight, x)
    output = output if bias is None else output + _along(bias, x)
    # A copy where step 4 did nothing, so that a following in-place ReLU spares `normalised`.
    return Steps(mean, variance, normalised, output.to(x.dtype, copy=output is normalised), count)


def batch_norm_backward(
    grad_output: Tensor, steps: Steps, weight: Tensor | None = None, eps: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, gamma and beta under batch statistics, in one process.

    With g the output's gradient: dx = gamma / sqrt(var + eps) * (g - mean(g) - x_hat * mean(g * x_hat)).
    """
    grad = grad_output.to(steps.normalised.dtype)
    grad_bias, grad_weight = _sum(grad), _sum(grad * steps.normalised)
    through_statistics = (_along(grad_bias, grad) + steps.normalised * _along(grad_weight, grad)) / steps.size
    gain = (1 if weight is None else weight) / (steps.variance + eps).sqrt()
    return (_along(gain, grad) * (grad - through_statistics)).to(grad_output.dtype), grad_weight, grad_bias


def _sum(x: Tensor) -> Tensor:
    return x.sum([0, *range(2, x.ndim)])


def _along(by_channel: Tensor, x: Tensor) -> Tensor:
    return by_channel.view(-1, *[1] * (x.ndim - 2))

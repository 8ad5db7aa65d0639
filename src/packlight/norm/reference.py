"""The reference layer: the four steps, and the running statistics around them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from packlight.networks.surgery import swap_batchnorm
from packlight.norm.steps import Steps, batch_norm_steps


class ReferenceBatchNorm(nn.Module):
    """`torch.nn.BatchNorm1d`, `2d` and `3d` in plain tensor operations, with the same state dict.

    Args:
        num_features: The number of channels.
        eps: Added to the variance.
        momentum: The weight of a batch in the running statistics. None is the plain average of batches.
        affine: Whether to learn a scale and a shift.
        track_running_stats: Without it, batch statistics serve in eval mode too.
        bias: With `affine`, whether to learn the shift.
        sync: In training, take statistics over the batches of all ranks of the default process group.
    """

    _version = 2  # That of torch's layer, which then expects num_batches_tracked in the state dict.
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        sync: bool = False,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats, self.sync = affine, track_running_stats, sync
        ones = torch.ones(num_features, device=device, dtype=dtype)
        self.weight = nn.Parameter(ones.clone()) if affine else None
        self.bias = nn.Parameter(0 * ones) if affine and bias else None
        batches = torch.tensor(0, device=device)
        for name, start in {
            "running_mean": 0 * ones,
            "running_var": ones,
            "num_batches_tracked": batches,
        }.items():
            self.register_buffer(name, start if track_running_stats else None)

    def forward(self, x: Tensor) -> Tensor:
        steps = self.steps(x)
        if self.training and self.track_running_stats:
            self._track(steps)
        return steps.output

    def steps(self, x: Tensor) -> Steps:
        """Each step's values for `x` in the present mode. The running statistics stay as they are."""
        if x.ndim >= 2 and x.shape[1] != self.num_features:
            raise ValueError(
                f"expected {self.num_features} channels in dimension 1, not an input of {tuple(x.shape)}"
            )
        if not self.training and self.running_mean is not None and self.running_var is not None:
            running = self.running_mean, self.running_var
            return batch_norm_steps(x, self.weight, self.bias, self.eps, statistics=running)
        if self.sync and self.training and dist.is_available() and dist.is_initialized():
            return batch_norm_steps(x, self.weight, self.bias, self.eps, total=_SumOverRanks.apply)
        return batch_norm_steps(x, self.weight, self.bias, self.eps)

    @torch.no_grad()
    def _track(self, steps: Steps) -> None:
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return
        self.num_batches_tracked += 1
        share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        if steps.size:
            unbiased = steps.variance * (steps.size / (steps.size - 1))
            for running, batch in ((self.running_mean, steps.mean), (self.running_var, unbiased)):
                running.copy_(running.to(batch.dtype).lerp(batch, share))

    def extra_repr(self) -> str:
        names = ("eps", "momentum", "affine", "track_running_stats", "sync")
        return ", ".join([str(self.num_features), *(f"{name}={getattr(self, name)}" for name in names)])


class _ReferenceWithTail(ReferenceBatchNorm):
    """Stands in for a timm layer that ends in dropout and an activation."""

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x)
        for layer in self.children():
            x = layer(x)
        return x


def batchnorm_layers(network: nn.Module) -> dict[str, Any]:
    """torch's BatchNorm layers and the reference ones, by name."""
    return {name: m for name, m in network.named_modules() if isinstance(m, _BatchNorm | ReferenceBatchNorm)}


def use_reference_layers(network: nn.Module) -> nn.Module:
    """Replace each BatchNorm inside `network` by the reference layer, with the same tensors and keys."""

    def reference(layer: Any, tail: nn.Sequential) -> nn.Module:
        kind = _ReferenceWithTail if len(tail) else ReferenceBatchNorm
        twin = kind(layer.num_features, layer.eps, layer.momentum, layer.affine, layer.track_running_stats)
        twin.sync = isinstance(layer, nn.SyncBatchNorm)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(twin, name, getattr(layer, name))
        for name, part in tail.named_children():
            twin.add_module(name, part)
        return twin.train(layer.training)

    return swap_batchnorm(network, reference)


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on the sum, so its gradient is a sum over ranks too."""

    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        dist.all_reduce(total := local.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _SumOverRanks.apply(grad)

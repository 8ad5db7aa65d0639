"""Watch a network's BatchNorm layers while it trains."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packlight.norm.reference import batchnorm_layers
from packlight.norm.steps import batch_norm_steps


class Monitor:
    """Compares the four steps with torch's kernel, and batch with running statistics, on real inputs."""

    def __init__(self) -> None:
        self._seen: dict[str, list[Tensor]] = {"difference": [], "mean_drift": [], "variance_drift": []}

    @contextmanager
    def watching(self, network: nn.Module) -> Iterator[None]:
        """Measure at every BatchNorm in the forward passes inside the block."""
        with ExitStack() as hooks:
            for layer in batchnorm_layers(network).values():
                hooks.enter_context(layer.register_forward_pre_hook(self._measure))
            yield

    def summary(self) -> dict[str, float]:
        """The largest difference, and the mean drifts: of the mean in deviations, and of the log variance."""
        return {
            name: float(torch.stack(values).max() if name == "difference" else torch.stack(values).mean())
            for name, values in self._seen.items()
            if values
        }

    @torch.no_grad()
    def _measure(self, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        steps = batch_norm_steps(inputs[0], layer.weight, layer.bias, layer.eps)
        torchs = F.batch_norm(inputs[0], None, None, layer.weight, layer.bias, training=True, eps=layer.eps)
        self._seen["difference"].append((steps.output.float() - torchs.float()).abs().max())
        if layer.running_var is not None:
            running = layer.running_var + layer.eps
            self._seen["mean_drift"].append(((steps.mean - layer.running_mean).abs() / running.sqrt()).mean())
            self._seen["variance_drift"].append(((steps.variance + layer.eps) / running).log().abs().mean())

"""The forward pass of training, in its memory layout and through torch.compile."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn


class TrainingPass:
    """Float RGB images in [0, 1] to what the network makes of them. It is no module, so none adopts it."""

    def __init__(self, standardise: nn.Module, network: nn.Module, compile: bool, cuda_graphs: bool) -> None:
        self._standardise, self.channels_last = standardise, True
        self._network, self._compile, self._cuda_graphs = network, compile, cuda_graphs

    def __call__(self, images: Tensor) -> Any:
        images = self._standardise(images if self.channels_last else images.contiguous())
        if not self._compile:
            return self._network(images)
        if self._cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        torch._dynamo.maybe_mark_dynamic(images, 0)
        return self._compiled(images)

    @cached_property
    def _compiled(self) -> Callable[[Tensor], Any]:
        """One graph serves every batch size, so a new task or phase compiles only if it freezes layers."""
        return torch.compile(self._network, mode="reduce-overhead" if self._cuda_graphs else None)

    def __getstate__(self) -> dict[str, Any]:
        """Compiled code can be neither copied nor sent to a worker."""
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

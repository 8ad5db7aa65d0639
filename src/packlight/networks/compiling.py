"""A network's forward pass through torch.compile, with the network itself left as it is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def compiled(network: nn.Module, cuda_graphs: bool) -> Callable[[Tensor], Any]:
    """One graph serves every batch size, so a new task or phase compiles nothing unless it freezes layers."""
    optimised = torch.compile(network, mode="reduce-overhead" if cuda_graphs else None)

    def run(images: Tensor) -> Any:
        if cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        torch._dynamo.maybe_mark_dynamic(images, 0)
        return optimised(images)

    return run

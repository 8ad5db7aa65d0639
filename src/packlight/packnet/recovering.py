"""A pruned network recovers from the dense one that it was, on unlabelled images."""

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from packlight.distill.losses import kd_loss, vid_loss
from packlight.distill.pairs import stage_ends
from packlight.networks.state import evaluating
from packlight.networks.taps import Survey, tapped
from packlight.norm.reference import batchnorm_layers
from packlight.packnet.masks import WeightMasks

_RATE = 0.0005  # Adam's, relative to the size of each layer's weights. At 0.004 it does harm.
_KD_WEIGHT = 0.1
_EPSILON = 1e-8


def match_statistics(pruned: nn.Module, dense: nn.Module, images: Tensor) -> None:
    """Recalibrate BatchNorm, so that each layer's output has the mean and variance of the dense network's.

    The images' own statistics would not do: they are few, and unlike those that the network learnt with.
    """
    wanted: dict[str, tuple[Tensor, Tensor]] = {}

    def moments(layer: Any, inputs: Tensor) -> tuple[Tensor, Tensor]:
        variance, mean = torch.var_mean(inputs, [0, *range(2, inputs.ndim)], correction=0)
        return mean, variance + layer.eps

    def note(name: str, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        mean, variance = moments(layer, inputs[0])
        spread = layer.running_var + layer.eps
        wanted[name] = (mean - layer.running_mean) / spread.sqrt(), variance / spread

    def match(name: str, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        (mean, variance), (offset, share) = moments(layer, inputs[0]), wanted[name]
        layer.running_var.copy_((variance / share - layer.eps).clamp(min=0))
        layer.running_mean.copy_(mean - offset * (layer.running_var + layer.eps).sqrt())

    for network, hook in ((dense, note), (pruned, match)):
        layers = {name: one for name, one in batchnorm_layers(network).items() if one.running_var is not None}
        with ExitStack() as hooks, evaluating(network):
            for name, layer in layers.items():
                hooks.enter_context(layer.register_forward_pre_hook(partial(hook, name)))
            if layers:
                network(images)


@torch.enable_grad()
def teach(
    pruned: nn.Module, dense: nn.Module, kept: Mapping[Tensor, Tensor], batches: Iterable[Tensor], steps: int
) -> None:
    """Train the `kept` entries of these weights, by VID on the end of each stage and KD on the logits.

    The networks have the same layers, so VID's mean is the identity, and its variance that of the residual.
    """
    groups = [{"params": [one], "size": float(one.detach().square().mean().sqrt())} for one in kept]
    optimizer, masks, taps = torch.optim.Adam(groups), WeightMasks(kept.items()), list[str]()
    for step, images in enumerate(batches):
        if not step:
            survey = Survey(dense.get_submodule("backbone"), images, "teacher")
            taps = [f"backbone.{name}" for name in stage_ends(survey)]
        with torch.no_grad(), tapped(dense, taps) as targets:
            logits = dense(images)
        with tapped(pruned, taps) as maps:
            loss = _KD_WEIGHT * kd_loss(logits, pruned(images), 1.0)
        for name, target in targets.items():
            variance = (target - maps[name].detach()).square().mean((0, 2, 3))
            loss = loss + vid_loss(target, maps[name], variance + 0.1 * variance.mean() + _EPSILON)
        for group in optimizer.param_groups:
            group["lr"] = _RATE * group["size"] * math.sin(math.pi * (step + 1) / (steps + 1))
        loss.backward(inputs=[*kept])
        masks.mask_gradients()
        optimizer.step()
        optimizer.zero_grad()

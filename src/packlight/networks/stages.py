"""Features from several stages of a timm network.

A network's last features have forgotten the textures and small details that tell unusual images apart. The
mean and the deviation of earlier maps keep them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from packlight.errors import require

_EPSILON = 1e-6  # A constant map's deviation would have no gradient.


class _Pooling:
    """Stands in for a network's `forward`. Unlike a closure, it follows its network into a copy."""

    def __init__(self, network: Any, stages: Sequence[int]) -> None:
        self.network, self.stages = network, list(stages)

    def __call__(self, images: Tensor) -> Tensor:
        last, maps = self.network.forward_intermediates(images, indices=self.stages, norm=True)
        parts = [self.network.forward_head(last, pre_logits=True)]
        for own in maps:
            own = own.flatten(2).to(images.dtype)  # Under autocast too: these differ little between images.
            mean = own.mean(2, keepdim=True)
            parts += [mean[..., 0], ((own - mean).square().mean(2) + _EPSILON).sqrt()]
        return torch.cat(parts, dim=1)


def pool_stages(network: Any, stages: Any) -> nn.Module:
    """Make the network give its own features, and then the mean and deviation of each of these stages."""
    require(
        hasattr(network, "forward_intermediates") and hasattr(network, "feature_info"),
        "backbone_args.stages needs a timm network that has `forward_intermediates`.",
    )
    require(
        isinstance(stages, list) and stages and all(type(one) is int for one in stages),
        f"backbone_args.stages is a list of numbers, like [3, 7, 11], not {stages!r:.60}.",
    )
    count = len(network.feature_info)
    require(
        stages == sorted(set(stages) & set(range(count))),
        f"backbone_args.stages must ascend from 0 to at most {count - 1} for this backbone, and is {stages}.",
    )
    vars(network)["forward"] = _Pooling(network, stages)
    return network


def own_features(network: Any, features: Tensor) -> Tensor:
    """Of a network's N x F features, those that it would give without stages."""
    return features[:, : network.head_hidden_size] if isinstance(network.forward, _Pooling) else features


def before_first_stage(network: Any, images: Tensor) -> set[nn.Parameter]:
    """The parameters that the first stage depends on. If they stay, the backward pass ends at that stage."""
    if not isinstance(network.forward, _Pooling):
        return set()
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    with torch.enable_grad():
        _, (first,) = network.forward_intermediates(images, indices=network.forward.stages[:1], norm=True)
        gradients = torch.autograd.grad(first.sum(), parameters, allow_unused=True)
    return {one for one, gradient in zip(parameters, gradients, strict=True) if gradient is not None}

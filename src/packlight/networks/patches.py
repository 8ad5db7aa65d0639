"""The image sizes that a network's patches cover without leaving rows and columns over."""

import math
from typing import Any

from torch import Tensor, nn

from packlight.errors import PacklightError
from packlight.networks.backbones import BackboneSpec, build_for_size, sized, trial_pass
from packlight.seeds import seeded


def fitting_size(spec: BackboneSpec, size: int) -> int:
    """Return the image size nearest to `size` that the patches cover, and the larger of two as near.

    `spec` is one that `sized` has not yet seen. A network that cuts no patches keeps `size`.
    """
    with seeded("patches"):
        network = build_for_size(sized(spec, size), size)
    if spec.args.get("dynamic_img_size"):  # It refuses other sizes before they reach its patches.
        return whole_patches(size, network)
    for layer in network.modules():
        if _cuts_patches(layer):
            layer.register_forward_pre_hook(_stop)
    if not (reached := _first_patches(spec, network, size)):
        return size
    axes, side = _axes(reached.layer), reached.side
    least, period = max(kernel for kernel, _, _ in axes), math.prod(stride for _, stride, _ in axes)
    covered = [
        other
        for other in range(least, side + period)
        if all((other + 2 * padding - kernel) % stride <= padding for kernel, stride, padding in axes)
    ]
    nearest = min(covered, key=lambda other: (abs(other - side), -other), default=side)
    fitting = size + (nearest - side) * round(size / side)  # Convolutions may have shrunk the image first.
    if sized(spec, fitting) == sized(spec, size):
        try:
            _first_patches(spec, network, fitting)
        except PacklightError as error:
            raise PacklightError(
                f"backbone {spec.name!r} is built for {size} x {size} pixels, and its patches leave out the "
                f"last rows and columns of those. Build it for {fitting}, and set data.image_size to that."
            ) from error
    return fitting


def whole_patches(length: int, network: nn.Module) -> int:
    """Return the nearest height or width that the patches of the network's first layer cover."""
    first = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Unfold)), None)
    side = _axes(first)[0][1] if first and _cuts_patches(first) else 1
    return max((length + side // 2) // side, 1) * side


class _Reached(BaseException):
    """Ends a pass at the layer that cuts patches. As a BaseException, nothing on the way catches it."""

    def __init__(self, layer: nn.Module, side: int) -> None:
        self.layer, self.side = layer, side


def _stop(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    raise _Reached(layer, inputs[0].shape[-1])


def _first_patches(spec: BackboneSpec, network: nn.Module, size: int) -> _Reached | None:
    """Only the first such layer can lose pixels. Later ones cut maps whose positions are already mixed."""
    try:
        trial_pass(spec, network, size)
    except _Reached as reached:
        return reached
    return None


def _cuts_patches(layer: nn.Module) -> bool:
    """An ordinary convolution strides by at most 2, and its windows overlap or are single pixels."""
    return isinstance(layer, nn.Conv2d | nn.Unfold) and any(
        stride > 2 or kernel == stride == 2 for kernel, stride, _ in _axes(layer)
    )


def _axes(layer: Any) -> list[tuple[int, int, int]]:
    """Return the kernel, stride and padding along the height, and along the width."""
    values = (layer.kernel_size, layer.stride, 0 if isinstance(layer.padding, str) else layer.padding)
    return list(zip(*((value, value) if isinstance(value, int) else value for value in values), strict=False))

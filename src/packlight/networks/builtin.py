"""The built-in architectures. Each is an `nn.Sequential` classifier whose last layer is `fc`."""

import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor, nn


def convnet(num_classes: int = 10, widths: Sequence[int] = (32, 64, 128, 256)) -> nn.Module:
    """Blocks of 3x3 convolution, BatchNorm and ReLU, with 2x2 max-pooling between them."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number, (before, after) in enumerate(zip((3, *widths), widths, strict=False), start=1):
        layers[f"block{number}"] = nn.Sequential(
            OrderedDict(
                conv=nn.Conv2d(before, after, 3, padding=1, bias=False),
                norm=nn.BatchNorm2d(after),
                act=nn.ReLU(inplace=True),
            )
        )
        layers[f"pool{number}"] = nn.MaxPool2d(2) if number < len(widths) else nn.AdaptiveAvgPool2d(1)
    layers.update(flatten=nn.Flatten(), fc=nn.Linear(widths[-1], num_classes))
    return nn.Sequential(layers)


def wide_resnet(depth: int, width: int, num_classes: int = 10) -> nn.Module:
    """The CIFAR WRN-depth-width of Zagoruyko and Komodakis (2016): three groups of pre-activation blocks."""
    if depth < 10 or (depth - 4) % 6 or width < 1:
        raise ValueError("a wide ResNet's depth is one of 10, 16, 22, 28, ..., and its width is 1 or more")
    layers: OrderedDict[str, nn.Module] = OrderedDict(stem=nn.Conv2d(3, 16, 3, padding=1, bias=False))
    before = 16
    for number, after in enumerate((16 * width, 32 * width, 64 * width), start=1):
        rest = (_PreActivationBlock(after, after, 1) for _ in range((depth - 4) // 6 - 1))
        layers[f"group{number}"] = nn.Sequential(_PreActivationBlock(before, after, min(number, 2)), *rest)
        before = after
    layers.update(norm=nn.BatchNorm2d(before), act=nn.ReLU(inplace=True), pool=nn.AdaptiveAvgPool2d(1))
    layers.update(flatten=nn.Flatten(), fc=nn.Linear(before, num_classes))
    network = nn.Sequential(layers)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return network


class _PreActivationBlock(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.BatchNorm2d(before), nn.Conv2d(before, after, 3, stride, 1, bias=False)
        self.norm2, self.conv2 = nn.BatchNorm2d(after), nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.shortcut = None if before == after else nn.Conv2d(before, after, 1, stride, bias=False)

    def forward(self, maps: Tensor) -> Tensor:
        activated = self.norm1(maps).relu_()
        residual = self.conv2(self.norm2(self.conv1(activated)).relu_())
        return residual + (maps if self.shortcut is None else self.shortcut(activated))


def mlp(num_classes: int = 10, img_size: int = 32, hidden: int = 1024, dropout: float = 0.2) -> nn.Module:
    """A linear layer and three bottlenecks (h, h/4, h), each with BatchNorm, ReLU and dropout."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten())
    blocks = [(3 * img_size**2, hidden), *[(hidden, hidden // 4, hidden)] * 3]
    for number, widths in enumerate(blocks, start=1):
        linear = (nn.Linear(before, after, bias=False) for before, after in pairwise(widths))
        layers[f"block{number}"] = nn.Sequential(
            *linear, nn.BatchNorm1d(hidden), nn.ReLU(), nn.Dropout(dropout)
        )
    layers["fc"] = nn.Linear(hidden, num_classes)
    return nn.Sequential(layers)


def sigmoid_mlp(
    num_classes: int = 10, img_size: int = 28, widths: Sequence[int] = (100, 100, 100)
) -> nn.Module:
    """The BatchNorm paper's first network: grey pixels, then linear layers with BatchNorm and sigmoids."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(grey=_Grey(), flatten=nn.Flatten())
    for number, (before, after) in enumerate(pairwise((img_size**2, *widths)), start=1):
        layers[f"block{number}"] = nn.Sequential(
            OrderedDict(linear=nn.Linear(before, after), norm=nn.BatchNorm1d(after), act=nn.Sigmoid())
        )
    layers["fc"] = nn.Linear(widths[-1], num_classes)
    return nn.Sequential(layers)


class _Grey(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        red, green, blue = images.unbind(1)
        return (red + green + blue) / 3


BUILTIN: dict[str, Callable[..., nn.Module]] = {"convnet": convnet, "mlp": mlp, "sigmoid_mlp": sigmoid_mlp}


def builtin_factory(name: str) -> Callable[..., nn.Module] | None:
    """The function that builds a built-in architecture, or None for any other name."""
    if match := re.fullmatch(r"wrn[-_](\d+)[-_](\d+)", name, re.IGNORECASE):
        return partial(wide_resnet, *map(int, match.groups()))
    return BUILTIN.get(name)

"""The built-in architectures. Each is an `nn.Sequential` classifier whose last layer is `fc`."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import nn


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


BUILTIN = {"convnet": convnet}

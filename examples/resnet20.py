"""An outside network as a teacher: the CIFAR ResNet-20 of He et al. (2016).

Its weights are pretrained_models/resnet20-12fca82f.th of akamaster/pytorch_resnet_cifar10.
Put that file in the working folder, or name it in $RESNET20.
"""

import os

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    """Where it halves the map and doubles the channels, its shortcut drops pixels and pads with zeros."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.stride, self.added = after // before, (after - before) // 2
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, self.stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)

    def forward(self, maps: Tensor) -> Tensor:
        change = self.bn2(self.conv2(self.bn1(self.conv1(maps)).relu_()))
        if self.added:
            maps = F.pad(maps[:, :, :: self.stride, :: self.stride], (0, 0, 0, 0, self.added, self.added))
        return (change + maps).relu_()


class ResNet20(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(Block(before, width), Block(width, width), Block(width, width))
            for before, width in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Linear(64, 10)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(images)).relu_())))
        return self.linear(maps.mean((2, 3)))


def trained() -> nn.Module:
    saved = torch.load(os.environ.get("RESNET20", "resnet20-12fca82f.th"), "cpu", weights_only=True)
    network = ResNet20()
    network.load_state_dict({key.removeprefix("module."): one for key, one in saved["state_dict"].items()})
    return network

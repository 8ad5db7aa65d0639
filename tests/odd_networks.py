"""Users' factories that run their layers in unusual ways."""

import torch
from torch import nn


def grouped_net():
    """Convolutions with groups, strides, dilation and uneven kernels."""
    return nn.Sequential(
        nn.Conv2d(3, 12, 3, padding="same", dilation=2),
        nn.Conv2d(12, 18, 3, stride=2, padding=1, groups=3),
        nn.ReLU(),
        nn.Conv2d(18, 8, (1, 3), stride=(2, 1), padding=(0, 2), dilation=2, padding_mode="reflect"),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 1000),
    )


def rows_second_net():
    """Its linear layer sees positions x images x channels."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix, self.out = nn.Linear(3, 8), nn.Linear(8, 1000)

        def forward(self, images):
            return self.out(self.mix(images.flatten(2).permute(2, 0, 1)).relu().mean(0))

    return Net()


def windows_net():
    """It cuts each image into four windows, and runs those as a larger batch."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix, self.norm, self.out = nn.Linear(3, 8), nn.LayerNorm(8), nn.Linear(8, 1000)

        def forward(self, images):
            windows = images.permute(0, 2, 3, 1).reshape(4 * len(images), -1, 3)
            return self.out(self.norm(self.mix(windows)).reshape(len(images), -1, 8).mean(1))

    return Net()


LOADS = []


def colour_teacher():
    """A trained network from elsewhere. Its logits are the red, green and blue of an image in [0, 1]."""
    LOADS.append(1)
    network = nn.Sequential(
        nn.Conv2d(3, 3, 2, stride=2, bias=False),
        nn.Conv2d(3, 3, 2, stride=2, bias=False),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )
    for layer in network[:2]:
        layer.weight.data = torch.eye(3)[:, :, None, None].repeat(1, 1, 2, 2) / 2
    return network


def needs_large_images():
    """Only in training, as with an auxiliary head."""

    class Net(nn.Conv2d):
        def forward(self, images):
            maps = super().forward(images)
            return (maps, nn.functional.avg_pool2d(maps, 16)) if self.training else maps

    return Net(3, 4, 3)

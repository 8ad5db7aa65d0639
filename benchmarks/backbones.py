"""The time that each recommended backbone takes for a batch, over ResNet-18's."""

from functools import partial

import timm
import torch
from timing import DEVICE, alternate, header, row

from packlight.networks.backbones import BackboneSpec, sized
from packlight.runs.hardware import keep_freed_memory

SIZES = {"resnet18": 64, "mobilenetv3_small_100": 64, "vit_small_patch14_dinov2": 56}

if __name__ == "__main__":
    keep_freed_memory()
    header()
    passes = {}
    for name, size in SIZES.items():
        network = timm.create_model(name, num_classes=0, **sized(BackboneSpec(name), size).args).eval()
        images = torch.rand(32, 3, size, size).to(DEVICE, memory_format=torch.channels_last)
        passes[name] = partial(network.to(DEVICE, memory_format=torch.channels_last), images)
    with torch.no_grad():
        for name in list(SIZES)[1:]:
            row("A batch of 32 over ResNet-18's", name, alternate(passes[name], passes["resnet18"], 21)[1:])

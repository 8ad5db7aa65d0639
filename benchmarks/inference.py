"""The inference figures of docs/measurements.md: with and without folding, and after a switch of task."""

import tempfile
from functools import partial
from pathlib import Path

import torch
from timing import DEVICE, alternate, header, quiet_fit, row, seconds
from torch import Tensor, nn

import packlight
from packlight.inference.pack import Pack
from packlight.networks.backbones import BackboneSpec, build_network
from packlight.norm import fold_batchnorm
from packlight.runs.hardware import keep_freed_memory


@torch.inference_mode()
def time_ratios(first: nn.Module, second: nn.Module, images: Tensor, rounds: int) -> list[float]:
    return alternate(partial(first, images), partial(second, images), rounds + 1)[1:]


def two_tasks() -> Pack:
    with tempfile.TemporaryDirectory() as run:
        model = ["--model.backbone=resnet18", "--model.epochs=1", "--model.retrain_epochs=0"]
        data = ["--data.tasks=[{name: d, source: digits, split: 2, per_class: 2}]", "--data.holdout=0.01"]
        quiet_fit(Path(run), *model, *data)
        return packlight.load_pack(Path(run, "pack.safetensors"))


if __name__ == "__main__":
    keep_freed_memory()
    header()
    images = torch.rand(2, 3, 224, 224, device=DEVICE).contiguous(memory_format=torch.channels_last)
    for name in ("resnet18", "torchvision.models.vgg16_bn", "densenet121"):
        network = build_network(BackboneSpec(name)).eval().to(DEVICE, memory_format=torch.channels_last)
        row("Unfolded over folded", name, time_ratios(network, fold_batchnorm(network, images), images, 15))
    pack = two_tasks()
    service = pack.switcher().to(DEVICE)
    row("Seconds to switch task", "resnet18", [seconds(partial(service.select, t)) for t in 3 * pack.tasks])
    ratios = time_ratios(service.select("d-1"), pack.network("d-1").to(DEVICE), images, 60)
    row("Selected task over the plain network", "resnet18", ratios)

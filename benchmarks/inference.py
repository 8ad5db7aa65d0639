"""Inference times as ratios of alternating passes: with and without folding, and after a switch of task."""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor, nn

import packlight
from packlight.cli.main import main
from packlight.networks.backbones import BackboneSpec, build_network
from packlight.norm import fold_batchnorm

ROUNDS = 15


@torch.inference_mode()
def time_ratio(first: nn.Module, second: nn.Module, images: Tensor) -> str:
    """The median and the quartiles of first's time over second's, after one round to warm up."""
    ratios = []
    for number in range(ROUNDS + 1):
        seconds = {}
        for network in (first, second)[:: 1 if number % 2 else -1]:
            start = time.perf_counter()
            network(images)
            seconds[network] = time.perf_counter() - start
        ratios.append(seconds[first] / seconds[second])
    low, median, high = statistics.quantiles(ratios[1:])
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


if __name__ == "__main__":
    images = torch.rand(2, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    for name in ("resnet18", "torchvision.models.vgg16_bn", "densenet121"):
        network = build_network(BackboneSpec(name)).eval().to(memory_format=torch.channels_last)
        print(f"{name}, unfolded over folded: {time_ratio(network, fold_batchnorm(network, images), images)}")
    with tempfile.TemporaryDirectory() as run:
        tasks = "[{name: d, source: digits, split: 2, per_class: 2}]"
        short = [
            "--model.epochs=1",
            "--model.retrain_epochs=0",
            "--data.holdout=0.01",
            f"--data.tasks={tasks}",
        ]
        main(["fit", "--model.backbone=resnet18", f"--trainer.default_root_dir={run}", *short])
        pack = packlight.load_pack(Path(run, "pack.safetensors"))
    switcher = pack.switcher()
    started = time.perf_counter()
    switcher.select("d-1")
    print(f"resnet18, one switch: {time.perf_counter() - started:.2f} s")
    print(f"resnet18, selected over plain: {time_ratio(switcher, pack.network('d-1'), images)}")

"""The memory figures of docs/measurements.md: peaks of fresh processes, above their imports. Needs a Unix."""

import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from loops import BareStep, Case
from timing import DEVICE, header, quiet_fit, row, seconds

import packlight.cli.training  # noqa: F401  Imported by every process, so that no peak includes it.
from packlight.packnet.pruning import smallest

CASE, ROUNDS = Case("resnet50", 224, steps=1, batch=32), 2


def host_peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak() -> int:
    return torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else host_peak()


def plain_training() -> int:
    before, step = peak(), BareStep(CASE)
    for _ in range(4):
        step()
    return peak() - before


def packing() -> int:
    """Two tasks, with their pruning, seals, checkpoints and packs."""
    before = peak()
    with tempfile.TemporaryDirectory() as scratch:
        flags = CASE.flags(CASE.write_images(Path(scratch, "images")), tasks=2)
        short = ["--model.epochs=1", "--model.retrain_epochs=1", "--trainer.limit_val_batches=0"]
        quiet_fit(Path(scratch, "run"), *flags, *short, "--model.norm=per_task")
    return peak() - before


def pruning() -> tuple[float, float]:
    """Seconds, and extra memory in copies of the layer, to choose half of VGG-16's largest layer."""
    weight = torch.randn(4096, 25088)
    candidates = torch.ones_like(weight, dtype=torch.bool)
    before = host_peak()
    taken = seconds(lambda: smallest(weight, candidates, weight.numel() // 2))
    return taken, (host_peak() - before) / weight.nbytes


def apart(work: Callable[[], Any]) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(work)


if __name__ == "__main__":
    header()
    ratios = [apart(packing) / apart(plain_training) for _ in range(ROUNDS)]
    row("Peak training memory over plain training", f"{CASE}, batch {CASE.batch}", ratios)
    times, copies = zip(*(apart(pruning) for _ in range(ROUNDS)), strict=True)
    row("Seconds to prune", "103 million weights", times)
    row("Copies of the layer held meanwhile", "103 million weights", copies)

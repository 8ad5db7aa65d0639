"""Images a second in `fit`, under each setting for speed, over those of a plain PyTorch loop.

The fit retrains a pruned task, so every step masks, clips and restores. The first epochs only warm up.
"""

import argparse
import logging
import os
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from loops import Case, PlainLoop
from timing import DEVICE, header, row, seconds
from turns import Turns

from packlight.runs.hardware import keep_freed_memory

ON_GPU = DEVICE.type == "cuda"
CASES = {
    "convnet": Case("convnet", 32, steps=200 if ON_GPU else 50),
    "resnet18": Case("resnet18", 64, steps=15),
    "resnet50": Case("resnet50", 224, steps=40),
}
SETTINGS = {
    "default": [],
    "float32": ["--trainer.precision=32-true"],
    "on_host": ["--data.on_device=false"],
    "compile": ["--model.compile=true"],
    "cuda_graphs": ["--model.cuda_graphs=true"],
}
WARM_UP, ROUNDS = 2, 4


def measure(case: Case, settings: list[str], scratch: Path) -> None:
    root, cores = case.write_images(scratch / "images"), os.cpu_count() or 1
    plain = min((PlainLoop(case, root, workers) for workers in (cores // 2, cores)), key=seconds)
    length = ["--model.epochs=1", f"--model.retrain_epochs={WARM_UP + ROUNDS - 1}"]
    flags = [*case.flags(root, tasks=1), *length, "--model.statistics=false", "--trainer.limit_val_batches=0"]
    for name in settings:
        torch.compiler.reset()
        Turns.during_fit(scratch / name, flags + SETTINGS[name], plain=plain)
        ours, theirs = (
            case.steps * case.batch / statistics.median(Turns.times[one][WARM_UP:])
            for one in ("steps", "plain")
        )
        ratios = Turns.ratios("plain", "steps")[WARM_UP:]
        row(f"{name}: {ours:,.0f} over {theirs:,.0f}", f"{case}, batch {case.batch}", ratios)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["convnet", "resnet50" if ON_GPU else "resnet18"]
    parser.add_argument("--networks", nargs="+", choices=CASES, default=usual)
    possible = list(SETTINGS) if ON_GPU else ["default", "float32", "compile"]
    parser.add_argument("--settings", nargs="+", choices=possible, default=possible)
    parser.add_argument("--batch", type=int, default=Case.batch)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    keep_freed_memory()
    header()
    for network in options.networks:
        with tempfile.TemporaryDirectory() as folder:
            measure(replace(CASES[network], batch=options.batch), options.settings, Path(folder))

"""Ratios of alternating runs, and the rows in which the benchmarks print them."""

import io
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path

import torch

from packlight.cli.main import main

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object]) -> float:
    start = now()
    work()
    return now() - start


def alternate(first: Callable[[], object], second: Callable[[], object], rounds: int) -> list[float]:
    """The time of `first` over that of `second`, in each round. They take turns to go first."""
    ratios = []
    for number in range(rounds):
        taken = {work: seconds(work) for work in (first, second)[:: 1 if number % 2 else -1]}
        ratios.append(taken[first] / taken[second])
    return ratios


def header() -> None:
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else torch.cpu.get_capabilities()["cpu_name"]
    print(f"{name}, {torch.get_num_threads()} threads, {platform.system()}, torch {torch.__version__}\n")
    print("| measure | network | median | quartiles | rounds |\n|---|---|---|---|---|", flush=True)


def row(measure: str, network: object, values: Sequence[float]) -> None:
    low, median, high = statistics.quantiles(values, method="inclusive")
    print(f"| {measure} | {network} | {median:.2f} | {low:.2f} to {high:.2f} | {len(values)} |", flush=True)


def quiet_fit(folder: Path, *flags: str) -> None:
    """`packlight fit` in this process, on one device."""
    trainer = [f"--trainer.default_root_dir={folder}", "--trainer.enable_progress_bar=false"]
    with redirect_stdout(io.StringIO()):
        status = main(
            ["fit", *flags, *trainer, "--trainer.devices=1", f"--trainer.accelerator={DEVICE.type}"]
        )
    if status:
        raise SystemExit(status)

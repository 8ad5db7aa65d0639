"""Time, bytes written and peak memory of `packlight fit` as images and tasks multiply. Needs Linux."""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

# The command, and then its written bytes and its peak memory, as the kernel counted them.
COUNTED = """
import atexit, sys
from packlight.cli.main import run
atexit.register(lambda: print(*open("/proc/self/io"), *open("/proc/self/status"), file=sys.stderr))
run()
"""


class Cost(NamedTuple):
    seconds: float
    written: int
    memory: int


def measure(scratch: Path, *args: object) -> Cost:
    """Run one command in a process of its own, with an empty cache."""
    variables = {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=scratch), "OMP_NUM_THREADS": "1"}
    command, start = [sys.executable, "-c", COUNTED, *map(str, args)], time.perf_counter()
    done = subprocess.run(command, cwd=scratch, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    words = done.stderr.split()
    written, peak = (int(words[words.index(key) + 1]) for key in ("wchar:", "VmHWM:"))
    return Cost(time.perf_counter() - start, written, peak * 1024)


def fit(scratch: Path, label: str, model: dict[str, object], data: dict[str, object]) -> Path:
    run, config = Path(tempfile.mkdtemp(dir=scratch)), scratch / "settings.yaml"
    trainer = {"default_root_dir": str(run), "enable_progress_bar": False, "precision": "32-true"}
    config.write_text(json.dumps({"model": model, "data": data, "trainer": trainer}))
    cost = measure(scratch, "fit", "--config", config)
    results = json.loads((run / "results.json").read_text())
    print(
        f"| {label} | {cost.seconds:.1f} | {results['seconds']:.1f} | {cost.written / 1e6:,.1f} "
        f"| {cost.memory / 1e6:,.1f} | {results['stored_bytes'] / 1e6:,.1f} |",
        flush=True,
    )
    return run / "pack.safetensors"


def write_images(root: Path, count: int) -> None:
    """Ten classes, each with one JPEG of 64 x 64 pixels under many names."""
    for label in range(10):
        content = io.BytesIO()
        Image.fromarray(np.full((64, 64, 3), 25 * label, np.uint8)).save(content, "JPEG")
        (folder := root / str(label)).mkdir(parents=True)
        for index in range(count // 10):
            (folder / f"{index}.jpg").write_bytes(content.getvalue())


def images(scratch: Path) -> None:
    """A tiny network, so that the data path is what is measured."""
    model = {"class_path": "Classifier", "init_args": {"epochs": 1, "backbone_args": {"widths": [4]}}}
    for count in (10_000, 100_000):
        write_images(root := scratch / f"images{count}", count)
        data = {"tasks": [{"name": "t", "root": str(root)}], "memory_gb": 0, "disk_gb": 0}
        fit(scratch, f"{count:,} streamed images", model, data)


def tasks(scratch: Path) -> None:
    """One step a task on a small base, so that the work around training is what is measured."""
    write_images(root := scratch / "images", 30)
    (scratch / "base.py").write_text(
        "from packlight.networks.builtin import convnet\ndef make(pretrained=False): return convnet()"
    )
    settings = {"backbone": "base.make", "pretrained": True, "epochs": 1, "mask_lr": 0.1}
    for count in (26, 260, 100, 1000):
        data = {"tasks": [{"name": f"t{n}", "root": str(root)} for n in range(count)], "image_size": 8}
        pack = fit(scratch, f"{count:,} tasks", {"class_path": "PackNetTask", "init_args": settings}, data)
    for label, args in {
        "Remove one of 1,000": ["remove", pack, "--task", "t500", "--out", "less.safetensors"],
        "Predict with one of 1,000": ["predict", pack, "--task", "t500", "--allow-import", root],
    }.items():
        cost = measure(scratch, *args)
        print(f"| {label} | {cost.seconds:.1f} | | {cost.written / 1e6:,.1f} | {cost.memory / 1e6:,.1f} | |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["images", "tasks"], default=["images", "tasks"])
    parts = parser.parse_args().only
    print("| run | command (s) | training loop (s) | written (MB) | peak memory (MB) | pack (MB) |")
    print("|---" * 6 + "|")
    for name in parts:
        with tempfile.TemporaryDirectory() as folder:
            {"images": images, "tasks": tasks}[name](Path(folder))

"""Peak memory and time of `packlight fit` as streamed images and tasks multiply. Needs a Unix."""

import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image


def measure(label: str, folder: Path, *flags: str) -> None:
    """Run one fit in a process of its own, with an empty cache."""
    where = [f"--trainer.default_root_dir={folder}", "--trainer.enable_progress_bar=false"]
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "packlight", "fit", *where, *flags],
        env={**os.environ, "XDG_CACHE_HOME": f"{folder}-cache"},
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{label} failed")
    whole, epochs = time.perf_counter() - start, json.loads((folder / "results.json").read_text())["seconds"]
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(f"| {label} | {megabytes:,.0f} MiB | {whole:.0f} s | {epochs:.1f} s |", flush=True)


def write_images(root: Path, count: int) -> None:
    """Ten classes, each with one JPEG of 64 x 64 pixels under many names."""
    for label in range(10):
        content = io.BytesIO()
        Image.fromarray(np.full((64, 64, 3), 25 * label, np.uint8)).save(content, "JPEG")
        (folder := root / str(label)).mkdir(parents=True)
        for index in range(count // 10):
            (folder / f"{index}.jpg").write_bytes(content.getvalue())


if __name__ == "__main__":
    print("| run | peak memory | whole command | epochs and boundaries |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for images in (10_000, 100_000):
            write_images(root := Path(scratch, f"images{images}"), images)
            # A tiny network, so that the data path is what is measured.
            model = ["--model=Classifier", "--model.epochs=1", '--model.backbone_args={"widths": [4]}']
            data = [f"--data.tasks={json.dumps([{'name': 't', 'root': str(root)}])}", "--data.memory_gb=0"]
            data += ["--data.disk_gb=0"]
            measure(f"{images:,} streamed images", Path(scratch, f"run{images}"), *model, *data)
        for count in (5, 50):
            tasks = [{"name": f"t{n}", "source": "digits", "per_class": 10} for n in range(count)]
            model = ["--model.epochs=1", "--model.retrain_epochs=1", "--model.norm=per_task"]
            data = [f"--data.tasks={json.dumps(tasks)}", "--data.image_size=8"]
            measure(f"{count} tasks", Path(scratch, f"run{count}"), *model, *data)

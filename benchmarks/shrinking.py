"""A default task teaches MobileNetV3, on the tasks that domain_data.py writes. Run it again to continue."""

import argparse
import json
from pathlib import Path
from statistics import fmean
from typing import Any

from domains import TASKS
from tabulate import tabulate

import packlight

RUNS = Path("runs/shrinking")
SMALL = {"backbone": "mobilenetv3_small_100.lamb_in1k", "image_size": 112}


def top1(method: str, folder: Path) -> float:
    """The teacher comes first. `unlabelled` adds the task's spare images, without their labels."""
    entry, run = {"name": folder.name, "root": str(folder)}, RUNS / method / folder.name
    settings: dict[str, Any] = {} if method == "teacher" else dict(SMALL)
    if method in ("taught", "unlabelled"):
        settings["teachers"] = [{"teacher": str(RUNS / "teacher" / folder.name / "pack.safetensors")}]
    if method == "unlabelled":
        entry["unlabelled"] = str(folder / "spare")
    if not (run / "pack.safetensors").exists():
        packlight.fit(entry, run, limit_val_batches=0, enable_progress_bar=False, **settings)
    return 100 * json.loads((run / "results.json").read_text())["mean_top1"]


if __name__ == "__main__":
    methods = ["teacher", "alone", "taught", "unlabelled"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, required=True)
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    options = parser.parse_args()
    rows = [[top1(method, options.root / task) for task in options.tasks] for method in options.methods]
    cells = [[method, *row, fmean(row)] for method, row in zip(options.methods, rows, strict=True)]
    print(tabulate(cells, ["top-1", *options.tasks, "mean"], "github", floatfmt=".1f"))

"""Each adapter against separate networks, with default settings, on images unlike ImageNet's.

It prints one table: each task's top-1, size and training time. Run it again to continue where it stopped.
domain_data.py writes the images. Other arguments go to every `packlight fit`.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path

from tabulate import tabulate

from packlight import load_pack
from packlight.cli.main import main

TASKS = ["signs", "brains", "tiles", "blood", "solar"]
METHODS = {
    "head": ["--model", "ClassifierOnly"],
    "gains": ["--model.adapter", "gains"],
    "lowrank": [],
    "mask": ["--model.adapter", "mask"],
    "separate": ["--model", "IndividualNetworks"],
}
Measured = dict[str, float]


def share_of_backbone(method: str, file: Path, task: str) -> float:
    """The bytes that the task adds. For an adapter that is a whole file of it, names and results included."""
    pack = load_pack(file)
    backbone = sum(tensor.nbytes for tensor in (pack.contents.weights | pack.contents.shared).values())
    if not pack.contents.base:
        return sum(tensor.nbytes for tensor in pack.task(task).head.values()) / backbone + (
            method == "separate"
        )
    pack.without_base().save(alone := file.with_name("alone.safetensors"))
    return alone.stat().st_size / backbone


def measure(method: str, task: str, seed: int, options: argparse.Namespace, flags: list[str]) -> Measured:
    with tempfile.TemporaryDirectory() as scratch:
        images, run = Path(scratch, "images"), Path(scratch, "run")
        shutil.copytree(options.root / task / "train", images / "train")
        shutil.copytree(options.root / task / options.split, images / "test")
        settings = {
            "model.backbone": options.backbone,
            "model.pretrained": "true",
            "model.statistics": "false",  # They change no logit, and unnamed.py measures what they give.
            "data.tasks": json.dumps([{"name": task, "root": str(images)}]),
            "data.image_size": options.size,
            "seed_everything": seed,
            "trainer.default_root_dir": run,
            "trainer.limit_val_batches": 0,  # The task is scored once, when it is finished.
            "trainer.enable_progress_bar": "false",
        }
        with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
            if main(
                ["fit", *METHODS[method], *(f"--{key}={value}" for key, value in settings.items()), *flags]
            ):
                raise SystemExit(f"{method} failed on {task}.")
        found = json.loads((run / "results.json").read_text())["tasks"][task]
        size = share_of_backbone(method, run / found["pack"], task)
    return {"top1": 100 * found["top1"], "size": 100 * size, "seconds": found["seconds"]}


def cell(seeds: list[Measured]) -> str:
    top1, size, seconds = (statistics.mean(one[key] for one in seeds) for key in ("top1", "size", "seconds"))
    spread = f" ± {statistics.stdev(one['top1'] for one in seeds):.1f}" if len(seeds) > 1 else ""
    return f"{top1:.1f}{spread}, {size:.2f}%, {seconds:.0f} s"


def table(found: dict[tuple[str, str, int], Measured], options: argparse.Namespace) -> str:
    def mean(method: str, tasks: list[str], seed: int) -> Measured:
        each = [found[method, task, seed] for task in tasks]
        return {key: statistics.mean(one[key] for one in each) for key in each[0]}

    rows = {task: [task] for task in options.tasks} | {"mean": options.tasks}
    cells = [
        [row, *(cell([mean(method, tasks, seed) for seed in options.seeds]) for method in options.methods)]
        for row, tasks in rows.items()
    ]
    return tabulate(cells, ["top-1, size, time", *options.methods], "github")


def run_all(options: argparse.Namespace, flags: list[str]) -> dict[tuple[str, str, int], Measured]:
    """Methods take turns, so that a machine whose speed drifts treats them alike."""
    stored = json.loads(options.out.read_text()) if options.out.exists() else {}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    found = {}
    for seed, task, method in product(options.seeds, options.tasks, options.methods):
        key = " ".join(map(str, [options.backbone, options.size, options.split, method, task, seed, *flags]))
        if key not in stored:
            stored[key] = measure(method, task, seed, options, flags)
            options.out.write_text(json.dumps(stored, indent=1))
        found[method, task, seed] = stored[key]
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--root", type=Path, required=True, help="holds TASK/{train,spare,test}/CLASS")
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--split", choices=["spare", "test"], default="test", help="tune on spare")
    parser.add_argument("--backbone", default="resnet18.a1_in1k")
    parser.add_argument("--size", type=int, default=64, help="the side of an image")
    parser.add_argument("--out", type=Path, default=Path("runs/domains.json"), help="what is measured so far")
    chosen, others = parser.parse_known_args()
    print(table(run_all(chosen, others), chosen))

"""packlight beside what a user would pick instead, on images unlike ImageNet's.

It prints one table: each task's top-1, its size, and the CPU time of training, which leaves out imports and
the scoring of the test images. Run it again to continue where it stopped. domain_data.py writes the images.
Other arguments go to every `packlight fit`.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from importlib import import_module
from itertools import product
from pathlib import Path

import numpy as np
import torch
from domain_peers import PEERS, Classify, labelled
from sklearn.metrics import balanced_accuracy_score
from tabulate import tabulate

from packlight import load_pack
from packlight.cli.main import main
from packlight.images.augment import as_batch
from packlight.images.decoding import scaled_pixels

TASKS = ["signs", "brains", "tiles", "blood", "solar"]
_SMALL = ["--model.backbone", "resnet18.a1_in1k", "--data.image_size", "64"]
OURS = {
    "default": [],
    "fast": ["--config", "fast"],
    "fitted": ["--model.steps", "1"],
    "head": [*_SMALL, "--model", "ClassifierOnly"],
    "gains": [*_SMALL, "--model.adapter", "gains"],
    "lowrank": _SMALL,
    "mask": [*_SMALL, "--model.adapter", "mask"],
    "separate": [*_SMALL, "--model", "IndividualNetworks"],
}
Measured = dict[str, float]


def share_of_backbone(method: str, file: Path) -> float:
    """The bytes that the task adds. For an adapter that is a whole file of it, statistics included."""
    pack = load_pack(file)
    backbone = sum(tensor.nbytes for tensor in (pack.contents.weights | pack.contents.shared).values())
    if not pack.contents.base:
        head = sum(tensor.nbytes for tensor in pack.contents.tasks[0].head.values())
        return head / backbone + (method == "separate")
    pack.without_base().save(alone := file.with_name("alone.safetensors"))
    return alone.stat().st_size / backbone


def fit_ours(flags: list[str], train: Path, seed: int, scratch: Path) -> Path:
    """Train on all of these images, and return the pack. One other image a class stands in for `val`."""
    images, run = scratch / train.parent.name, scratch / "run"
    shutil.copytree(train, images / "train")
    for folder in train.iterdir():
        (images / "val" / folder.name).mkdir(parents=True)
        others = train.with_name("spare" if train.with_name("spare").exists() else "test") / folder.name
        shutil.copy(min(others.iterdir()), images / "val" / folder.name)
    quiet = ["--seed_everything", str(seed), "--trainer.enable_progress_bar", "false"]
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        if main(["fit", str(images), "--out", str(run), *quiet, *flags]):
            raise SystemExit(f"fit failed on {train}.")
    return run / json.loads((run / "results.json").read_text())["tasks"][images.name]["pack"]


def classifier_in(file: Path) -> Classify:
    pack = load_pack(file)
    (task,) = pack.tasks
    network, way = pack.network(task), pack.preprocess(task)

    def classify(paths: list[Path]) -> list[str]:
        logits = network(as_batch([scaled_pixels(str(path), way) for path in paths], way))
        return [pack.classes(task)[number] for number in logits.argmax(1)]

    return classify


def measure(method: str, folder: Path, split: str, most: int | None, seed: int, flags: list[str]) -> Measured:
    with tempfile.TemporaryDirectory() as scratch:
        start, found = time.process_time(), {}
        if method in PEERS:
            classify = PEERS[method](folder / "train", seed)
            found["seconds"] = time.process_time() - start
        else:
            file = fit_ours([*OURS[method], *flags], folder / "train", seed, Path(scratch))
            found = {"seconds": time.process_time() - start, "size": 100 * share_of_backbone(method, file)}
            classify = classifier_in(file)
    images = labelled(folder / split)
    paths = list(np.random.default_rng(0).permutation(np.array(list(images)))[:most])
    with torch.no_grad():
        answers = [name for first in range(0, len(paths), 16) for name in classify(paths[first : first + 16])]
    labels = [images[path] for path in paths]
    top1, recall = np.mean(np.array(answers) == labels), balanced_accuracy_score(labels, answers)
    return found | {"top1": 100 * float(top1), "recall": 100 * recall}


def cell(seeds: list[Measured]) -> str:
    means = {key: statistics.mean(one[key] for one in seeds) for key in seeds[0]}
    spread = f" ± {statistics.stdev(one['top1'] for one in seeds):.1f}" if len(seeds) > 1 else ""
    size = f", {means['size']:.2f}%" if "size" in means else ""
    return f"{means['top1']:.1f}{spread}{size}, {means['seconds']:.0f} s"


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
        key = " ".join(map(str, [options.split, options.most, method, task, seed, *flags]))
        if key not in stored:
            with ProcessPoolExecutor(1) as fresh:  # No run inherits another's memory or settings.
                given = method, options.root / task, options.split, options.most, seed, flags
                stored[key] = fresh.submit(measure, *given).result()
            options.out.write_text(json.dumps(stored, indent=1))
        found[method, task, seed] = stored[key]
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--root", type=Path, required=True, help="holds TASK/{train,spare,test}/CLASS")
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--methods", nargs="+", choices=[*OURS, *PEERS], default=["default", "fast", *PEERS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--split", choices=["spare", "test"], default="test", help="tune on spare")
    parser.add_argument("--most", type=int, help="score at most this many images of a task")
    parser.add_argument("--out", type=Path, default=Path("runs/domains.json"), help="what is measured so far")
    chosen, others = parser.parse_known_args()
    import_module("packlight.cli.training")  # Every run then finds the imports done.
    print(table(run_all(chosen, others), chosen))

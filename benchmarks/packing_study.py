"""The figures for masks and teachers in docs/measurements.md. Run it again to continue where it stopped.

Both studies start from one network that has learnt the first task of `study-cifar100` from all its
training images. Top-1 is on held-out training images, which it has not seen.
"""

import argparse
import json
import statistics
from pathlib import Path

from fitting import fit

FOLDER, CONFIG = Path("runs", "packing"), "study-cifar100"
FIRST = str(FOLDER / "first" / "pack.safetensors")
WHOLE_TASK = [{"name": "apple-bottle", "source": "cifar100", "classes": list(map(str, range(10)))}]

ADDED = {"model.pack": FIRST, "data.order": "[bowl-cattle]", "model.prune_ratio": "null"}
PRUNED = {"data.order": "[apple-bottle]", "model.prune_ratio": "0.9"}
VARIANTS = {
    "head": {"model": "packlight.ClassifierOnly", **ADDED},
    "masks": {**ADDED, "model.masks": "true"},
    "norm": {**ADDED, "model.masks": "true", "model.mask_lr": "0", "model.norm": "per_task"},
    "masks-and-norm": {**ADDED, "model.masks": "true", "model.norm": "per_task"},
    "no-teacher": PRUNED,
    "self": {**PRUNED, "model.teachers": "[{teacher: self}]"},
    "pack": {**PRUNED, "model.teachers": json.dumps([{"teacher": FIRST}])},
}


def top1(variant: str, seed: int, root: str) -> float:
    """The percentage of the task that was trained last."""
    folder = FOLDER / variant / f"seed{seed}"
    fit(CONFIG, folder, root, {**VARIANTS[variant], "seed_everything": str(seed)})
    *_, last = json.loads((folder / "results.json").read_text())["tasks"].values()
    return 100 * last["top1"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", required=True, help="CIFAR-100's folder")
    root = parser.parse_args().root
    whole = {"model": "packlight.Classifier", "data.tasks": json.dumps(WHOLE_TASK)}
    rows = [f"| first | {100 * fit(CONFIG, FOLDER / 'first', root, whole):.1f} |"]
    for variant in VARIANTS:
        scores = [top1(variant, seed, root) for seed in range(3)]
        rows.append(f"| {variant} | {statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f} |")
    print("\n".join(rows))

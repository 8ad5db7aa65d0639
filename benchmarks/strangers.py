"""How well a named task, trained with defaults, tells untrained classes of its own kind of image.

`--root` holds the folders cifar100 and fashion_mnist. Run it again to continue.
"""

import argparse
from pathlib import Path
from statistics import fmean
from typing import Any

from PIL import Image
from sklearn.metrics import roc_auc_score

import packlight
from packlight.images.decoding import open_image
from packlight.inference.pack import Pack
from packlight.networks.head_fitting import balanced

RUNS, HOLDOUT, SCORED = Path("runs/strangers"), 0.05, 400
_CIFAR = "rocket rose sea seal shark skunk snail spider squirrel streetcar table tank tiger train whale wolf"
# Each task's source, its classes and its strangers.
TASKS = {
    "things": ("cifar100", "apple bear bed bee beetle bicycle bottle boy bridge bus", _CIFAR),
    "others": ("cifar100", "camel castle cattle chair clock cloud crab cup dolphin forest", _CIFAR),
    "tops": ("fashion_mnist", "T-shirt/top Pullover Coat Shirt", "Trouser Bag"),
    "shoes": ("fashion_mnist", "Sandal Sneaker Ankle_boot", "Trouser Bag"),
}


def entry(name: str, classes: str) -> dict[str, Any]:
    source, names = TASKS[name][0], [one.replace("_", " ") for one in classes.split()]
    return {"name": name, "source": source, "root": str(OPTIONS.root / source), "classes": names}


def trained(name: str) -> Pack:
    if not (file := RUNS / name / "pack.safetensors").exists():
        task = entry(name, TASKS[name][1]) | {"per_class": 50}
        packlight.fit(task, file.parent, holdout=HOLDOUT, limit_val_batches=0, enable_progress_bar=False)
    return packlight.load_pack(file)


def images(name: str, classes: str) -> tuple[list[Image.Image], list[str]]:
    (task,) = packlight.TaskData([entry(name, classes)], holdout=HOLDOUT).select()
    samples = task.splits[OPTIONS.split]
    samples = samples.take(balanced(samples.labels, SCORED, 1))
    return list(map(open_image, samples.items)), [task.classes[label] for label in samples.labels]


def row(name: str) -> str:
    predictor = trained(name).predictor()
    (photos, labels), (strangers, _) = (images(name, classes) for classes in TASKS[name][1:])
    own, others = predictor.predict(photos), predictor.predict(strangers)
    is_own = [True] * len(own) + [False] * len(others)
    shares = [
        fmean(line["label"] == label for line, label in zip(own, labels, strict=True)),
        roc_auc_score(is_own, [-line["distance"] for line in own + others]),
        roc_auc_score(is_own, [line["score"] for line in own + others]),
        *(fmean(line["known"] for line in lines) for lines in (own, others)),
    ]
    return " | ".join([name, *(f"{100 * share:.1f}" for share in shares)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--split", choices=["val", "test"], default="test", help="val is held-out images")
    OPTIONS = parser.parse_args()
    print(
        "| Task | Top-1 | AUROC | The largest softmax's | Known pass | Strangers pass |",
        "|---" * 6 + "|",
        sep="\n",
    )
    for chosen in OPTIONS.tasks:
        print(f"| {row(chosen)} |", flush=True)

"""The distillation figures of docs/measurements.md. Run it in a clone, and again to continue.

A loss's weight, or the rate of a student alone, is chosen on held-out training images with seed 0. Only the
winner is run with the other seeds and scored on the test set. examples/resnet20.py names the teacher.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from pathlib import Path

from fitting import fit, test

Settings = dict[str, str]
RUNS, STEP = Path("runs/distillation").absolute(), 4
# The recipe that a student has by default. The study gives the length and the batch.
ALONE = {"model": "Classifier", "model.optimizer": "AdamW", "model.schedule": "one_cycle"}
ALONE |= {"model.optimizer_args": "{weight_decay: 0.05}", "model.label_smoothing": "0.1"}
# Each method's settings for a value, and the value that its search starts from.
METHODS: dict[str, tuple[Callable[[float], Settings], float]] = {
    "default": (lambda _: {}, 0),
    "unmixed": (lambda _: {"model.mix": "none"}, 0),
    "alone": (lambda rate: {**ALONE, "model.lr": str(rate)}, 0.02),
} | {
    loss: (lambda weight, loss=loss: {"model.mix": "none", "model.losses": json.dumps({loss: weight})}, start)
    for loss, start in {"vid": 100, "vid_lp": 30, "kd": 16, "fitnet": 100, "attention": 1000}.items()
}


def cifar(**entry: int) -> Settings:
    return {"data.tasks": json.dumps([{"name": "cifar10", "source": "cifar10", **entry}])}


MLP = {"model.backbone": "mlp", "model.backbone_args": "{hidden: 512}"}
IMAGENET = {"model.teacher": "resnet18.a1_in1k", "model.teacher_size": "64", "model.backbone": "convnet"}
IMAGENET |= {"model.teacher_preprocess": "null", "model.teacher_classes": "null"}
FLOWERS = {"data.tasks": "[{name: flowers, source: flowers102, root: flowers}]", "data.image_size": "64"}
FLOWERS |= {"model.backbone_args": "{widths: [16, 32, 64, 128]}", "data.holdout": "0.1"}
SIGNS = {"data.tasks": "[{name: signs, root: signs}]", "data.holdout": "0.2"}
SHORT = {"model.steps": "2500", "data.batch_size": "32"}
# What each study changes in own-teacher.yaml, and the length and the batch that its student has by default.
STUDIES: dict[str, tuple[Settings, Settings]] = {
    "cifar10": ({}, SHORT),
    "cifar10-500": (cifar(per_class=500), SHORT | {"data.batch_size": "50"}),
    "mlp": (MLP, SHORT),
    "mlp-all": (MLP | cifar(), {"model.epochs": "10"}),
    "flowers": (IMAGENET | FLOWERS, SHORT),
    "signs": (IMAGENET | SIGNS, SHORT),
}


def searched(score: Callable[[float], float], start: float) -> dict[float, float]:
    """The scores of a grid around `start`, which grows until its best value lies inside it."""
    scores = {value: score(value) for value in (start, start / STEP, start * STEP)}
    while (best := max(scores, key=scores.__getitem__)) in (min(scores), max(scores)):
        further = best / STEP if best == min(scores) else best * STEP
        scores[further] = score(further)
    return scores


def run_method(study: str, method: str, options: argparse.Namespace) -> str:
    """Tune one method, test its best setting, and return its row of the table."""
    (shared, length), (settings, start) = STUDIES[study], METHODS[method]

    def run(value: float, seed: int = 0) -> tuple[float, Path]:
        folder = RUNS / study / f"{method}-{value:g}-seed{seed}"
        own = shared | settings(value) | (length if method == "alone" else {})
        own = {key: one for key, one in own.items() if not (method == "alone" and "teacher" in key)}
        quick = {"trainer.check_val_every_n_epoch": "100", "model.statistics": "false"}
        quick |= {"trainer.enable_progress_bar": "false"}
        return fit("own-teacher", folder, options.root, own | quick | {"seed_everything": str(seed)}), folder

    tunes, start = start and not options.value, start and (options.value or start)
    held_out = searched(lambda value: run(value)[0], start) if tunes else {start: run(start)[0]}
    best = max(held_out, key=held_out.__getitem__)
    scores = [100 * test(run(best, seed)[1]) for seed in range(options.seeds)]
    spread = f" ± {statistics.stdev(scores):.1f}" if options.seeds > 1 else ""
    tuning = ", ".join(f"{value:g}: {100 * held_out[value]:.1f}" for value in sorted(held_out))
    return f"| {method} | {tuning} | {statistics.mean(scores):.1f}{spread} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("methods", nargs="+", choices=METHODS)
    parser.add_argument("--root", required=True, help="CIFAR-10, or the folder that holds signs or flowers")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--value", type=float, help="a weight or a rate to take in place of a search")
    chosen = parser.parse_args()
    rows = [run_method(chosen.study, name, chosen) for name in chosen.methods]
    print("| method | held-out top-1 by value | test top-1 |\n|---|---|---|", *rows, sep="\n")

"""The distillation figures of docs/measurements.md. Run it in a clone, and again to continue.

A method's candidate settings are compared on held-out training images with seed 0, and only the winner
is run with the other seeds and scored on the test set. examples/resnet20.py names the teacher's weights.
"""

import argparse
import json
import re
import statistics
from pathlib import Path

from fitting import fit, test

from packlight import TaskData

Settings = dict[str, str]
RUNS = Path("runs/distillation").absolute()


def alone(*rates: float) -> list[Settings]:
    """The optimiser and the length that a student has by default."""
    recipe = {
        "steps": "2500",
        "optimizer": "AdamW",
        "optimizer_args": "{weight_decay: 0.05}",
        "schedule": "one_cycle",
    }
    same = {"model": "Classifier", **{f"model.{key}": value for key, value in recipe.items()}}
    return [{**same, "model.lr": str(rate)} for rate in rates]


def only(loss: str, *weights: float, **more: str) -> list[Settings]:
    return [{"model.mix": "none", **more, "model.losses": json.dumps({loss: weight})} for weight in weights]


# Attention transfer is published with a pair at every resolution.
STAGES = {"model.pairs": json.dumps([{"teacher": f"layer{n}", "student": f"group{n}"} for n in (1, 2, 3)])}
CIFAR = {"name": "cifar10", "source": "cifar10", "per_class": 100}
SIGNS = {"data.tasks": "[{name: signs, root: signs}]", "data.holdout": "null", "data.order": "null"}
UNNAMED = {"model.teacher_preprocess": "null", "model.teacher_classes": "null"}
# Study: what it changes in own-teacher.yaml, and each method's candidates.
STUDIES: dict[str, tuple[Settings, dict[str, list[Settings]]]] = {
    "cifar10": (
        {},
        {
            "alone": alone(0.005, 0.02),
            "kd": only("kd", 1, 16),
            "fitnet": only("fitnet", 30, 300),
            "attention": only("attention", 1000, 10000, **STAGES),
            "vid": only("vid", 30, 300),
            "default": [{}],
            "unlabelled": [
                {"data.tasks": json.dumps([{**CIFAR, "unlabelled": str(RUNS / "unlabelled-images")}])}
            ],
        },
    ),
    "mlp": (
        {"model.backbone": "mlp", "model.backbone_args": "{hidden: 512}"},
        {"alone": alone(0.02), "default": [{}], "unmixed": [{"model.mix": "none"}]},
    ),
    "signs": (
        {**SIGNS, "model.backbone": "convnet", **UNNAMED},
        {
            "alone": alone(0.02),
            "default": [{"model.teacher": str(RUNS / "signs-teacher/pack.safetensors")}],
            "transfer": [{"model.teacher": "resnet18.a1_in1k", "model.teacher_size": "64"}],
        },
    ),
}


def link_unlabelled(root: str) -> None:
    """10,000 training images that are neither among the labelled nor held out. `root` has class folders."""
    labelled, more = (
        set(
            TaskData([{**CIFAR, "per_class": count}], root=root, holdout=0.04)
            .select()[0]
            .splits["train"]
            .items
        )
        for count in (100, 1100)
    )
    (RUNS / "unlabelled-images").mkdir(parents=True)
    for number, path in enumerate(sorted(more - labelled)):
        (RUNS / f"unlabelled-images/{number}.png").symlink_to(path)


def run_method(study: str, method: str, root: str, seeds: int) -> str:
    """Tune one method, test its best setting, and return its row of the table."""
    shared, candidates = STUDIES[study][0], STUDIES[study][1][method]
    if method == "unlabelled" and not (RUNS / "unlabelled-images").exists():
        link_unlabelled(root)
    if (study, method) == ("signs", "default"):
        print(f"Teacher: {fit('pretrained-cifar100', RUNS / 'signs-teacher', root, SIGNS):.1%}")

    def label(settings: Settings) -> str:
        return list(settings.values())[-1] if len(candidates) > 1 else ""

    def run(settings: Settings, seed: int) -> tuple[float, Path]:
        folder = RUNS / study / re.sub(r"[^\w.]+", "-", f"{method} {label(settings)} seed{seed}")
        quick = {"trainer.check_val_every_n_epoch": "100", "model.statistics": "false"}
        return fit(
            "own-teacher", folder, root, {**shared, **settings, **quick, "seed_everything": str(seed)}
        ), folder

    held_out = [run(settings, 0)[0] for settings in candidates]
    best = candidates[held_out.index(max(held_out))]
    scores = [100 * test(run(best, seed)[1]) for seed in range(seeds)]
    spread = f" ± {statistics.stdev(scores):.1f}" if seeds > 1 else ""
    tuning = ", ".join(f"{100 * score:.1f}" for score in held_out)
    return f"| {method} | {label(best)} | {tuning} | {statistics.mean(scores):.1f}{spread} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--root", required=True, help="CIFAR-10, or for signs what domain_data.py wrote")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--methods", nargs="+", help="only these, to share a study between processes")
    options = parser.parse_args()
    methods = options.methods or STUDIES[options.study][1]
    rows = [run_method(options.study, name, options.root, options.seeds) for name in methods]
    print(
        "| method | chosen | validation top-1 of each candidate | test top-1 |\n|---|---|---|---|",
        *rows,
        sep="\n",
    )

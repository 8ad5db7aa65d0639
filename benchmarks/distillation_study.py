"""The distillation figures of docs/measurements.md. Run it again to continue where it stopped.

A method's candidate settings are compared on held-out training images with seed 0, and only the winner
is run with the other seeds and scored on the test set.
"""

import argparse
import json
import re
import statistics
from pathlib import Path

from fitting import fit, test


def alone(*rates: float) -> list[dict[str, str]]:
    return [{"model": "packlight.Classifier", "model.lr": str(rate)} for rate in rates]


def weighted(*losses: dict[str, float]) -> list[dict[str, str]]:
    return [{"model.losses": json.dumps(weights)} for weights in losses]


def each(loss: str, *weights: float) -> list[dict[str, str]]:
    return weighted(*({loss: weight} for weight in weights))


UNTUNED = {"alone": [{"model": "packlight.Classifier"}], "default": [{}]}
# Attention transfer is published with a pair at every resolution.
ALL_BLOCKS = {
    "model.pairs": json.dumps([{"teacher": f"block{n}", "student": f"block{n}"} for n in range(1, 5)])
}
# Study: the student's config, the teacher's, and each method's candidates.
STUDIES: dict[str, tuple[str, str | None, dict[str, list[dict[str, str]]]]] = {
    "fashion": ("fashion-student", "fashion-teacher", UNTUNED),
    "cifar10": (
        "cifar10-student",
        "cifar10-teacher",
        {
            "alone": alone(0.03, 0.1, 0.3),
            "kd": each("kd", 1, 4, 16),
            "fitnet": each("fitnet", 3, 30, 300),
            "attention": [{**losses, **ALL_BLOCKS} for losses in each("attention", 100, 1000, 10000)],
            "vid": each("vid", 10, 30, 100),
            "vid_lp": each("vid_lp", 3, 30, 300),
            "combined": weighted({"vid": 30, "kd": 1}, {"vid": 30, "kd": 4}, {"vid": 100, "kd": 16}),
        },
    ),
    "mlp": ("cifar10-mlp", "cifar10-teacher", UNTUNED),
    "transfer": ("cifar10-transfer", None, {"default": [{}]}),
}


def label(settings: dict[str, str]) -> str:
    return " ".join(value for key, value in settings.items() if key != "model.pairs")


def run_method(study: str, method: str, root: str, seeds: int) -> str:
    """Tune one method, test its best setting, and return its row of the table."""
    config, _, methods = STUDIES[study]

    def run(settings: dict[str, str], seed: int) -> tuple[float, Path]:
        name = re.sub(r"[^\w.]+", "-", " ".join([method, label(settings), f"seed{seed}"]))
        folder = Path("runs", study, name)
        return fit(config, folder, root, {**settings, "seed_everything": str(seed)}), folder

    held_out = [run(settings, 0)[0] for settings in methods[method]]
    best = methods[method][held_out.index(max(held_out))]
    scores = [100 * test(run(best, seed)[1]) for seed in range(seeds)]
    spread = f" ± {statistics.stdev(scores):.1f}" if seeds > 1 else ""
    tuning = ", ".join(f"{100 * score:.1f}" for score in held_out)
    return f"| {method} | {label(best)} | {tuning} | {statistics.mean(scores):.1f}{spread} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--root", required=True, help="the data set's folder")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--methods", nargs="+", help="only these, to share a study between processes")
    options = parser.parse_args()
    _, teacher, candidates = STUDIES[options.study]
    rows = ["| method | chosen | held-out top-1 of each candidate | test top-1 |", "|---|---|---|---|"]
    if teacher:
        held = fit(teacher, Path("runs", teacher), options.root, {})
        rows.append(f"| teacher | | {100 * held:.1f} | {100 * test(Path('runs', teacher)):.1f} |")
    rows += [
        run_method(options.study, name, options.root, options.seeds) for name in options.methods or candidates
    ]
    print("\n".join(rows))

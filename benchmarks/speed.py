"""The training speed figures of docs/measurements.md, each a ratio within one process."""

import argparse
import logging
import os
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from unittest.mock import patch

import peers
from loops import BareStep, Case, UsualLoop
from timing import DEVICE, alternate, header, quiet_fit, row, seconds
from turns import Turns

from packlight.runs.hardware import keep_freed_memory

CONVNET = Case("convnet", 32, steps=50)
LARGE = (
    [Case("resnet50", 224, steps=50), Case("torchvision.models.vgg16", 224, steps=50)]
    if DEVICE.type == "cuda"
    else [Case("resnet18", 64, steps=15)]
)
PAIRED = {"convnet": ["block2", "block3", "block4"]}
PAIRED |= {name: ["layer2", "layer3", "layer4"] for name in ("resnet18", "resnet50")}


def warm_epoch(step: Callable[[], object], case: Case) -> Callable[[], object]:
    step()
    return lambda: [step() for _ in range(case.steps)]


def masks(case: Case, _: Path) -> None:
    masked, plain = BareStep(case).with_masks(), BareStep(case)
    row("PackNet step over the plain step", case, alternate(masked, plain, 2 * case.steps + 1)[1:])


def fit(case: Case, scratch: Path) -> None:
    root = case.write_images(scratch / "images")
    flags = [
        *case.flags(root, tasks=2),
        "--model.norm=per_task",
        "--model.epochs=1",
        "--model.retrain_epochs=1",
    ]
    Turns.during_fit(
        scratch / "run", flags, bare=warm_epoch(BareStep(case), case), usual=UsualLoop(case, root)
    )
    row("Images a second in `fit` over the bare step", case, Turns.ratios("bare", "steps"))
    row("The same with validation, pruning and files", case, Turns.ratios("bare", "epoch"))
    row("Images a second in `fit` over the usual loop", case, Turns.ratios("usual", "steps"))


@patch("packlight.training.callbacks.teachers.misleading", lambda *_: None)  # The images are random.
def vid(case: Case, scratch: Path) -> None:
    if case.backbone not in PAIRED:
        return
    case = Case(case.backbone, case.size, max(case.steps // 3, 1), case.batch)
    flags = case.flags(case.write_images(scratch / "images"), tasks=1)
    quiet_fit(
        scratch / "teacher",
        "--model=Classifier",
        *flags,
        "--model.epochs=1",
        "--trainer.limit_train_batches=1",
    )
    teacher = f"--model.teacher={scratch / 'teacher/pack.safetensors'}"
    Turns.during_fit(
        scratch / "student",
        ["--model=VIDStudent", teacher, *flags, "--model.epochs=5", "--trainer.limit_val_batches=0"],
        bare=warm_epoch(BareStep(case).with_teacher(), case),
        peer=warm_epoch(peers.torchdistill_step(case, PAIRED[case.backbone]), case),
    )
    row("VID step over teacher forward plus student step", case, Turns.ratios("steps", "bare"))
    row("torchdistill's VID step over ours", case, Turns.ratios("peer", "steps"))


def avalanche(case: Case, scratch: Path) -> None:
    """Two tasks of 4 + 2 epochs in float32, from reading the files to the last score."""
    if case != CONVNET:
        return
    case = Case("loops.biased_convnet", case.size, case.steps // 2)
    root, runs = case.write_images(scratch / "images"), count()
    flags = [*case.flags(root, 2, "32-true"), "--model.epochs=4", "--model.retrain_epochs=2"]
    flags += ["--model.prune_ratio=0.5", "--trainer.limit_val_batches=0"]  # Both score at a task's end.
    trial = peers.avalanche_sequence(case, root, 1, 1, 1)
    trial(0)
    counts = [workers for workers in (0, 1, 2, 4, 8) if workers <= (os.cpu_count() or 1)]
    theirs = partial(
        peers.avalanche_sequence(case, root, 2, 4, 2), min(counts, key=lambda n: seconds(partial(trial, n)))
    )
    ratios = alternate(theirs, lambda: quiet_fit(scratch / f"run{next(runs)}", *flags), 3)
    row("Avalanche's whole sequence over ours", case, ratios)


PARTS = {part.__name__: part for part in (masks, fit, vid, avalanche)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    keep_freed_memory()  # As the command line does. The baselines gain from it too.
    header()
    for name in options.only:
        for case in (CONVNET, *LARGE):
            with tempfile.TemporaryDirectory() as scratch:
                PARTS[name](case, Path(scratch))

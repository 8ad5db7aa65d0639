"""The training speed figures of docs/measurements.md, each a ratio within one process."""

import argparse
import json
import logging
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import ClassVar

import peers
import torch
from lightning.pytorch import Callback, Trainer
from loops import BareStep, Case, UsualLoop
from timing import DEVICE, alternate, header, now, quiet_fit, row, seconds

from packlight.cli.hardware import keep_freed_memory
from packlight.distill.losses import mutual_information, vid_loss
from packlight.distill.terms import VIDTerm
from packlight.networks.taps import Survey

CONVNET = Case("convnet", 32, steps=50)
LARGE = (
    [Case("resnet50", 224, steps=50), Case("torchvision.models.vgg16", 224, steps=50)]
    if DEVICE.type == "cuda"
    else [Case("resnet18", 64, steps=15)]
)
PAIRED = {"convnet": ["block3", "block4"], "resnet18": ["layer3", "layer4"], "resnet50": ["layer3", "layer4"]}


class Turns(Callback):
    """Gives each rival an epoch before each epoch of a real fit, and times them all.

    `steps` is the fit's training steps with their loading. `epoch` adds validation, pruning and all files.
    """

    rivals: ClassVar[dict[str, Callable[[], object]]] = {}
    times: ClassVar[dict[str, list[float]]] = defaultdict(list)

    def on_train_epoch_start(self, trainer: Trainer, _: object) -> None:
        if trainer.current_epoch:
            self.on_train_end()
        for name, rival in self.rivals.items():
            self.times[name].append(seconds(rival))
        self._epoch_start = now()

    def on_train_batch_start(self, _trainer: Trainer, _module: object, _batch: object, index: int) -> None:
        if index == 0:
            self._steps_start = now()

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        if trainer.is_last_batch:
            self.times["steps"].append(now() - self._steps_start)

    def on_train_end(self, *_: object) -> None:
        self.times["epoch"].append(now() - self._epoch_start)

    @classmethod
    def during_fit(cls, folder: Path, flags: list[str], **rivals: Callable[[], object]) -> None:
        cls.rivals, cls.times = rivals, defaultdict(list)
        quiet_fit(folder, *flags, f"--trainer.callbacks={json.dumps([{'class_path': f'{__name__}.Turns'}])}")

    @classmethod
    def ratios(cls, first: str, second: str) -> list[float]:
        return [a / b for a, b in zip(cls.times[first], cls.times[second], strict=True)]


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
    if DEVICE.type == "cuda":
        flags += ["--data.on_device=true", f"--model.cuda_graphs={json.dumps(case == CONVNET)}"]
    Turns.during_fit(
        scratch / "run", flags, bare=warm_epoch(BareStep(case), case), usual=UsualLoop(case, root)
    )
    row("Images a second in `fit` over the bare step", case, Turns.ratios("bare", "steps"))
    row("The same with validation, pruning and files", case, Turns.ratios("bare", "epoch"))
    row("Images a second in `fit` over the usual loop", case, Turns.ratios("usual", "steps"))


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


def vid_profile(case: Case, _: Path) -> None:
    """What VID adds to a step, forward and backward, in shares of the step without it."""
    if case != CONVNET:
        return
    bare = BareStep(case).with_teacher()
    survey = Survey(bare.network[0], bare.images, "student")
    pairs = []
    for shape in map(survey.shape, PAIRED[case.backbone]):
        maps = torch.rand(case.batch, *shape, device=DEVICE).contiguous(memory_format=torch.channels_last)
        term = VIDTerm(shape, shape, narrow=True).to(DEVICE, memory_format=torch.channels_last)
        pairs.append((term, maps, maps.clone().requires_grad_()))

    def means() -> None:
        for term, teacher, student in pairs:
            term.mean(student).backward(teacher)

    def losses() -> None:
        for term, teacher, student in pairs:
            loss = vid_loss(teacher, student, term.variance())
            loss.backward()
            mutual_information(teacher, loss.detach())

    for name, work in (("mean networks", means), ("losses and information", losses)):
        row(f"VID's {name} over teacher forward plus student step", case, alternate(work, bare, 21)[1:])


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


def compiling(case: Case, _: Path) -> None:
    if case == CONVNET or DEVICE.type == "cuda":
        fast, eager = BareStep(case), BareStep(case)
        fast.forward = torch.compile(fast.network)
        row("Compiled step over the eager step", case, alternate(fast, eager, case.steps + 1)[1:])


PARTS = {part.__name__: part for part in (masks, fit, vid, vid_profile, avalanche, compiling)}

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

"""Shows that a change to the code leaves training as it was.

Record short seeded runs of every method before the change, and compare after it, on the same machine:

    python benchmarks/same_results.py record runs/before
    python benchmarks/same_results.py compare runs/before
"""

import argparse
import csv
import io
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import nn

import packlight
from packlight.cli.main import main
from packlight.networks.builtin import convnet
from packlight.seeds import seeded

TASKS = [
    {"name": name, "source": "digits", "classes": list(classes), "per_class": 20}
    for name, classes in {"a": "012", "b": "34", "c": "567"}.items()
]
COMMON = {
    "model.backbone": "same_results.network",
    "model.epochs": 2,
    "data.tasks": TASKS,
    "data.image_size": 8,
    "data.batch_size": 16,
    "trainer.accelerator": "cpu",
    "trainer.precision": "32-true",
    "trainer.enable_progress_bar": False,
}
SHORT, BASE = {"model.retrain_epochs": 2}, {"model.pretrained": True}
MASKS, DDP = {"model.masks": True, "model.mask_lr": 0.3}, {"trainer.devices": 2, "trainer.strategy": "ddp"}
ONE_TASK, TEACHER = {"data.tasks": TASKS[:1]}, "packnet/pack.safetensors"
LATER = {"data.tasks": [{**TASKS[0], "name": "d"}]}
LOSSES = {"task": 0.5, "vid": 2, "vid_lp": 1, "fitnet": 1, "attention": 1, "kd": 1, "dkd": 1}
STUDENT = {"model": "VIDStudent", "model.teacher": TEACHER, "model.teacher_task": "a", **ONE_TASK}
STUDENT |= {"model.allow_import": True, "model.losses": LOSSES}
TEACHERS = {
    "model.allow_import": True,
    "model.teachers": [
        {"teacher": "same_results.network", "teacher_size": 8},
        {"task": "b", "teacher": TEACHER},
    ],
}
BASELINES = ["ClassifierOnly", "IndividualNetworks", "JointTraining", "LwF", "FineTune"]
# Later runs read the packs of earlier ones.
RUNS: dict[str, dict[str, Any]] = {
    "packnet": SHORT,
    "per-task": {**SHORT, "model.norm": "per_task", "model.optimizer": "AdamW"},
    "gradual": {**SHORT, "model.prune_steps": 3, "trainer.accumulate_grad_batches": 2},
    "budget": {**SHORT, "model.accuracy_budget": 0.05, "model.prune_steps": 2, "data.holdout": 0.2},
    "masks": {**SHORT, **MASKS, "model.schedule": "step", "model.step_epochs": 1},
    "from-scratch": {"config": "from-scratch", **SHORT},
    "float64": {**SHORT, "trainer.precision": "64-true", "model.schedule": "linear"},
    "bfloat16": {**SHORT, **MASKS, "trainer.precision": "bf16-mixed", "model.optimizer": "Muon"},
    "base": BASE,
    "base-masks": {**BASE, **MASKS, "model.norm": "frozen"},
    "base-gains": {**BASE, "model.masks": False, "model.frozen_statistics": False},
    "published": {**BASE, **SHORT, "model.prune_ratio": [0.5, 0.5, 0]},
    "teachers": {**SHORT, **MASKS, **TEACHERS},
    "self": {**SHORT, **MASKS, "model.teachers": [{"teacher": "self"}]},
    "base-teachers": {**BASE, **TEACHERS},
    "classifier": {"model": "Classifier", **ONE_TASK},
    "student": STUDENT,
    "batchnorm": {"model": "BNReference", **ONE_TASK},
    "no-batchnorm": {"model": "BNReference", "model.layer": "none", **ONE_TASK},
    "added": {**SHORT, **LATER, "model.pack": "per-task/pack.safetensors"},
    "added-to-base": {**LATER, "model.pack": "base/pack.safetensors"},
    "added-to-full": {**SHORT, **LATER, **MASKS, "model.pack": "classifier/pack.safetensors"},
    "pruned-later": {**SHORT, "model.pack": "classifier/pack.safetensors"},
    **{name: {"model": name, **SHORT} for name in BASELINES},
    **{f"{name}-base": {"model": name, **BASE, **SHORT} for name in BASELINES},
    "ddp": {**SHORT, **DDP, **MASKS, "model.norm": "per_task"},
    "ddp-base": {**BASE, **DDP, **MASKS, **TEACHERS},
    "ddp-student": {**STUDENT, **DDP},
    "ddp-LwF": {"model": "LwF", **SHORT, **DDP},
}


def network(pretrained: bool = False) -> nn.Module:
    """A small network with dropout and biases. Its "pretrained" weights are the same every time."""
    with seeded("same results", pretrained):
        layers = convnet(num_classes=16, widths=[8, 12, 16])
        layers.extend([nn.LayerNorm(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 10)])
        for _ in range(30 * pretrained):
            layers(torch.randn(8, 3, 8, 8))
    return layers


def fit(name: str) -> None:
    first = {key: value for key, value in RUNS[name].items() if key in ("config", "model")}
    settings = {**first, **COMMON, **RUNS[name], "trainer.default_root_dir": name}
    args = ["fit", *(f"--{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in settings.items())]
    if "trainer.devices" in settings:
        paths = [Path(__file__).resolve().parent, Path(packlight.__file__).parent.parent]
        variables = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(map(str, paths))}
        command = [sys.executable, "-m", "packlight", *args]
        subprocess.run(command, env=variables, check=True, stdout=subprocess.DEVNULL)
        return
    with redirect_stdout(io.StringIO()):
        if main(args):
            raise SystemExit(f"{name} failed")


def outcome(run: Path) -> dict[str, Any]:
    """Each task's tensors as bytes, the scores, and the curves without their times."""
    found: dict[str, Any] = {}
    for file in sorted(run.rglob("*.safetensors")):
        pack = packlight.load_pack(file, allow_import=True)
        found[f"bytes of {file.name}"] = file.read_bytes()
        for task in pack.tasks:
            state = pack.network(task).state_dict()
            found[f"tensors of {task}"] = {key: tensor.numpy().tobytes() for key, tensor in state.items()}
    found["accuracy matrix"] = json.loads((run / "results.json").read_text())["accuracy_matrix"]
    with (run / "metrics.csv").open() as curves:
        found["curves"] = [{**row, "seconds": None} for row in csv.DictReader(curves)]
    return found


def compare(recorded: Path, names: list[str]) -> int:
    """Repeat the runs, print what differs in each, and return how many differ."""
    unlike = 0
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        shutil.copytree(recorded, ".", dirs_exist_ok=True)
        for name in names:
            shutil.rmtree(name)
            fit(name)
            before, now = outcome(recorded / name), outcome(Path(name))
            now["curves"] = [{key: row.get(key) for key in before["curves"][0]} for row in now["curves"]]
            changed = [key for key in before | now if before.get(key) != now.get(key)]
            print(f"{name:28}{', '.join(changed) or 'the same'}", flush=True)
            unlike += bool(changed)
    print(f"{len(names) - unlike} of {len(names)} runs are the same.")
    return unlike


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS), metavar="RUN")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    if options.action == "compare":
        sys.exit(bool(compare(options.folder.resolve(), options.only)))
    options.folder.mkdir(parents=True, exist_ok=True)
    with chdir(options.folder):
        for name in options.only:
            fit(name)

"""What the commands give for a finished run. The release's record and the tests both collect it here."""

import csv
import io
import json
from contextlib import redirect_stdout
from pathlib import Path

import torch
from safetensors import safe_open
from support import ROOT, cli, probe, results, write_images

import packlight

RELEASE = ROOT / "tests/fixtures/release-0.1"


def printed(*args):
    """The standard output of a command that must succeed."""
    with redirect_stdout(io.StringIO()) as output:
        try:
            status = cli(*args)
        except SystemExit as stop:  # After --help and --print_config.
            status = stop.code
    assert status == 0
    return output.getvalue()


def metrics(folder):
    with Path(folder, "metrics.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def packs_by_task(folder):
    return {task: Path(folder, entry["pack"]) for task, entry in results(folder)["tasks"].items()}


@torch.no_grad()
def logits_by_task(folder):
    return {
        task: packlight.load_pack(path, allow_import=True).network(task)(probe()).tolist()
        for task, path in packs_by_task(folder).items()
    }


def seals_by_task(folder):
    return {task: packlight.load_pack(path).task(task).seal for task, path in packs_by_task(folder).items()}


def pack_outputs(folder):
    """The outputs of inspect, predict and export for a run's last task. It writes into the working folder."""
    task, pack = list(packs_by_task(folder).items())[-1]
    chosen = [pack, "--task", task, "--allow-import"]
    images = write_images("images", ["cat"], count=1)
    lines = printed("predict", *chosen, images, "--top-k", 2, "--batch-size", 1, "--device", "cpu")
    printed("export", *chosen, "--out", "exported.safetensors")
    with safe_open("exported.safetensors", "pt") as file:
        exported = {"metadata": dict(sorted(file.metadata().items())), "tensors": sorted(file.keys())}
    return {
        "inspect": json.loads(printed("inspect", pack, "--json")),
        "predict": [json.loads(line) for line in lines.splitlines()],
        "export": exported,
    }


def scores(folder, command):
    """The file that `packlight test` or `packlight validate` writes."""
    printed(command, "--ckpt_path", Path(folder, "last.ckpt"), "--model.allow_import", "true")
    return results(folder, f"results-{command}.json")

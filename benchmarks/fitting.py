"""Fits through the command line that are run once, and continued if they were stopped."""

import json
from pathlib import Path

from packlight.cli.main import main

CONFIGS = Path(__file__).parent.parent / "configs"
_OURS = "--model.allow_import", "true"  # The checkpoints are those that `fit` has written.


def packlight(*args: object) -> None:
    if main([str(arg) for arg in args]):
        raise SystemExit(1)


def fit(config: str, folder: Path, root: str, settings: dict[str, str]) -> float:
    """Train unless that is done, and return the top-1 on held-out training images."""
    results, checkpoint = folder / "results.json", folder / "last.ckpt"
    if not checkpoint.exists():
        flags = [part for key, value in settings.items() for part in (f"--{key}", value)]
        where = ["--data.root", root, "--trainer.default_root_dir", folder]
        packlight("fit", "--config", CONFIGS / f"{config}.yaml", *where, *flags)
    elif not (results.exists() and json.loads(results.read_text())["finished"]):
        packlight("fit", "--ckpt_path", checkpoint, *_OURS)
    return json.loads(results.read_text())["mean_top1"]


def test(folder: Path) -> float:
    results = folder / "results-test.json"
    if not results.exists():
        packlight("test", "--ckpt_path", folder / "last.ckpt", *_OURS)
    return json.loads(results.read_text())["mean_top1"]

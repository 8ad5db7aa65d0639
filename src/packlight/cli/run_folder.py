"""Which folder a run writes into, and what it holds in the end. A new run never takes an old one's."""

import json
import os
import re
import secrets
import shlex
import time
from pathlib import Path
from typing import Any

from packlight.cli.launch import is_restart
from packlight.cli.yaml_text import dump_yaml
from packlight.errors import PacklightError, require
from packlight.files import user_path, write_atomically
from packlight.report import run_files
from packlight.report.text import summary
from packlight.seeds import derive_seed
from packlight.training.checkpoint import read_checkpoint

JOBS = "jobs"
JOBS_RECORD = f"{JOBS}/settings.json"  # It marks a run whose tasks go side by side.
_HEADER = "# The settings of this run, written by packlight.\n"


def choose(setting: object, checkpoint: Path | None, args: list[str]) -> Path:
    """The folder that was asked for, or the checkpoint's, or a new one under `runs/`.

    Other ranks may choose otherwise, and are told the first one's when they have joined it.
    """
    if setting is not None:
        return user_path(str(setting))
    if checkpoint:
        return checkpoint.parent
    if job := os.environ.get("SLURM_JOB_ID"):  # A requeued job has the same id, and may run several fits.
        folder = Path("runs", f"slurm-{job}-{derive_seed(*args) % 16**6:06x}").absolute()
        if is_restart() or not folder.exists():
            return folder
    name = f"{time.strftime('%Y-%m-%d-%H%M%S')}-{secrets.token_hex(2)}"  # Runs may start in one second.
    return Path("runs", name).absolute()


def check_available(folder: Path, resumed: Path | None) -> None:
    """Refuse a folder that holds a run, unless that run is the one being resumed."""
    require(folder.is_dir() or not folder.exists(), f"default_root_dir {folder} is a file, not a folder.")
    require(
        not re.search(r"[\ud800-\udfff]", str(folder)),
        f"{str(folder)!r} is not UTF-8 text, and a pack cannot be read from such a path. Choose another "
        "--trainer.default_root_dir.",
    )
    require(
        not (folder / JOBS_RECORD).exists(),
        f"{folder} holds a run whose tasks went side by side. Continue it with the same command, --jobs or "
        "--slurm included, or choose another --trainer.default_root_dir.",
    )
    config, last = folder / run_files.CONFIG, folder / run_files.LAST_CHECKPOINT
    if not (resumed and last.exists() and resumed.samefile(last)):
        kept = any(
            (folder / name).exists() for name in (run_files.RESULTS, run_files.PACK, run_files.METRICS)
        )
        require(
            not kept and not (last.exists() and read_checkpoint(last)["position"]["epochs"]),
            f"{folder} already holds a run. Continue it with --ckpt_path {last}, or choose another "
            "--trainer.default_root_dir.",
        )
    require(
        not config.exists() or config.read_bytes().startswith(_HEADER.strip().encode()),
        f"the run would overwrite {config}, which is not its own. Choose another --trainer.default_root_dir.",
    )


def write_config(folder: Path, config: dict[str, Any]) -> None:
    write_atomically(folder / run_files.CONFIG, _HEADER + dump_yaml(config))


def read_record(path: Path) -> Any:
    """A JSON file that an earlier command left."""
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise PacklightError(f"{path} is damaged. Put it back, or start a new run.") from None


def outcome(folder: Path, command: str) -> str:
    """What a command prints at its end: the scores, and where the files are."""
    if command != "fit":
        path = folder / run_files.EVALUATION_RESULTS["val" if command == "validate" else "test"]
        return f"{summary(json.loads(path.read_bytes()))}\n\nResults: {short(path)}"
    if not (folder / run_files.RESULTS).exists():
        return "Stopped before the end of the first epoch. The same command starts the run again."
    results = json.loads((folder / run_files.RESULTS).read_bytes())
    lines = [f"\n{summary(results)}\n"]
    if not results["finished"] and not (folder / JOBS_RECORD).exists():
        last = shlex.quote(short(folder / run_files.LAST_CHECKPOINT))
        done, planned = results["epochs"].values()
        lines.append(f"Stopped after {done} of {planned} epochs. To go on: packlight fit --ckpt_path {last}")
    names = sorted(file.name for file in folder.iterdir() if not file.name.startswith("."))
    return "\n".join([*lines, f"Files in {short(folder)}: {', '.join(names)}"])


def short(path: Path) -> str:
    """Relative to the working folder, if it is below it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)

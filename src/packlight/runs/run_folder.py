"""Which folder a run writes into, and what it holds in the end. A new run never takes an old one's."""

import json
import os
import re
import secrets
import shlex
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from packlight.errors import PacklightError, require
from packlight.files import mode_for_copies, user_path, write_atomically
from packlight.report.text import summary
from packlight.results import run_files
from packlight.runs.launch import is_restart
from packlight.seeds import derive_seed
from packlight.training.callbacks.locking import locked, other_run_in
from packlight.yaml_text import dump_yaml

JOBS = "jobs"
JOBS_RECORD = f"{JOBS}/settings.json"  # It marks a run whose tasks go side by side.
_HEADER = "# The settings of this run, written by packlight.\n"


def choose(setting: str | None, checkpoint: Path | None, config: Callable[[], object]) -> Path:
    """The folder that was asked for, or the checkpoint's, or a new one under `runs/`.

    Other ranks may choose otherwise, and are told the first one's when they have joined it.
    """
    if setting is not None:
        return user_path(setting)
    if checkpoint:
        return checkpoint.parent
    if job := os.environ.get("SLURM_JOB_ID"):  # A requeued job has the same id, and may run several fits.
        folder = Path("runs", f"slurm-{job}-{derive_seed(config()) % 16**6:06x}").absolute()
        if is_restart() or not folder.exists():
            return folder
    name = f"{time.strftime('%Y-%m-%d-%H%M%S')}-{secrets.token_hex(2)}"  # Runs may start in one second.
    return Path("runs", name).absolute()


def check_available(folder: Path, resumed: Path | None) -> None:
    """Refuse a folder that holds a run, unless that run is the one being resumed."""
    require(folder.is_dir() or not folder.exists(), f"the run's folder {folder} is a file.")
    require(
        not re.search(r"[\ud800-\udfff]", str(folder)),
        f"{str(folder)!r} is not UTF-8 text, and no pack can be read from there. Choose another --out.",
    )
    require(
        not (folder / JOBS_RECORD).exists(),
        f"{folder} holds a run whose tasks went side by side. Continue it with the same command, --jobs or "
        "--slurm included, or choose another --out.",
    )
    if refusal := other_run_in(folder, resumed):
        raise PacklightError(refusal)
    config = folder / run_files.CONFIG
    require(
        not config.exists() or config.read_bytes().startswith(_HEADER.strip().encode()),
        f"the run would overwrite {config}, which is not its own. Choose another --out.",
    )


def claimed(folder: Path, config: dict[str, Any]) -> AbstractContextManager[None]:
    """Make and lock a run's folder. It is no more open than a pack that the run adds to."""
    pack = config["model"]["init_args"].get("pack")
    mode = mode_for_copies(Path(pack)) if pack and Path(pack).exists() else 0o666
    folder.mkdir(mode | (mode & 0o444) >> 2, parents=True, exist_ok=True)
    return locked(folder)


def write_config(folder: Path, config: dict[str, Any]) -> None:
    write_atomically(folder / run_files.CONFIG, _HEADER + dump_yaml(config))


def read_record(path: Path) -> Any:
    """A JSON file that an earlier command left."""
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise PacklightError(f"{path} is damaged. Put it back, or start a new run.") from None


def require_same_settings(folder: Path, old: dict[str, Any], new: dict[str, Any]) -> None:
    """Refuse to continue what a folder holds under other settings than it began with."""
    other = [
        f"{name!r} was {json.dumps(old[name], ensure_ascii=False):.100}"
        for name in new
        if name in old and _without_nulls(old[name]) != _without_nulls(new[name])
    ]
    require(
        not other,
        f"{folder} was begun with other settings: {', '.join(other)}. Repeat those, or choose another --out.",
    )


def _without_nulls(value: Any) -> Any:
    """Entries of a list still match after a release has given them more keys."""
    if isinstance(value, list):
        return [
            {k: v for k, v in one.items() if v is not None} if isinstance(one, dict) else one for one in value
        ]
    return value


def outcome(folder: Path, command: str) -> str:
    """What a run shows at its end: the scores, and where the files are."""
    if command != "fit":
        path = folder / run_files.EVALUATION_RESULTS["val" if command == "validate" else "test"]
        return f"{summary(json.loads(path.read_bytes()))}\n\nResults: {short(path)}"
    if not (folder / run_files.RESULTS).exists():
        return "Stopped before the end of the first epoch. The same command starts the run again."
    results = json.loads((folder / run_files.RESULTS).read_bytes())
    lines = [f"\n{summary(results)}\n"]
    if not results["finished"] and not (folder / JOBS_RECORD).exists():
        done, planned = results["epochs"].values()
        lines.append(f"Stopped after {done} of {planned} epochs. {how_to_resume(folder)}")
    names = sorted(file.name for file in folder.iterdir() if not file.name.startswith("."))
    return "\n".join([*lines, f"Files in {short(folder)}: {', '.join(names)}"])


def how_to_resume(folder: Path) -> str:
    return f"To go on: packlight fit --ckpt_path {shlex.quote(short(folder / run_files.LAST_CHECKPOINT))}"


def short(path: Path) -> str:
    """Relative to the working folder, if it is below it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)

"""Which folder a run writes into. A new run never takes an old one's."""

import secrets
import time
from pathlib import Path
from typing import Any

import yaml

from packlight.errors import require
from packlight.files import write_atomically
from packlight.report import run_files
from packlight.training.checkpoint import read_checkpoint

_HEADER = "# The settings of this run, written by packlight.\n"


def unused_folder() -> Path:
    """A name under `runs/`: the time, and a random tail for runs that start in the same second."""
    return Path("runs", f"{time.strftime('%Y-%m-%d-%H%M%S')}-{secrets.token_hex(2)}").absolute()


def check_available(folder: Path, resumed: Path | None) -> None:
    """Refuse a folder that holds a run, unless that run is the one being resumed."""
    require(folder.is_dir() or not folder.exists(), f"default_root_dir {folder} is a file, not a folder.")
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
    write_atomically(
        folder / run_files.CONFIG, _HEADER + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    )

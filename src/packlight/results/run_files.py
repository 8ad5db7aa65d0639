"""The files in a run's folder."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from packlight.files import remove_partial, write_atomically

CONFIG = "config.yaml"
LAST_CHECKPOINT = "last.ckpt"
BEST_CHECKPOINT = "best.ckpt"
JOB_CONFIG = "job.yaml"  # It marks the folder of one job of a run, which is no run itself.
JOURNAL = "journal"
METRICS = "metrics.csv"
PACK = "pack.safetensors"
RESULTS = "results.json"
STUDY = "study.json"  # In the folder that holds VARIANT/SEED for each run of a study.
EVALUATION_RESULTS = {"val": "results-validate.json", "test": "results-test.json"}


def has_trained(folder: Path) -> bool:
    """Whether a run in this folder has finished an epoch."""
    return any((folder / name).exists() for name in (RESULTS, METRICS, PACK))


def remove_partial_files(folder: Path) -> None:
    """Remove the half-written files that a killed fit left in its folder."""
    for name in (CONFIG, LAST_CHECKPOINT, BEST_CHECKPOINT, METRICS, PACK, RESULTS):
        remove_partial(folder / name)


def task_pack(number: int, task: str) -> str:
    """The pack of one task among many. The number keeps apart names that a file system would confuse."""
    return f"packs/{number}-{re.sub(r'[^A-Za-z0-9_-]+', '_', task)[:60]}.safetensors"


def write_results(path: Path, results: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(results, indent=2) + "\n")


def write_metrics(path: Path, rows: list[dict[str, Any]]) -> None:
    """One row an epoch. A column that an epoch lacks is empty."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows({key: as_cell(value) for key, value in row.items()} for row in rows)
    write_atomically(path, text.getvalue())


def as_cell(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r'")) else value

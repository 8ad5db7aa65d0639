"""`--jobs` and `--slurm`: how many fits run at a time, and what each of them runs on."""

import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit
import torch

from packlight.cli.hardware import visible_gpus
from packlight.cli.yaml_text import parse_yaml
from packlight.errors import PacklightError, nearest, require

HELP = {
    "--jobs": ("N", "Train the tasks on a base side by side, N at a time. auto or 0 is one a GPU or core."),
    "--slurm": ("SETTINGS", "Send those jobs to SLURM, with submitit's parameters, like '{partition: gpu}'."),
}
_ON_SLURM_AT_A_TIME = 64
# submitit's own time limits are five minutes on SLURM and two locally.
_SLURM_DEFAULTS = {"job_name": "packlight", "time": 12 * 60}
_LOCAL_MINUTES = 10**7
_SLURM_NAMES = {"name": "job_name", "timeout_min": "time", "tasks_per_node": "ntasks_per_node"}


@dataclass(frozen=True)
class Placement:
    """`jobs` is 0 to leave it to the hardware. `slurm` is None for local processes."""

    jobs: int
    slurm: dict[str, Any] | None

    @classmethod
    def of(cls, jobs: object, slurm: str | None) -> "Placement | None":
        """From the values of the two flags. Without either, nothing goes side by side."""
        if jobs is None and slurm is None:
            return None
        require(
            sys.platform != "win32",
            "--jobs and --slurm run through submitit, which does not work on Windows. Leave them out, or "
            "start a fit for each task and join their packs with `packlight merge`.",
        )
        count = "0" if jobs in (None, "auto") else str(jobs)
        require(count.isdecimal(), f"--jobs must be auto, or a number from 0 up, not {count!r}.")
        return cls(int(count), None if slurm is None else _slurm_parameters(slurm))

    def slots(self, fits: int, trainer: dict[str, Any]) -> list[dict[str, str]]:
        """The environment of each fit that runs at one time, out of so many with these trainer settings."""
        if self.slurm is not None:
            return [{}] * min(self.jobs or _ON_SLURM_AT_A_TIME, fits)
        gpus = visible_gpus() if trainer["accelerator"] in ("auto", "gpu", "cuda") else []
        require(
            not gpus or asks_for_one_device(trainer),
            "a local job gets one GPU. Leave out trainer.devices, and choose with CUDA_VISIBLE_DEVICES.",
        )
        threads, fixed = torch.get_num_threads(), "OMP_NUM_THREADS" in os.environ
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = min(self.jobs or len(gpus) or (max(1, cores // threads) if fixed else threads), fits)
        share = {"OMP_NUM_THREADS": str(threads if fixed else max(1, threads // count))}
        return [share | {"CUDA_VISIBLE_DEVICES": gpus[n % len(gpus)] if gpus else ""} for n in range(count)]

    def check_folder(self, folder: Path) -> None:
        """Refuse a path that submitit or a batch script would read as something else."""
        text = str(folder)
        odd = re.search("%[jtAa]", text) if self.slurm is None else "%" in text or not text.isprintable()
        require(not odd, f"jobs cannot run in {text!r}. Choose a folder without % and control characters.")

    def executor(self, folder: Path) -> submitit.Executor:
        executor = submitit.LocalExecutor(folder) if self.slurm is None else submitit.SlurmExecutor(folder)
        executor.update_parameters(**{"timeout_min": _LOCAL_MINUTES} if self.slurm is None else self.slurm)
        return executor


def asks_for_one_device(trainer: dict[str, Any]) -> bool:
    return trainer["devices"] in ("auto", 1, "1") and trainer["num_nodes"] == 1


def _slurm_parameters(text: str) -> dict[str, Any]:
    """`SlurmExecutor`'s parameters. `AutoExecutor`'s names for them are accepted too."""
    given = parse_yaml(text, "--slurm")
    require(isinstance(given, dict), "--slurm takes settings like '{partition: gpu, time: 600}', or '{}'.")
    parameters: dict[str, Any] = dict(_SLURM_DEFAULTS)
    known = submitit.SlurmExecutor._valid_parameters()
    for key, value in given.items():
        name = str(key).removeprefix("slurm_")
        name, value = ("mem", f"{value}G") if name == "mem_gb" else (_SLURM_NAMES.get(name, name), value)
        require(name in known, f"--slurm: submitit has no parameter {key!r}. {nearest(name, known)}")
        parameters[name] = value
    require(
        # YAML reads 4:00:00 as the number 14400.
        type(parameters["time"]) is int
        and parameters["time"] > 0
        and not re.search(r"time\w*\W+\d+:\d", text),
        "--slurm: time is a whole number of minutes, such as 240.",
    )
    for name in ("nodes", "ntasks_per_node"):
        require(parameters.get(name, 1) == 1, f"--slurm: {name} must be 1, because a job is one process.")
    for name in ("setup", "teardown", "srun_args"):
        lines = parameters.get(name, [])
        require(
            isinstance(lines, list) and all(isinstance(line, str) for line in lines),
            f"--slurm: {name} must be a list of text.",
        )
    require(
        isinstance(parameters.get("additional_parameters", {}), dict),
        "--slurm: additional_parameters must be like {reservation: ours}.",
    )
    require("array_parallelism" not in parameters, "--slurm: in place of array_parallelism, set --jobs.")
    if not (shutil.which("sbatch") and shutil.which("srun")):
        raise PacklightError("--slurm needs SLURM's sbatch and srun. For local processes, use --jobs alone.")
    return parameters

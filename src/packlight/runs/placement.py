"""`--jobs` and `--slurm`: how many fits run at a time, and what each of them runs on."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit
import torch

from packlight.errors import require
from packlight.runs import slurm as cluster
from packlight.runs.hardware import visible_gpus

_ON_SLURM_AT_A_TIME = 64
_LOCAL_MINUTES = 10**7  # submitit's own limit is two minutes.


@dataclass(frozen=True)
class Placement:
    """`jobs` is 0 to leave it to the hardware. `slurm` is None for local processes."""

    jobs: int
    slurm: dict[str, Any] | None

    @classmethod
    def of(cls, jobs: object, slurm: str | Mapping[str, Any] | None) -> "Placement | None":
        """From the values of `jobs` and `slurm`. Without either, nothing goes side by side."""
        if jobs is None and slurm is None:
            return None
        require(
            sys.platform != "win32",
            "--jobs and --slurm run through submitit, which does not work on Windows. Leave them out, or "
            "start a fit for each task and join their packs with `packlight merge`.",
        )
        count = "0" if jobs in (None, "auto") else str(jobs)
        require(count.isdecimal(), f"--jobs must be auto, or a number from 0 up, not {count!r}.")
        return cls(int(count), None if slurm is None else cluster.parameters(slurm))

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
        executor = submitit.LocalExecutor(folder) if self.slurm is None else cluster.Executor(folder)
        executor.update_parameters(**{"timeout_min": _LOCAL_MINUTES} if self.slurm is None else self.slurm)
        return executor


def asks_for_one_device(trainer: dict[str, Any]) -> bool:
    return trainer["devices"] in ("auto", 1, "1") and trainer["num_nodes"] == 1

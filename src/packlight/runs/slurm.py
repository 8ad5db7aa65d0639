"""submitit's executor for SLURM, with its parameters checked and with a suspended job counted as alive."""

import re
import shutil
from collections.abc import Mapping
from typing import Any

from submitit.slurm import slurm

from packlight.errors import PacklightError, nearest, require
from packlight.yaml_text import parse_yaml

_DEFAULTS = {"job_name": "packlight", "time": 12 * 60}  # submitit's own limit is five minutes.
_OTHER_NAMES = {"name": "job_name", "timeout_min": "time", "tasks_per_node": "ntasks_per_node"}
_ENDED = ("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_ME", "TIMEOUT")


class _Watcher(slurm.SlurmInfoWatcher):
    def is_done(self, job_id: str, mode: str = "standard") -> bool:
        """submitit takes every state that it does not know as the end, and never asks for it again."""
        return self.get_state(job_id, mode).upper().startswith(_ENDED)


class _Job(slurm.SlurmJob):
    watcher = _Watcher(delay_s=600)


class Executor(slurm.SlurmExecutor):
    job_class = _Job

    @classmethod
    def affinity(cls) -> int:
        """`parameters` looks for SLURM's commands, after it has named any wrong parameter."""
        return 1


def parameters(given: str | Mapping[str, Any]) -> dict[str, Any]:
    """`SlurmExecutor`'s parameters, from a mapping or its YAML. `AutoExecutor`'s names are accepted too."""
    settings = parse_yaml(given, "--slurm") if isinstance(given, str) else given
    require(
        isinstance(settings, Mapping), "--slurm takes settings like '{partition: gpu, time: 600}', or '{}'."
    )
    found: dict[str, Any] = dict(_DEFAULTS)
    for key, value in settings.items():
        name = str(key).removeprefix("slurm_")
        found |= {"mem": f"{value}G"} if name == "mem_gb" else {_OTHER_NAMES.get(name, name): value}
    require(
        # YAML reads 4:00:00 as the number 14400.
        type(found["time"]) is int and found["time"] > 0 and not re.search(r"time\w*\W+\d+:\d", str(given)),
        "--slurm: time is a whole number of minutes, such as 240.",
    )
    for name in ("nodes", "ntasks_per_node"):
        require(found.get(name, 1) == 1, f"--slurm: {name} must be 1, because a job is one process.")
    for name in ("setup", "teardown", "srun_args"):
        lines = found.get(name, [])
        require(
            isinstance(lines, list) and all(isinstance(line, str) for line in lines),
            f"--slurm: {name} must be a list of text.",
        )
    require(
        isinstance(found.get("additional_parameters", {}), dict),
        "--slurm: additional_parameters must be like {reservation: ours}.",
    )
    require("array_parallelism" not in found, "--slurm: in place of array_parallelism, set --jobs.")
    try:
        Executor(".").update_parameters(**found)
    except ValueError as error:  # Its first line has the fault, and the others list the parameters.
        known = re.findall(r"- (\w+) \(default", str(error))
        name = next((name for name in found if name not in known), "")
        fault = f"submitit has no parameter {name!r}. {nearest(name, known)}" if known else error
        raise PacklightError(f"--slurm: {fault}") from None
    if not (shutil.which("sbatch") and shutil.which("srun")):
        raise PacklightError("--slurm needs SLURM's sbatch and srun. For local processes, use --jobs alone.")
    return found

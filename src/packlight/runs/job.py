"""A fit in a process of its own, and as a job of submitit. A job's machine imports no torch for this."""

import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from filelock import FileLock
from submitit.helpers import Checkpointable, clean_env

from packlight.results import run_files

LOG = "fit.log"
_ERROR = "packlight: error: "
_SECONDS_TO_STOP = 10


@dataclass(frozen=True)
class Fit:
    """`config` is the file with all of its settings, and `name` is for messages."""

    name: str
    folder: Path
    config: Path

    @property
    def checkpoint(self) -> Path | None:
        """What it goes on from, if it has begun."""
        return self.folder / run_files.LAST_CHECKPOINT if run_files.has_trained(self.folder) else None

    def command(self) -> list[str]:
        """The command that starts it, or that resumes it."""
        args = ["fit", "--config", self.config, "--out", self.folder]
        args += ["--ckpt_path", self.checkpoint] if self.checkpoint else []
        return [sys.executable, "-m", "packlight", *map(str, args)]


@dataclass(frozen=True)
class Failure:
    """A fit that failed `by_itself` was not ended from outside, and would likely fail again."""

    cause: str
    by_itself: bool = False


@dataclass
class Job(Checkpointable):
    """Runs a fit for as long as it is wanted. SLURM may requeue it, and the fit then resumes.

    It is wanted while its `ticket` exists, and the process `parent` if it has one. It holds the lock beside
    its ticket until the fit is gone.
    """

    fit: Fit
    ticket: Path
    parent: int | None
    variables: dict[str, str]
    working_folder: Path

    def __call__(self) -> Failure | None:
        with FileLock(self.ticket.with_suffix(".lock")):
            if not self._is_wanted():
                return Failure("it was stopped.")
            self.fit.folder.mkdir(parents=True, exist_ok=True)
            with (self.fit.folder / LOG).open("a+b") as log:
                start, status = log.tell(), self._run(log)
                log.seek(start)
                return _failure(status, log.read().decode(errors="replace")) if status else None

    def _is_wanted(self) -> bool:
        try:
            if self.parent is not None:
                os.kill(self.parent, 0)
        except OSError:
            return False
        return self.ticket.exists()

    def _run(self, log: IO[bytes]) -> int:
        with clean_env():  # With SLURM's variables, Lightning would take the fit for one rank of many.
            process = launch(self.fit.command(), os.environ | self.variables, self.working_folder, log)
        try:
            while self._is_wanted():
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(0.5)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_STOP)
            process.kill()
        return process.wait()


def launch(
    command: list[str], variables: dict[str, str], folder: Path, log: IO[bytes]
) -> subprocess.Popen[bytes]:
    """A process of its own, because submitit ignores SIGTERM, and DDP repeats the command for each rank."""
    return subprocess.Popen(
        command, env=variables, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
    )


def _failure(status: int, printed: str) -> Failure:
    if status < 0 or status > 128:
        return Failure(f"it was ended by signal {abs(status) % 128}.")
    if _ERROR in printed:
        return Failure(printed.rpartition(_ERROR)[2].partition("\n")[0], by_itself=True)
    return Failure(printed.strip().rpartition("\n")[2] or f"it ended with status {status}.", by_itself=True)

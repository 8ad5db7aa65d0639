"""Runs fits side by side through submitit: the tasks of one run, or the runs of a study."""

import logging
import os
import secrets
import shutil
import signal
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

import submitit
from filelock import FileLock
from submitit.core.utils import FailedJobError, FailedSubmissionError, UncompletedJobError

from packlight.errors import PacklightError
from packlight.report.text import printable
from packlight.runs.job import LOG, Failure, Fit, Job
from packlight.runs.placement import Placement
from packlight.runs.run_folder import short

log = logging.getLogger(__name__)

_SCRATCH = ".submitit"
_POLL_SECONDS = 0.2


class Ended(NamedTuple):
    """A fit that no longer runs. Without a failure it may still have stopped at a limit of its trainer."""

    fit: Fit
    failure: Failure | None
    log: Path

    def explained(self, name: str) -> str:
        """A line for what the fit left unfinished."""
        cause = self.failure.cause if self.failure else "it stopped at a limit of its trainer."
        return printable(f"{name}: {cause} Its log is {short(self.log)}")


class Jobs:
    """A queue of fits under a folder that the caller has locked.

    On entry, no job of an earlier command trains there any longer. On exit, none of this one does.
    """

    def __init__(self, folder: Path, placement: Placement, slots: list[dict[str, str]]) -> None:
        self._scratch, self._placement, self._slots = folder / _SCRATCH, placement, slots
        self._waiting: deque[Fit] = deque()
        self._running: dict[int, tuple[Fit, submitit.Job[Failure | None]]] = {}  # By slot.
        self._has_logs = False

    def __enter__(self) -> Self:
        self._stop_all()
        self._executor = self._placement.executor(self._scratch)
        return self

    def __exit__(self, *error: object) -> None:
        self._stop_all()
        for _, job in self._running.values():
            if self._placement.slurm is None:
                job.wait()
            else:
                with suppress(OSError):
                    job.cancel(check=False)
        if not self._has_logs:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def add(self, fits: Iterable[Fit]) -> None:
        self._waiting.extend(fits)

    def as_they_end(self) -> Iterator[list[Ended]]:
        """Run the queue, and give the fits that have newly ended. More may be added meanwhile."""
        while self._waiting or self._running:
            self._fill_slots()
            done = [slot for slot, (_, job) in self._running.items() if job.done()]
            if done:
                yield [self._ended(*self._running.pop(slot)) for slot in done]
            else:
                time.sleep(_POLL_SECONDS)

    def _fill_slots(self) -> None:
        for slot, variables in enumerate(self._slots):
            if self._waiting and slot not in self._running:
                fit = self._waiting.popleft()
                with _ctrl_c_held_back():
                    self._running[slot] = fit, self._submit(fit, variables)

    def _submit(self, fit: Fit, variables: dict[str, str]) -> submitit.Job[Failure | None]:
        ticket, local = self._scratch / f"{secrets.token_hex(8)}.ticket", self._placement.slurm is None
        self._scratch.mkdir(parents=True, exist_ok=True)
        ticket.touch()
        try:
            job = self._executor.submit(
                Job(fit, ticket, os.getpid() if local else None, variables, Path.cwd())
            )
        except (FailedJobError, FailedSubmissionError) as error:
            raise PacklightError(f"SLURM refused the job: {' '.join(str(error).split())}") from None
        started = "Started" if local else f"Submitted job {job.job_id} for"
        log.info("%s", printable(f"{started} {fit.name}: {short(fit.folder / LOG)}"))
        return job

    def _ended(self, fit: Fit, job: submitit.Job[Failure | None]) -> Ended:
        try:
            return Ended(fit, job.result(), fit.folder / LOG)
        except UncompletedJobError:
            self._has_logs = True
            file = job.paths.stderr if job.paths.stderr.exists() else job.paths.stdout
            return Ended(fit, Failure(f"its job {job.job_id} ended early, in the state {job.state}."), file)

    def _stop_all(self) -> None:
        """Withdraw every ticket, and wait for the jobs that had one. A job that starts later ends at once."""
        for ticket in list(self._scratch.glob("*.ticket")):
            ticket.unlink()
        for lock in list(self._scratch.glob("*.lock")):
            with FileLock(lock):
                pass


@contextmanager
def _ctrl_c_held_back() -> Iterator[None]:
    """Processes that start here inherit this, and so stop through their tickets, without a traceback."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

"""`fit --jobs`: the tasks of a run on a base, as fits of their own in the run's `jobs` folder."""

import json
import math
import shlex
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from packlight.errors import PacklightError, listing, require
from packlight.files import write_atomically
from packlight.results import run_files
from packlight.runs import run_folder
from packlight.runs.fits import Fit
from packlight.runs.jobs import Ended, Jobs
from packlight.runs.merged_run import MergedRun, discard_training_files
from packlight.runs.messages import on_ctrl_c, output
from packlight.runs.placement import Placement
from packlight.runs.task_plan import TaskPlan
from packlight.yaml_text import dump_yaml, parse_yaml

# A process takes seconds to start, so many tasks share one. Several jobs a slot still even out the load.
_JOBS_A_SLOT, _MOST_TASKS_A_JOB = 4, 50
_MOST_FAULTS_SHOWN = 20


def fit_side_by_side(plan: TaskPlan, folder: Path, placement: Placement, folder_was_named: bool) -> None:
    """Train the tasks that are not finished yet, and merge each job's into the run's files as it ends."""
    slots = placement.slots(len(plan.tasks), plan.config["trainer"])
    place = f", with --out {shlex.quote(run_folder.short(folder))},"
    how_to_continue = f"The same command{'' if folder_was_named else place} continues the run."
    with on_ctrl_c(lambda: how_to_continue), run_folder.claimed(folder, plan.config):
        check_available(folder)
        with Jobs(folder, placement, slots) as jobs:
            run = _TaskJobs(plan, folder, jobs)
            run.start(len(slots))
            for ended in jobs.as_they_end():
                run.collect(ended)
    if run.merged.finished:
        output.info("%s", run_folder.outcome(folder, "fit"))
    if run.faults:
        more = len(run.faults) - _MOST_FAULTS_SHOWN
        lines = [*run.faults[:_MOST_FAULTS_SHOWN], *([f"and {more} more"] if more > 0 else [])]
        left = f"{len(plan.tasks) - len(run.merged.finished)} of {len(plan.tasks)} tasks did not finish."
        raise PacklightError("\n".join([left, *lines, how_to_continue]))


def check_available(folder: Path) -> None:
    """Refuse a folder that holds anything of a run, unless jobs trained it."""
    if not (folder / run_folder.JOBS_RECORD).exists():
        run_folder.check_available(folder, None)
        require(
            not any((folder / run_folder.JOBS).glob("[!.]*")),
            f"the jobs need {folder / run_folder.JOBS}, which holds other files. Choose another --out.",
        )


class _TaskJobs:
    def __init__(self, plan: TaskPlan, folder: Path, jobs: Jobs) -> None:
        self._plan, self._folder, self._jobs = plan, folder, jobs
        self._numbers = {task: number for number, task in enumerate(plan.tasks, start=1)}
        self._tasks: dict[Path, list[str]] = {}  # By job.
        self.merged = MergedRun(plan, folder)
        self.faults: list[str] = []

    def start(self, slots: int) -> None:
        """Take over from an earlier command, whose jobs may have gone on without it, and queue the rest."""
        begun = dict(self._begun())
        self._keep_settings({task for tasks in begun.values() for task in tasks})
        run_folder.write_config(self._folder, self._plan.config)
        self.merged.take(begun)
        self._clear_unbegun(begun)
        resumed = [tasks for tasks in begun.values() if self._unfinished(tasks)]
        placed = {task for tasks in resumed for task in tasks}
        fresh = [task for task in self._unfinished(self._plan.tasks) if task not in placed]
        size = min(math.ceil(len(fresh) / (_JOBS_A_SLOT * slots)) or 1, _MOST_TASKS_A_JOB)
        self._jobs.add(map(self._fit, [*resumed, *(fresh[n : n + size] for n in range(0, len(fresh), size))]))

    def collect(self, ended: list[Ended]) -> None:
        self.merged.take({one.fit.folder: self._tasks[one.fit.folder] for one in ended})
        for one in ended:
            left = self._unfinished(self._tasks[one.fit.folder])
            if (
                len(left) > 1 and one.failure and one.failure.by_itself
            ):  # The later ones must not wait for it.
                discard_training_files(one.fit.folder)
                self._jobs.add([self._fit(left[1:])])
                left = left[:1]
            if left:
                self.faults.append(one.explained(listing(left, 3)))

    def _unfinished(self, tasks: list[str]) -> list[str]:
        return [task for task in tasks if task not in self.merged.finished]

    def _begun(self) -> Iterator[tuple[Path, list[str]]]:
        for config in sorted((self._folder / run_folder.JOBS).glob(f"*/{run_files.JOB_CONFIG}")):
            if run_files.has_trained(config.parent):
                yield config.parent, parse_yaml(config.read_bytes(), config)["data"]["order"]

    def _clear_unbegun(self, begun: Collection[Path]) -> None:
        """The tasks of jobs that had not ended an epoch are grouped anew."""
        for job in {
            config.parent for config in (self._folder / run_folder.JOBS).glob(f"*/{run_files.JOB_CONFIG}")
        }:
            if job not in begun:
                discard_training_files(job)
            if list(job.iterdir()) == [job / run_files.JOB_CONFIG]:
                shutil.rmtree(job)

    def _fit(self, tasks: list[str]) -> Fit:
        folder = (
            self._folder / run_folder.JOBS / Path(run_files.task_pack(self._numbers[tasks[0]], tasks[0])).stem
        )
        self._tasks[folder] = tasks
        write_atomically(folder / run_files.JOB_CONFIG, dump_yaml(self._plan.config_for(tasks)))
        return Fit(listing(tasks, 3), folder, folder / run_files.JOB_CONFIG)

    def _keep_settings(self, begun: set[str]) -> None:
        """Once a task has trained, the folder keeps to its settings and its images."""
        plan, path, finished = self._plan, self._folder / run_folder.JOBS_RECORD, self.merged.finished
        record = {"format_version": 1, "settings": plan.settings(), "fingerprints": plan.fingerprints}
        if begun or finished:
            before = run_folder.read_record(path)
            old, new = (
                _binding(one["settings"], finished) for one in (before, json.loads(json.dumps(record)))
            )
            other = [name for name in new if old.get(name, new[name]) != new[name]]
            require(
                not other,
                f"{self._folder} holds a run with other settings: {listing(other)}. Repeat those, or choose "
                "another --out.",
            )
            changed = [
                task for task, found in plan.fingerprints.items() if before["fingerprints"][task] != found
            ]
            changed = [task for task in changed if task in begun or task in finished]
            require(
                not changed,
                f"the images or labels of task {listing(changed)} have changed since it began. Put them "
                "back, or start a new run, with --model.pack and --model.update for a finished task.",
            )
        write_atomically(path, json.dumps(record))


def _binding(settings: dict[str, Any], finished: Collection[str]) -> dict[str, Any]:
    """An override of one unfinished task may change, so that a task that diverged can get a lower rate."""
    overrides = [one for one in settings["model.overrides"] or [] if one["task"] in (None, *finished)]
    return {
        name: _without_nulls(value) for name, value in (settings | {"model.overrides": overrides}).items()
    }


def _without_nulls(value: Any) -> Any:
    """Entries of a list still match after a release has given them more keys."""
    if isinstance(value, dict):
        return {key: part for key, part in value.items() if part is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value

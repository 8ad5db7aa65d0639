"""`fit --jobs`: the tasks of a run on a base, as fits of their own in the run's `jobs` folder."""

import json
import math
import shlex
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from packlight.errors import PacklightError, listing, require
from packlight.files import write_atomically
from packlight.results import run_files
from packlight.runs import run_folder
from packlight.runs.divided_run import DividedRun
from packlight.runs.job import Fit
from packlight.runs.jobs import Ended, Jobs
from packlight.runs.merged_run import MergedRun, discard_training_files
from packlight.runs.messages import on_ctrl_c, output
from packlight.runs.migration import RECORD_VERSION
from packlight.runs.placement import Placement
from packlight.yaml_text import dump_yaml, parse_yaml

# A process takes seconds to start, so many tasks share one. Several jobs a slot still even out the load.
_JOBS_A_SLOT, _MOST_TASKS_A_JOB = 4, 50
_MOST_FAULTS_SHOWN = 20


def fit_side_by_side(run: DividedRun, folder: Path, placement: Placement, folder_was_named: bool) -> None:
    """Train the tasks that are not finished yet, and merge each job's into the run's files as it ends."""
    slots = placement.slots(len(run.tasks), run.config["trainer"])
    place = f", with --out {shlex.quote(run_folder.short(folder))},"
    how_to_continue = f"The same command{'' if folder_was_named else place} continues the run."
    with on_ctrl_c(lambda: how_to_continue), run_folder.claimed(folder, run.config):
        check_available(folder)
        with Jobs(folder, placement, slots) as jobs:
            tasks = _TaskJobs(run, folder, jobs)
            tasks.start(len(slots))
            for ended in jobs.as_they_end():
                tasks.collect(ended)
    if tasks.merged.finished:
        output.info("%s", run_folder.outcome(folder, "fit"))
    if tasks.faults:
        more = len(tasks.faults) - _MOST_FAULTS_SHOWN
        lines = [*tasks.faults[:_MOST_FAULTS_SHOWN], *([f"and {more} more"] if more > 0 else [])]
        left = f"{len(run.tasks) - len(tasks.merged.finished)} of {len(run.tasks)} tasks did not finish."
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
    def __init__(self, run: DividedRun, folder: Path, jobs: Jobs) -> None:
        self._run, self._folder, self._jobs = run, folder, jobs
        self._tasks: dict[Path, list[str]] = {}  # By job.
        self.merged = MergedRun(run, folder)
        self.faults: list[str] = []

    def start(self, slots: int) -> None:
        """Take over from an earlier command, whose jobs may have gone on without it, and queue the rest."""
        configs = sorted((self._folder / run_folder.JOBS).glob(f"*/{run_files.JOB_CONFIG}"))
        begun = {
            config.parent: parse_yaml(config.read_bytes(), config)["data"]["order"]
            for config in configs
            if run_files.has_trained(config.parent)
        }
        started = {*self.merged.finished, *(task for tasks in begun.values() for task in tasks)}
        self._keep_settings(started)
        if earlier := self._run.earlier:
            output.info("An earlier release began %s, and its plan holds for those tasks.", listing(earlier))
        run_folder.write_config(self._folder, self._run.config)
        self.merged.take(begun)
        for config in configs:  # The tasks of jobs that had not ended an epoch are grouped anew.
            if config.parent not in begun:
                discard_training_files(config.parent)
            if list(config.parent.iterdir()) == [config]:
                shutil.rmtree(config.parent)
        resumed = [tasks for tasks in begun.values() if self._unfinished(tasks)]
        fresh = [task for task in self._run.tasks if task not in started]
        size = min(math.ceil(len(fresh) / (_JOBS_A_SLOT * slots)) or 1, _MOST_TASKS_A_JOB)
        self._jobs.add(map(self._fit, [*resumed, *(fresh[n : n + size] for n in range(0, len(fresh), size))]))

    def collect(self, ended: list[Ended]) -> None:
        self.merged.take({one.fit.folder: self._tasks[one.fit.folder] for one in ended})
        for one in ended:
            left = self._unfinished(self._tasks[one.fit.folder])
            # The later tasks must not wait for one that fails, unless only its checkpoint has their plan.
            if len(left) > 1 and one.failure and one.failure.by_itself and left[0] not in self._run.earlier:
                discard_training_files(one.fit.folder)
                self._jobs.add([self._fit(left[1:])])
                left = left[:1]
            if left:
                self.faults.append(one.explained(listing(left, 3)))

    def _unfinished(self, tasks: list[str]) -> list[str]:
        return [task for task in tasks if task not in self.merged.finished]

    def _fit(self, tasks: list[str]) -> Fit:
        name = Path(run_files.task_pack(self._run.tasks.index(tasks[0]) + 1, tasks[0])).stem
        folder = self._folder / run_folder.JOBS / name
        self._tasks[folder] = tasks
        write_atomically(folder / run_files.JOB_CONFIG, dump_yaml(self._run.config_for(tasks)))
        return Fit(listing(tasks, 3), folder, folder / run_files.JOB_CONFIG)

    def _keep_settings(self, started: set[str]) -> None:
        """Once a task has trained, the folder keeps to its settings and its images."""
        run, path = self._run, self._folder / run_folder.JOBS_RECORD
        run.earlier = {task: images for task, images in run.earlier.items() if task in started}
        settings, fingerprints = json.loads(json.dumps(run.binding_settings())), run.fingerprints()
        if started:
            before = run_folder.read_record(path)
            old, new = (_binding(one, self.merged.finished) for one in (before["settings"], settings))
            run_folder.require_same_settings(self._folder, old, new)
            changed = [task for task in started if before["fingerprints"][task] != fingerprints.get(task)]
            require(
                not changed,
                f"the images or labels of task {listing(sorted(changed))} have changed since it began. Put "
                "them back, or start a new run, with --model.pack and --model.update for a finished task.",
            )
            size, given = run.plan.preprocess.size, settings["data.image_size"]
            require(
                not run.earlier or given in (None, size) or started.issuperset(run.tasks),
                f"an earlier release began this run at {given} pixels, and new tasks get {size}, which is "
                "whole patches. They cannot share a base: finish it with that release, or start a new run.",
            )
        record = {"settings": settings, "fingerprints": fingerprints, "earlier": list(run.earlier)}
        write_atomically(path, json.dumps({"format_version": RECORD_VERSION, **record}))


def _binding(settings: dict[str, Any], finished: Collection[str]) -> dict[str, Any]:
    """An override of one unfinished task may change, so that a task that diverged can get a lower rate."""
    overrides = [one for one in settings["model.overrides"] or [] if one["task"] in (None, *finished)]
    return settings | {"model.overrides": overrides}

"""A run's pack, results and metrics, put together from those of its jobs."""

import csv
import json
import shutil
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from packlight.errors import listing, require
from packlight.files import write_atomically
from packlight.inference.pack import Pack, load_pack, merge
from packlight.results import run_files
from packlight.results.record import WITHOUT_TASK, Record
from packlight.runs import run_folder
from packlight.runs.divided_run import DividedRun
from packlight.training.callbacks.describing import scores_without_task

_MERGED = "merged.json"  # In a job's folder: what was measured of its tasks that are in the run's pack.
_COLUMN_TYPES = {"task": str, "phase": str, "epoch": int, "step": int}


class MergedRun:
    """A task goes into the pack, then into `merged.json`, and only then out of its job's folder.

    So a merge that is killed at any point is made good by the next.
    """

    def __init__(self, run: DividedRun, folder: Path) -> None:
        self._run, self._folder = run, folder
        self._masked: dict[str, dict[str, int]] = {}  # By seal.
        self.finished: dict[str, dict[str, Any]] = {}
        for path in (folder / run_folder.JOBS).glob(f"*/{_MERGED}"):
            self.finished |= run_folder.read_record(path)
        start = folder / run_files.PACK if self.finished else run.config["model"]["init_args"]["pack"]
        self._pack = load_pack(start) if start else None
        held = set(self._pack.tasks if self._pack else ())
        lost = [task for task in self.finished if task not in held]
        require(not lost, f"{start} has lost the tasks {listing(lost)}. Put it back, or start a new run.")

    def take(self, jobs: dict[Path, list[str]]) -> None:
        """Merge what these jobs have finished of their tasks. None of them may be running."""
        found = {job: own for job, tasks in jobs.items() if (own := self._measured(job, tasks))}
        if new := [load_pack(job / run_files.PACK).only(*own).without_base() for job, own in found.items()]:
            start = self._pack or load_pack(next(iter(found)) / run_files.PACK).only(*new[0].tasks)
            contents = merge([start, *new], replace=True).contents
            by_name = {task.name: task for task in contents.tasks}
            listed = [by_name.pop(name) for name in self._run.settings.pack_order if name in by_name]
            Pack(replace(contents, tasks=[*listed, *by_name.values()])).save(self._folder / run_files.PACK)
            self._pack = load_pack(self._folder / run_files.PACK)
        for job, own in found.items():
            write_atomically(job / _MERGED, json.dumps(own))
            self.finished |= own
        for job, tasks in jobs.items():
            if all(task in self.finished for task in tasks):
                discard_training_files(job)
        if self._pack and self.finished:
            self._write_results(self._pack)

    def _measured(self, job: Path, tasks: list[str]) -> dict[str, dict[str, Any]]:
        if not (job / run_files.RESULTS).exists():
            return {}
        results, measured = run_folder.read_record(job / run_files.RESULTS), {}
        with (job / run_files.METRICS).open(encoding="utf-8", newline="") as file:
            by_task, steps = groupby(csv.DictReader(file), lambda row: row["task"]), 0
            # By their order, because the file escapes some names. A task in training has no results yet.
            for task, (_, rows) in zip(filter(results["tasks"].__contains__, tasks), by_task, strict=False):
                own = [
                    {key: _COLUMN_TYPES.get(key, float)(cell) for key, cell in row.items() if cell}
                    for row in rows
                ]
                measured[task] = {
                    "results": {k: v for k, v in results["tasks"][task].items() if k not in WITHOUT_TASK},
                    "teacher": results.get("teachers", {}).get(task),
                    "epochs": [{**row, "task": task, "step": row["step"] - steps} for row in own],
                }
                steps = own[-1]["step"]
        return measured

    def _record(self, pack: Pack) -> Record:
        """As if the finished tasks had been trained in sequence."""
        sizes = {key: weight.numel() for key, weight in pack.contents.weights.items()}
        record = Record(layer_sizes=sizes, base=True)
        for task in pack.contents.tasks:
            own = self.finished.get(task.name)
            record.tasks[task.name] = own["results"] if own else {**task.results, "recorded": True}
            record.ownership[task.name] = dict.fromkeys(sizes, 0)
            if task.seal not in self._masked:
                self._masked[task.seal] = task.masked_weights()
            if self._masked[task.seal]:
                record.masked[task.name] = self._masked[task.seal]
        for name in filter(self.finished.__contains__, self._run.tasks):
            record.note_row(name, [name])
            steps = record.epochs[-1]["step"] if record.epochs else 0
            for row in self.finished[name]["epochs"]:
                record.epochs.append({**row, "epoch": len(record.epochs), "step": steps + row["step"]})
        return record

    def _write_results(self, pack: Pack) -> None:
        record, run = self._record(pack), self._run
        done = len(record.epochs)
        planned = done + sum(phase.epochs for phase in run.plan.phases if phase.task not in self.finished)
        if done == planned:  # The run's own config has built this backbone, so it may be imported.
            whole = Pack(pack.contents, allow_import=True)
            validation = {task: images.validation for task, images in (run.images | run.earlier).items()}
            for name, scores in scores_without_task(whole, validation, run.device).items():
                record.tasks[name] = record.tasks[name] | scores
        teachers = {task: own for task in run.tasks if (own := self.finished.get(task, {}).get("teacher"))}
        results = {
            **record.results(lambda _: run_files.PACK),
            **run.facts,
            "fingerprints": run.fingerprints(),
            "finished": done == planned,
            "epochs": {"done": done, "planned": planned},
            "stored_bytes": (self._folder / run_files.PACK).stat().st_size,
            **({"teachers": teachers} if teachers else {}),
        }
        if run.earlier:  # Those tasks did not follow it.
            del results["plan"]
        run_files.write_metrics(self._folder / run_files.METRICS, record.epochs)
        run_files.write_results(self._folder / run_files.RESULTS, results)


def discard_training_files(job: Path) -> None:
    """Its pack and its checkpoint each hold a base. Its log, and what loggers and callbacks wrote, stay."""
    for name in (run_files.RESULTS, run_files.METRICS, run_files.PACK, run_files.LAST_CHECKPOINT):
        (job / name).unlink(missing_ok=True)
    shutil.rmtree(job / run_files.JOURNAL, ignore_errors=True)
    run_files.remove_partial_files(job)

"""Measures accuracy at boundaries, and writes the pack, the results and the metrics."""

import logging
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer

from packlight.data.datamodule import data_of
from packlight.errors import BrokenSealError, PacklightError
from packlight.images.decoding import UnreadableImageError
from packlight.pack.format import save_pack
from packlight.pack.records import Contents
from packlight.packnet.ownership import count_by_owner
from packlight.results import run_files
from packlight.results.record import HITS_BEFORE, Record, accuracy_results
from packlight.training.callbacks.curves import log_by_task
from packlight.training.launchers import writes_files
from packlight.training.part import Part
from packlight.training.schedule import Progress
from packlight.training.scoring import Scorer

log = logging.getLogger(__name__)


class BoundaryScores(Part):
    """Scores a task when it ends, and earlier ones too unless they are `sealed`.

    The `changed` tasks no longer have the images that they were scored on, and keep their scores.
    """

    def __init__(
        self,
        progress: Progress,
        record: Record,
        scorer: Scorer,
        sealed: bool,
        notes: Callable[[str], dict[str, Any]],
        changed: Collection[str],
    ) -> None:
        self._progress, self._record, self._scorer = progress, record, scorer
        self._sealed, self._notes, self._changed = sealed, notes, changed

    def on_task_end(self, _: Any, task: str) -> None:
        record, ended = self._record, self._progress.phase.tasks
        # A task whose seal holds has the accuracy that it had. Measuring it again only at the very end keeps
        # a long sequence linear, and still makes backward transfer a measurement.
        wanted = ended if self._sealed and not self._progress.is_over else self._progress.finished_tasks()
        measured = []
        for name in (name for name in wanted if name not in self._changed):
            try:
                scores = self._scorer.evaluate([name], "val")[name]
            except UnreadableImageError as error:
                if name in ended or not self._sealed:
                    raise
                log.warning("Task %r keeps the score that it had, because %s", name, error)
                continue
            measured.append(name)
            record.confusion |= {name: counts} if (counts := scores.pop("confusion_counts", None)) else {}
            record.note(name, **scores)
            self._compare_with_old(name)
            log_by_task(
                self.trainer, name, {} if scores["score"] is None else {scores["metric"]: scores["score"]}
            )
        for name in ended:
            record.note(name, **self._notes(name))
            if "after_pruning" in record.tasks[name]:
                record.note(name, after_retraining=record.tasks[name][self._scorer.target_of(name).merit])
        record.note_row(task, measured)

    def _compare_with_old(self, task: str) -> None:
        """An updated task and the one that it replaces, unless their images differ after a resume."""
        before, marks = self._record.tasks[task].pop(HITS_BEFORE, ()), self._scorer.marks[task]
        if len(before) == len(marks):
            val, target = (
                data_of(self.trainer).tasks[task].stores["val"].samples,
                self._scorer.target_of(task),
            )
            if found := target.compare(marks, np.array(before), val.truth, val.group_numbers):
                self._record.note(task, against_old=found._asdict())


class ResultFiles(Part):
    """Keeps the run's files up to date, so that a run stopped at any point leaves its finished tasks.

    Where a journal has them, the files are written `sparingly`: each time that the tasks have doubled.
    """

    def __init__(
        self,
        progress: Progress,
        record: Record,
        tasks: Collection[str],
        facts: dict[str, Any],
        contents: Callable[[str], Contents],
        pack_file: Callable[[str], str],
        findings: Callable[[], dict[str, Any]],
        sparingly: bool,
    ) -> None:
        self._progress, self._record, self._tasks, self._facts = progress, record, tasks, facts
        self._contents, self._pack_file, self._findings = contents, pack_file, findings
        self._sparingly, self._phases_written, self._epochs_written = sparingly, 0, -1

    def on_train_start(self, *_: Any) -> None:
        self._clock = time.perf_counter()

    def on_task_end(self, _: Any, task: str) -> None:
        if not self._sparingly:
            self._write_pack(self._progress.phase.tasks[-1])

    def on_train_epoch_end(self, *_: Any) -> None:
        if not self._progress.position.mid_epoch:
            now = time.perf_counter()
            self._record.epochs[-1]["seconds"] = round(now - self._clock, 3)
            self._clock = now
            if not self._sparingly:
                self._write_results()
            elif self._epochs_written < 0 or self._progress.position.phases_left > 2 * self._phases_written:
                self._catch_up()

    def on_train_end(self, *_: Any) -> None:
        self._catch_up()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if (
            trainer.state.fn == "fit"
            and self._epochs_written >= 0
            and not isinstance(exception, BrokenSealError)
        ):
            with suppress(PacklightError, LookupError):  # The first error is the one to report.
                self._catch_up()

    def _catch_up(self) -> None:
        position = self._progress.position
        if self._sparingly and position.epochs not in (0, self._epochs_written):
            for task in self._progress.finished_tasks()[-1:]:
                self._write_pack(task)
            self._write_results()
            self._phases_written, self._epochs_written = position.phases_left, position.epochs

    def on_fit_end(self, *_: Any) -> None:
        self._catch_up()
        # Packs are missing where a checkpoint was resumed in another folder.
        missing = [task for path, task in self._pack_paths().items() if not path.exists()]
        for task in missing:
            self._write_pack(task)
        if missing:
            self._write_results()

    def packs(self) -> list[Path]:
        """The packs that have been written."""
        return [path for path in self._pack_paths() if path.exists()]

    def results(self) -> dict[str, Any]:
        """The content of results.json."""
        done, planned = self._progress.position.epochs, self._progress.schedule.epochs
        return {
            **self._record.results(self._pack_file),
            **self._facts,
            "finished": done == planned,
            "epochs": {"done": done, "planned": planned},
            "stored_bytes": sum(path.stat().st_size for path in self.packs()) or None,
            **self._findings(),
        }

    def _path(self, name: str) -> Path:
        return Path(self.trainer.default_root_dir, name)

    def _pack_paths(self) -> dict[Path, str]:
        """The packs of the finished tasks, each with the last task in it."""
        return {self._path(self._pack_file(task)): task for task in self._progress.finished_tasks()}

    def _write_pack(self, finished: str) -> None:
        contents, record = self._contents(finished), self._record
        layers = {key: count_by_owner(owners, len(contents.tasks)) for key, owners in contents.owners.items()}
        if contents.base:  # An updated task is listed in the place that it has in the pack.
            record.ownership = {}
        for number, task in enumerate(contents.tasks, start=1):
            if task.name in self._tasks:
                task.results = record.for_pack(task.name)
            else:
                record.note(task.name, **task.results, recorded=True)
            record.ownership[task.name] = {key: counts[number] for key, counts in layers.items()}
            if task.name not in record.masked and (masked := task.masked_weights()):  # Counted once.
                record.masked[task.name] = masked
        packs, record.base = len(self._pack_paths()), contents.base
        record.layer_sizes = {key: packs * sum(counts) for key, counts in layers.items()}
        if writes_files(self.trainer):
            save_pack(contents, self._path(self._pack_file(finished)))

    def _write_results(self) -> None:
        if writes_files(self.trainer):
            run_files.write_metrics(self._path(run_files.METRICS), self._record.epochs)
            run_files.write_results(self._path(run_files.RESULTS), self.results())


class ScoreFiles(Callback):
    """Writes what `validate` and `test` measured."""

    def __init__(self, progress: Progress, scorer: Scorer) -> None:
        self._progress, self._scorer = progress, scorer

    def on_validation_end(self, trainer: Trainer, _: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._write(trainer, "val")

    def on_test_end(self, trainer: Trainer, _: LightningModule) -> None:
        self._write(trainer, "test")

    def _write(self, trainer: Trainer, split: str) -> None:
        if trainer.is_global_zero:
            progress, scores = self._progress, self._scorer.by_task
            tasks = {name: {**own, "finished": progress.has_finished(name)} for name, own in scores.items()}
            path = Path(trainer.default_root_dir, run_files.EVALUATION_RESULTS[split])
            run_files.write_results(
                path, {**accuracy_results(tasks), "epochs_done": progress.position.epochs}
            )

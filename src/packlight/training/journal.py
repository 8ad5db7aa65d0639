"""Keeps the checkpoints of a long run on a base small: each finished task is written once, beside them.

`journal/ID/` holds `start.pt`, with all that is fixed or was there when this fit began, `0.safetensors`
with the tasks finished by then, and `N.safetensors` and `N.json` for each task since. A resumed fit starts
a new ID, so that `last.ckpt` always has the files that it names.
"""

import io
import json
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from packlight.errors import PacklightError
from packlight.files import write_atomically
from packlight.pack.editing import without_base
from packlight.pack.format import read_pack, save_pack
from packlight.pack.ledger import Ledger
from packlight.pack.records import TaskRecord
from packlight.results import run_files
from packlight.results.record import Record, join_records
from packlight.training.schedule import Progress

LONG = 16  # A pack with more tasks than this is trained through a journal.


class Journal:
    """`entries` stands in a checkpoint for the `fixed` entries, the record and the finished tasks."""

    def __init__(
        self, ledger: Ledger, record: Record, progress: Progress, fixed: Callable[[], dict[str, Any]]
    ) -> None:
        self._ledger, self._record, self._progress, self._fixed = ledger, record, progress, fixed
        self.entries: dict[str, Any] | None = None
        self._folder: Path | None = None
        self._earlier = self._files = self._tasks = self._rows = 0

    @property
    def tasks(self) -> int:
        """How many tasks are finished."""
        return len(self._ledger.tasks)

    def begin(self, run: Path | None) -> None:
        """Start a new ID in the folder `run`. A rank that writes nothing passes None."""
        self._files, self._tasks, self._rows = 0, 0, len(self._record.epochs)
        self._earlier = len(self._ledger.tasks)
        self._folder = run and run / run_files.JOURNAL / secrets.token_hex(4)
        if self._folder is None:
            self.release()
            return
        content = io.BytesIO()
        torch.save({**self._fixed(), "record": vars(self._record)}, content)
        write_atomically(self._folder / "start.pt", content.getbuffer())
        self._write_tasks(self._folder / "0.safetensors")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Write what has been finished since, and inside the block keep it out of checkpoints."""
        record, progress, folder = self._record, self._progress, self._folder
        if folder and len(self._ledger.tasks) > self._tasks:
            self._files, names = self._files + 1, [task.name for task in self._ledger.tasks[self._tasks :]]
            write_atomically(folder / f"{self._files}.json", json.dumps(record.part(names, self._rows)))
            self._write_tasks(folder / f"{self._files}.safetensors")
            self._rows = len(record.epochs)
        # At the end every task has been scored again.
        names = list(record.tasks) if progress.is_over else [progress.phase.task]
        place = {"id": folder and folder.name, "files": self._files, "earlier": self._earlier}
        self.entries = {"journal": place, "record": record.part(names, self._rows)}
        try:
            yield
        finally:
            self.entries = None
        if folder and self._files <= 1:  # Now that last.ckpt names this one.
            _delete(folder.parent, keeping=folder)

    def release(self) -> None:
        """Hold all tasks in memory, so that they need no file."""
        self._ledger.tasks = [task.loaded() for task in self._ledger.tasks]

    def remove(self) -> None:
        """Delete the journal. No checkpoint may need it any more."""
        if self._folder:
            self.release()
            _delete(self._folder.parent)

    def _write_tasks(self, path: Path) -> None:
        """Move the tasks that are not in this journal yet out of memory."""
        ledger = self._ledger
        if new := ledger.tasks[self._tasks :]:
            for task in new:
                task.results = task.results or self._record.for_pack(task.name)
            save_pack(without_base(replace(ledger.contents(), tasks=new)), path)
            ledger.tasks[self._tasks :] = read_pack(path, keep_open=False).tasks
            self._tasks = len(ledger.tasks)


def _delete(journal: Path, keeping: Path | None = None) -> None:
    """Delete its IDs, and nothing that a user keeps in a folder of that name."""
    for start in list(journal.glob(f"{'[0-9a-f]' * 8}/start.pt")):
        if start.parent != keeping:
            shutil.rmtree(start.parent, ignore_errors=True)
    with suppress(OSError):
        journal.rmdir()


def with_journal(saved: dict[str, Any], run: Path) -> dict[str, Any]:
    """packlight's part of a checkpoint in the folder `run`, with whatever it left to a journal."""
    if "journal" not in saved:
        return saved
    folder, numbers = (
        run / run_files.JOURNAL / saved["journal"]["id"],
        range(1, saved["journal"]["files"] + 1),
    )
    try:
        start = torch.load(folder / "start.pt", map_location="cpu", weights_only=True)
        records = [json.loads((folder / f"{number}.json").read_bytes()) for number in numbers]
    except Exception as error:
        raise PacklightError(
            f"this checkpoint keeps its finished tasks in {folder}, which is missing or damaged. Move a long "
            "run's folder as a whole."
        ) from error
    tasks: list[TaskRecord] = []
    for number in range(0 if saved["journal"]["earlier"] else 1, numbers.stop):
        tasks += read_pack(folder / f"{number}.safetensors", keep_open=False).tasks
    record = join_records([start["record"], *records, saved["record"]])
    whole = {**start, **saved, "record": record, "ledger": {**saved["ledger"], "tasks": tasks}}
    del whole["journal"]
    return whole

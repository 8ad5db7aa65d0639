"""A task that stays in its file until it is used."""

import copy
import io
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from threading import Lock
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from packlight.errors import BrokenSealError, PacklightError
from packlight.networks.classifier import Preprocess
from packlight.networks.state import State
from packlight.pack.records import TaskRecord
from packlight.pack.seal import verify_on_base
from packlight.targets import USUAL

HEAD = "head"  # The part that every task has.
Span = tuple[int, int]  # Where bytes start in a file, and how many they are.


class Source:
    """Reads spans of a file. Kept open, it outlives the file's name, but it takes a file descriptor.

    The file is never mapped into memory, because `cp` over a mapped file kills the process that reads it.
    """

    def __init__(self, path: Path, keep_open: bool) -> None:
        self.path, self._lock = path, Lock()
        self._file: io.BytesIO | io.FileIO | None = None
        if keep_open and sys.platform == "win32":  # There, nobody could replace the file while it is open.
            self._file = io.BytesIO(path.read_bytes())
        elif keep_open:
            self._file = path.open("rb", buffering=0)
            weakref.finalize(self, self._file.close)

    def size(self) -> int:
        with self._opened() as file:
            return file.seek(0, os.SEEK_END)

    def read(self, span: Span) -> bytes:
        with self._opened() as file:
            file.seek(span[0])
            return file.read(span[1])

    def read_tensor(self, span: Span) -> torch.Tensor:
        """Read a span straight into a uint8 tensor, so that no second copy of it is held."""
        tensor = torch.empty(span[1], dtype=torch.uint8, device="cpu")
        unfilled = tensor.numpy().data
        with self._opened() as file:
            file.seek(span[0])
            while unfilled:  # One read gives at most 2 GB.
                if not (count := file.readinto(unfilled)):
                    raise ValueError("it became shorter while it was read")
                unfilled = unfilled[count:]
        return tensor

    @contextmanager
    def _opened(self) -> Iterator[io.BytesIO | io.FileIO]:
        with self._lock, nullcontext(self._file) if self._file else io.FileIO(self.path) as file:
            yield file


class StoredTask(TaskRecord):
    """Its tensors are read each time that they are asked for, and on a base checked against its seal."""

    def __init__(self, entry: dict[str, Any], source: Source, spans: dict[str, Span], base_seal: str) -> None:
        self.name, self.classes, self.results = entry["name"], entry["classes"], entry["results"]
        self.preprocess = Preprocess.from_dict(entry["preprocess"])
        self.seal, self.resealed = entry["seal"], entry.get("resealed", "")
        self.target = entry.get("target", USUAL)
        self._source, self.spans, self._base_seal = source, spans, base_seal

    @property
    def head(self) -> State:  # type: ignore[override]
        return self.loaded().head

    @property
    def parts(self) -> dict[str, State]:  # type: ignore[override]
        return self.loaded().parts

    def loaded(self) -> TaskRecord:
        return self.read()[0]

    def holds(self, part: str) -> bool:
        return part in self.spans

    def renamed(self, name: str) -> TaskRecord:
        twin = StoredTask.__new__(StoredTask)
        vars(twin).update(vars(self), name=name, results=copy.deepcopy(self.results))
        return twin

    def read(self) -> tuple[TaskRecord, dict[str, bytes]]:
        """Return the checked record, and the bytes of each of its parts."""
        path = self._source.path
        try:
            content = {part: self._source.read(span) for part, span in self.spans.items()}
            parts = {part: load(own) for part, own in content.items()}
            fields = (self.name, self.classes, self.preprocess, parts.pop(HEAD), parts)
            record = TaskRecord(*fields, self.seal, self.results, self.resealed, self.target)
            if self._base_seal:
                verify_on_base(record, self._base_seal)
        except OSError as error:
            raise PacklightError(f"cannot read task {self.name!r} from {path}: {error.strerror}.") from None
        except (BrokenSealError, SafetensorError, LookupError, ValueError, RuntimeError):
            raise BrokenSealError(
                f"{path} is damaged, or was overwritten while it was open: the seal of task {self.name!r} "
                "is broken: its network has changed."
            ) from None
        return record, content

    def __reduce__(self) -> tuple[Any, ...]:
        """An open file cannot be copied or sent to another process."""
        return TaskRecord, tuple(vars(self.loaded()).values())


def encoded(task: TaskRecord) -> tuple[dict[str, int], Callable[[], dict[str, bytes]]]:
    """The size of each of a task's parts as a safetensors file, and what gives those files."""
    if isinstance(task, StoredTask):
        return {part: size for part, (_, size) in task.spans.items()}, lambda: task.read()[1]
    parts = {HEAD: task.head, **task.stored_parts()}
    content = {part: save({key: t.contiguous() for key, t in own.items()}) for part, own in parts.items()}
    return {part: len(own) for part, own in content.items()}, lambda: content

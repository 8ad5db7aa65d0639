"""One fit at a time in a run's folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from lightning.pytorch import Callback, LightningModule, Trainer

from packlight.errors import PacklightError
from packlight.report import run_files
from packlight.training.launchers import writes_files


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a folder, or refuse at once. A thread may nest this, and the lock dies with its process."""
    lock = FileLock(folder.resolve() / ".lock", blocking=False, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise PacklightError(
            f"another fit is running in {folder}. Wait for it, or choose another --trainer.default_root_dir."
        ) from None
    try:
        run_files.remove_partial_files(folder)
        yield
    finally:
        if lock.lock_counter == 1:
            with suppress(OSError):  # Windows removes no open file.
                Path(lock.lock_file).unlink()
        lock.release()


class FolderLock(Callback):
    """Gives all ranks the first one's folder, and holds it from before a checkpoint is read to the end."""

    def __init__(self) -> None:
        self._held = ExitStack()
        self.held_outside = False  # By the command line, whose ranks may be other processes.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._held.close()
        first_ranks = trainer.strategy.broadcast(trainer.default_root_dir)
        trainer._default_root_dir = first_ranks  # type: ignore[attr-defined]
        if stage == "fit" and writes_files(trainer) and not self.held_outside:
            self._held.enter_context(locked(Path(trainer.default_root_dir)))

    def teardown(self, *_: Any, **__: Any) -> None:
        self._held.close()

    def on_exception(self, *_: Any) -> None:
        self._held.close()

"""One fit at a time in a run's folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from lightning.pytorch import Callback, LightningModule, Trainer

from packlight.errors import PacklightError
from packlight.results import run_files
from packlight.training.checkpoint import read_checkpoint
from packlight.training.launchers import writes_files


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a folder, or refuse at once. A thread may nest this, and the lock dies with its process."""
    lock = FileLock(folder.resolve() / ".lock", blocking=False, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise PacklightError(
            f"another fit is running in {folder}. Wait for it, or choose another folder."
        ) from None
    try:
        run_files.remove_partial_files(folder)
        yield
    finally:
        if lock.lock_counter == 1:
            with suppress(OSError):  # Windows removes no open file.
                Path(lock.lock_file).unlink()
        lock.release()


def other_run_in(folder: Path, resumed: Path | None) -> str | None:
    """The refusal for a folder that holds a run, unless that run is the one being resumed."""
    last = folder / run_files.LAST_CHECKPOINT
    if resumed and last.exists() and resumed.exists() and resumed.samefile(last):
        return None
    if not (run_files.has_trained(folder) or (last.exists() and read_checkpoint(last)["position"]["epochs"])):
        return None
    return f"{folder} already holds a run. Continue it with --ckpt_path {last}, or choose another folder."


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

    def on_fit_start(self, trainer: Trainer, _: LightningModule) -> None:
        folder, resumed = Path(trainer.default_root_dir), trainer.ckpt_path and Path(trainer.ckpt_path)
        # The same trainer may go on with its run, and so may a job that SLURM has requeued.
        goes_on = resumed.match("hpc_ckpt_*.ckpt") if resumed else trainer.global_step
        checks = writes_files(trainer) and not (goes_on or self.held_outside)
        if refusal := trainer.strategy.broadcast(other_run_in(folder, resumed or None) if checks else None):
            raise PacklightError(refusal)

    def teardown(self, *_: Any, **__: Any) -> None:
        self._held.close()

    def on_exception(self, *_: Any) -> None:
        self._held.close()

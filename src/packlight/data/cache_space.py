"""The cache's folder and its room. An entry is all the files whose names are equal up to the first dot."""

import gc
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

DISK_GB = 20.0
# Nothing else is ever removed, for the folder may be a link to one that holds other files too.
_ENTRY = re.compile(r"(.*-)?[0-9a-f]{64}|archives")


def cache_folder() -> Path:
    """Return the cache's folder. Only its owner may enter it, because it holds copies of images."""
    folder = user_cache_path("packlight", appauthor=False)
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
    return folder


class Lease:
    """Keeps the entries that were used under it from being evicted, for as long as this object lives.

    It lists them in a file beside a lock, so a process that is killed leaves no lease behind.
    """

    def __init__(self, limit: float) -> None:
        self.limit = limit  # In bytes, for the whole cache.
        self._token = secrets.token_hex(8)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, (self.limit,)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make it the lease of whatever uses the cache within the block."""
        before = _lease.set(self)
        try:
            yield
        finally:
            _lease.reset(before)

    def keep(self, entry: str) -> None:
        """Protect an entry, and mark it as used now."""
        folder = cache_folder()
        listed = folder / f"{self._token}.lease"
        with suppress(OSError), FileLock(folder / "cache.lock"):
            if not listed.exists():
                _leased(folder)
                self._lock = FileLock(listed.with_suffix(".lock"), thread_local=False, blocking=False)
                self._lock.acquire()  # It is released when it is garbage.
            with listed.open("a", encoding="utf-8") as file:
                print(entry, file=file)
            os.utime(folder / f"{entry}.size")


_lease = ContextVar("lease", default=Lease(DISK_GB * 1e9))  # noqa: B039  It is the process's own lease.


def current_lease() -> Lease:
    return _lease.get()


def reserve(entry: str, size: int, limit: float) -> bool:
    """Make room for `size` bytes by evicting the least recently used entries, and return whether that worked.

    The cache stays within `limit` bytes, and the entry within half of the free space.
    """
    folder = cache_folder()
    current_lease().keep(entry)
    with FileLock(folder / "cache.lock"):
        others: dict[str, list[Path]] = {}
        for path in folder.iterdir():
            if (name := path.name.partition(".")[0]) != entry and _ENTRY.fullmatch(name):
                others.setdefault(name, []).append(path)
        sizes = {name: _size(paths) for name, paths in others.items()}
        excess = max(sum(sizes.values()) + size - limit, 2 * size - shutil.disk_usage(folder).free)
        if excess > 0:
            gc.collect()  # The lease of a finished fit may be waiting in a reference cycle.
            idle = others.keys() - _leased(folder)
            if sum(sizes[name] for name in idle) < excess:
                return False
            for name in sorted(idle, key=lambda name: _last_use(others[name])):
                if excess > 0:
                    excess -= sizes[name]
                    _remove(others[name])
        (folder / f"{entry}.size").write_text(str(size))
    return True


def _leased(folder: Path) -> set[str]:
    """Return the entries that are in use, and remove the leases that have ended."""
    entries = set[str]()
    for listed in folder.glob("*.lease"):
        try:
            with FileLock(listed.with_suffix(".lock"), blocking=False):
                listed.unlink()
            listed.with_suffix(".lock").unlink(missing_ok=True)
        except Timeout:
            entries.update(listed.read_text("utf-8").split())
    return entries


def _size(paths: list[Path]) -> int:
    """Return what an entry has reserved, which counts while it is being written, or else what it takes."""
    for path in paths:
        if path.suffix == ".size":
            with suppress(OSError, ValueError):
                return int(path.read_text())
    files = (file for path in paths for file in (path, *path.rglob("*")))
    return sum(file.stat().st_size for file in files if file.is_file())


def _last_use(paths: list[Path]) -> int:
    return max((path.stat().st_mtime_ns for path in paths if path.exists()), default=0)


def _remove(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)

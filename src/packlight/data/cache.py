"""What is kept on disk between runs: the decoded pixels of large splits, and which files are unreadable."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from platformdirs import user_cache_path

from packlight.data.samples import Samples
from packlight.errors import PacklightError
from packlight.files import write_atomically

_VERSION = 1  # Raise it when decoding changes.


def cache_folder() -> Path:
    return user_cache_path("packlight", appauthor=False)


class CacheEntry:
    """The files of these very images, unchanged, decoded in this way."""

    def __init__(self, samples: Samples, way: object) -> None:
        digest = hashlib.sha256(ascii((_VERSION, way)).encode())
        for item in samples.items:
            digest.update(ascii(item).encode())
            with suppress(OSError, TypeError):  # The text of an image that is no file has its hash.
                status = Path(item).stat()
                digest.update(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode())
        folder = cache_folder()
        self.pixels, self._faults = (folder / f"{digest.hexdigest()}.{end}" for end in ("pixels", "json"))

    def faults(self) -> dict[int, str] | None:
        """The error of each unreadable image by its index, or None if they have not been checked."""
        with suppress(OSError, ValueError):
            return dict(json.loads(self._faults.read_bytes()))
        return None

    def keep_faults(self, faults: dict[int, str]) -> None:
        with suppress(PacklightError):  # Without a writable cache the check is only repeated.
            write_atomically(self._faults, json.dumps(list(faults.items())))

    def has_pixels(self, size: int) -> bool:
        return self.pixels.is_file() and self.pixels.stat().st_size == size

    def has_room(self, size: int, limit: float) -> bool:
        """Whether the cache would stay within `limit` bytes, and take at most half of the free space."""
        try:
            self.pixels.parent.mkdir(parents=True, exist_ok=True)
            used = sum(file.stat().st_size for file in self.pixels.parent.glob("*.pixels"))
        except OSError:
            return False
        free = shutil.disk_usage(self.pixels.parent).free
        return size <= min(limit - used, free / 2) and os.access(self.pixels.parent, os.W_OK)

    @contextmanager
    def writing_pixels(self) -> Iterator[IO[bytes]]:
        """A file that takes its name only once it is whole. Other processes may be writing their own."""
        with tempfile.TemporaryDirectory(dir=self.pixels.parent) as scratch:
            with Path(scratch, "partial").open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            with suppress(PermissionError):  # On Windows, if another process is reading the same pixels.
                Path(scratch, "partial").replace(self.pixels)

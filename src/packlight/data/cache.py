"""What is kept on disk between runs: the decoded pixels of large splits, and which files are unreadable."""

import hashlib
import json
import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from packlight.data.cache_space import cache_folder, current_lease, reserve
from packlight.data.samples import Samples
from packlight.errors import PacklightError
from packlight.files import write_atomically

_VERSION = 2  # Raise it when decoding changes.


class CacheEntry:
    """The files of these very images, unchanged, decoded in this way."""

    def __init__(self, samples: Samples, way: object) -> None:
        digest = hashlib.sha256(ascii((_VERSION, way)).encode())
        for item in samples.items:
            digest.update(ascii(item).encode())
            with suppress(OSError, TypeError):  # The text of an image that is no file has its hash.
                status = Path(item).stat()
                digest.update(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode())
        self._name = digest.hexdigest()
        self.pixels, self._faults = (cache_folder() / f"{self._name}.{end}" for end in ("pixels", "json"))

    def suspects(self) -> list[int] | None:
        """Return the indices of the images that were unreadable last time, or None if there was no check."""
        with suppress(OSError, ValueError):
            return json.loads(self._faults.read_bytes())
        return None

    def keep_suspects(self, faults: Collection[int]) -> None:
        with suppress(PacklightError):  # Without a writable cache the check is only repeated.
            write_atomically(self._faults, json.dumps(list(faults)))

    def pixels_without(self, faults: Collection[int]) -> Path:
        """Return the file for the other images. Runs that skip different images never share a file."""
        skipped = hashlib.sha256(ascii(sorted(faults)).encode()).hexdigest()[:16]
        return self.pixels.with_suffix(f".{skipped}.pixels") if faults else self.pixels

    def has_pixels(self, faults: Collection[int], size: int) -> bool:
        current_lease().keep(self._name)
        file = self.pixels_without(faults)
        return file.is_file() and file.stat().st_size == size

    def make_room(self, size: int, limit: float) -> bool:
        with suppress(OSError):
            return reserve(self._name, size, limit)
        return False

    @contextmanager
    def writing_pixels(self, faults: Collection[int]) -> Iterator[IO[bytes]]:
        """Give a file that takes its name once it is whole, and the block has filled `faults`.

        Other processes may be writing their own.
        """
        with tempfile.TemporaryDirectory(prefix=f"{self._name}.", dir=self.pixels.parent) as scratch:
            with Path(scratch, "partial").open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            with suppress(PermissionError):  # On Windows, if another process is reading the same pixels.
                for earlier in self.pixels.parent.glob(f"{self._name}.*.pixels"):
                    earlier.unlink(missing_ok=True)
                Path(scratch, "partial").replace(self.pixels_without(faults))

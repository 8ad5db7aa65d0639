"""The files of an archive or a parquet file, copied into the cache."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from filelock import FileLock

from packlight.data.cache_space import cache_folder, current_lease, reserve
from packlight.errors import require
from packlight.files import write_atomically


class Extracted:
    """The folder for one version of `source`. A manifest, written last, tells if files were purged since."""

    def __init__(self, source: Path) -> None:
        status = source.stat()
        version = ascii((str(source.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        # The name comes first, so that the shards of a data set keep their order wherever they lie.
        name = re.sub(r"[^A-Za-z0-9]+", "-", source.name)[:40]
        self._source, self._entry = source, f"{name}-{hashlib.sha256(version.encode()).hexdigest()}"
        self.folder = cache_folder() / f"{self._entry}.files"
        self._manifest = self.folder.with_suffix(".json")

    def is_whole(self) -> bool:
        if not self._manifest.exists():
            return False
        current_lease().keep(self._entry)
        return self._lacking() == set()

    def write(self, size: int, members: Iterable[tuple[str, IO[bytes] | None]]) -> None:
        """Write the members that are lacking, since a running fit may be reading the others.

        A member is a relative path with its content, or with None for a folder.
        """
        limit = current_lease().limit
        require(
            reserve(self._entry, size, limit),
            f"{self._source} holds {size / 1e9:.3g} GB, and the cache has no room for that within "
            f"data.disk_gb ({limit / 1e9:.3g}) and half of the free space, beside what running fits use. "
            "Raise data.disk_gb, or unpack it yourself.",
        )
        with FileLock(self.folder.with_suffix(".lock")):
            lacking = self._lacking()
            if lacking == set():  # Another process has written them meanwhile.
                return
            if lacking is None:
                shutil.rmtree(self.folder, ignore_errors=True)
            try:
                self.folder.mkdir(exist_ok=True)
                stamps = {name: self._written(name, content, lacking) for name, content in members}
                write_atomically(self._manifest, json.dumps(stamps))
            except BaseException:
                if lacking is None:
                    shutil.rmtree(self.folder, ignore_errors=True)
                    self.folder.with_suffix(".size").unlink(missing_ok=True)
                raise

    def _written(self, name: str, content: IO[bytes] | None, lacking: set[str] | None) -> list[int] | None:
        path = self.folder / name
        (path.parent if content else path).mkdir(parents=True, exist_ok=True)
        if content and (lacking is None or name in lacking):
            if lacking:
                path.unlink(missing_ok=True)
            with content, path.open("xb") as target:  # Two names that are one to this disk are an error.
                shutil.copyfileobj(content, target)
        return _stamp(path)

    def _lacking(self) -> set[str] | None:
        """Return the members that are missing or changed, or None if the folder was never finished."""
        with suppress(OSError, ValueError):
            stamps = json.loads(self._manifest.read_bytes())
            return {name for name, stamp in stamps.items() if _stamp(self.folder / name) != stamp}
        return None


def _stamp(path: Path) -> list[int] | None:
    with suppress(OSError):
        status = path.stat()
        return [] if path.is_dir() else [status.st_size, status.st_mtime_ns]
    return None

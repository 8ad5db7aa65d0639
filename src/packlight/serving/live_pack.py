"""The pack that a file holds now, ready to answer."""

import gc
import logging
from collections.abc import Callable
from pathlib import Path
from threading import Event

from PIL import Image

from packlight.errors import PacklightError
from packlight.inference.predictor import Predictor

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.5


class LivePack:
    """`load` reads the file and checks all its tasks. A request keeps the `predictor` it started with."""

    def __init__(self, path: Path, load: Callable[[], Predictor]) -> None:
        self._path, self._load = path, load
        self._seen = self._version()
        self.predictor = _warmed(load())

    def follow(self, stop: Event) -> None:
        """Load the file whenever it changes, until `stop` is set."""
        while not stop.wait(_POLL_SECONDS):
            # Noted before the file is read, so that one which is still being copied is read again.
            if (version := self._version()) != self._seen:
                self._seen = version
                self._reload()

    def _reload(self) -> None:
        try:
            self.predictor = _warmed(self._load())
        except Exception as error:  # Whatever is wrong with the new file, the old pack is still good.
            expected = isinstance(error, PacklightError | OSError)
            log.error("Still serving the earlier pack: %s", error, exc_info=not expected)
        else:
            log.info("Loaded %s again, with %d task(s).", self._path, len(self.predictor.tasks))
        gc.collect()  # A predictor is in a cycle of references, and holds a whole network.

    def _version(self) -> tuple[int, ...] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _warmed(predictor: Predictor) -> Predictor:
    """Do now what would hold up the first request."""
    tasks: list[str | None] = [*{task.preprocess: name for name, task in predictor.tasks.items()}.values()]
    tasks += [None] if predictor.answerer.finds_tasks else []
    predictor.predict([Image.new("RGB", (8, 8))] * len(tasks), tasks)
    return predictor

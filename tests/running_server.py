"""The real `packlight serve`, on a free port of this machine."""

import re
import shutil
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from support import start


def wait_for(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "it did not happen"
        time.sleep(0.02)
    return found


@dataclass
class Server:
    process: Any
    folder: Path
    url: str = ""

    @property
    def pack(self):
        return self.folder / "served.safetensors"

    @property
    def log(self):
        file = self.folder / "server.stderr"
        return file.read_text() if file.exists() else ""

    def client(self, **options):
        return httpx.Client(base_url=self.url, timeout=120, trust_env=False, **options)


@contextmanager
def serving(pack, folder, *flags, variables=None):
    """It serves a copy of the pack, which a test may replace."""
    copy = shutil.copy(pack, Path(folder, "served.safetensors"))
    args = ("serve", copy, "--port", 0, "--allow-import", *flags)
    server = Server(start(*args, output=Path(folder, "server"), variables=variables), Path(folder))
    try:
        wait_for(lambda: "http://" in server.log or not server.process.is_alive())
        assert server.process.is_alive(), server.log
        server.url = re.search(r"http://\S+", server.log)[0]
        yield server
    finally:
        server.process.kill()
        server.process.join()

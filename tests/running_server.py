"""The real `packlight serve`, on a free port of this machine."""

import os
import re
import shutil
import socket
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import httpx
from support import VARIABLES, _run_forked, fork


def wait_for(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "it did not happen"
        time.sleep(0.02)
    return found


def post(client, image, task=None):
    return client.post("/predict", files={"image": ("a.png", image)}, data={"task": task} if task else {})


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

    def connect(self):
        return socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), 60)

    def client(self, **options):
        return httpx.Client(base_url=self.url, timeout=120, trust_env=False, **options)


def _run_patched(patches, *args):
    for name, value in patches.items():
        patch(f"packlight.{name}", value).start()
    _run_forked(*args)


@contextmanager
def serving(pack, folder, *flags, variables=None, patches=None):
    """It serves a copy of the pack, which a test may replace. `patches` change names in its process."""
    copy = shutil.copy(pack, Path(folder, "served.safetensors"))
    args = [*map(str, ("serve", copy, "--port", 0, "--allow-import", *flags))]
    environment = {**os.environ, **VARIABLES, "PWD": str(Path.cwd()), **(variables or {})}
    process = fork(_run_patched, patches or {}, args, environment, str(Path(folder, "server")))
    server = Server(process, Path(folder))
    try:
        wait_for(lambda: "http://" in server.log or not server.process.is_alive())
        assert server.process.is_alive(), server.log
        server.url = re.search(r"http://\S+", server.log)[0]
        yield server
    finally:
        server.process.kill()
        server.process.join()

import gc
import os
import signal
import sys

import pytest
import torch
from support import fit

torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A run in the background starts with it ignored.
os.fsync = lambda _: None  # It guards against a power cut, and thousands of small files would wait for it.


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder and caches, and leaves the environment as it was."""
    before = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # The command line adds the working folder to it.
    os.environ["XDG_CACHE_HOME"] = str(tmp_path / ".cache")
    yield
    os.environ.clear()
    os.environ.update(before)
    torch.set_num_threads(1)  # Lightning's launchers change it, and with it the rounding.


@pytest.fixture(scope="session")
def digits_run(tmp_path_factory):
    """A finished run of three small digit tasks. Tests must not change it."""
    return fit(tmp_path_factory.mktemp("shared") / "run")


def pytest_collection_finish():
    gc.freeze()  # The libraries' objects stay for good, and walking them would slow every collection.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")

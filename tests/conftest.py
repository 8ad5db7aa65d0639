import gc
import io
import os
import shutil
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace

import pytest
import torch
from support import fit

from packlight.cli.main import main
from packlight.runs import job
from packlight.runs.placement import Placement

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


@pytest.fixture
def launched(monkeypatch):
    """Jobs and their fits run in this process, one as soon as it is submitted. Lists their arguments."""
    commands = []

    def launch(args, variables, folder, log):
        commands.append(args)
        with redirect_stdout(io.StringIO()) as printed, redirect_stderr(printed):
            status = main(args[3:])
        log.write(printed.getvalue().encode(errors="backslashreplace"))
        return SimpleNamespace(wait=lambda *_: status, terminate=lambda: None, kill=lambda: None)

    def submit(function):
        outcome = function()
        return SimpleNamespace(job_id="1", done=lambda: True, result=lambda: outcome, wait=lambda: None)

    monkeypatch.setattr(job, "launch", launch)
    monkeypatch.setattr(Placement, "executor", lambda *_: SimpleNamespace(submit=submit))
    return commands


def pytest_collection_finish():
    gc.freeze()  # The libraries' objects stay for good, and walking them would slow every collection.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def browser():
    """Chromium, at the size of a phone."""
    from selenium import webdriver

    driver = shutil.which("chromedriver")
    if not driver:
        pytest.skip("needs Chromium and its chromedriver")
    options = webdriver.ChromeOptions()
    for flag in ("headless", "disable-background-networking", "disable-component-update", "no-proxy-server"):
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium does not start as root without it.
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")  # It is offline.
    options.add_experimental_option("mobileEmulation", {"deviceMetrics": {"width": 360, "height": 740}})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome

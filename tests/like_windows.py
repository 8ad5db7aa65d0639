"""Runs each command of a JSON list as on Windows: no fork, no POSIX calls, and no open file is replaced."""

import json
import multiprocessing
import os
import signal
import sys
from multiprocessing import resource_tracker
from pathlib import Path

POSIX = {
    os: ["fork", "setsid", "getuid", "sched_getaffinity", "killpg", "pread"],
    signal: ["pthread_sigmask", "SIGKILL", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGCONT", "SIGALRM", "alarm"],
}


def held_files():
    """Those that this process has open or mapped."""
    mapped = (line.split(None, 5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    return {*(os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()), *mapped}


def refuse_open_files(event, args):
    if event in ("os.rename", "os.remove"):
        for path in args[: 1 + (event == "os.rename")]:
            if os.path.realpath(path) in held_files():
                raise PermissionError(13, "the file is being used by another process")


if __name__ == "__main__":
    # These ask for the platform on import, and have their own code for Windows.
    import lightning.pytorch.cli  # noqa: F401
    import sklearn.datasets  # noqa: F401
    import timm  # noqa: F401
    from filelock import FileLock  # noqa: F401
    from lightning.pytorch.trainer.connectors import signal_connector

    from packlight.cli.main import main
    from packlight.pack import stored
    from packlight.runs import placement

    class Windows:
        platform = "win32"

    signal_connector._IS_WINDOWS, placement.sys, stored.sys = True, Windows, Windows
    multiprocessing.set_start_method("spawn")
    signal.valid_signals = lambda: {signal.SIGINT, signal.SIGTERM}
    resource_tracker._HAVE_SIGMASK = False
    for module, names in POSIX.items():
        for name in names:
            delattr(module, name)
    sys.addaudithook(refuse_open_files)
    print(json.dumps([main(args) for args in json.loads(sys.argv[1])]))

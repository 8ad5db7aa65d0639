"""No file that packlight writes is more open than the one that it replaces or is made from."""

import os
import stat
from pathlib import Path

import pytest
from support import TASKS, cli, fit, random_pack

from packlight.files import write_atomically

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it reads POSIX modes")


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o444])
def test_a_replaced_file_keeps_its_mode_throughout(mode):
    def content():
        (partial,) = Path().glob(".file.*")
        assert not mode_of(partial) & ~mode
        yield b"new"

    write_atomically(Path("file"), "old")
    assert mode_of("file") == 0o644
    Path("file").chmod(mode)
    write_atomically(Path("file"), content())
    assert (mode_of("file"), Path("file").read_text()) == (mode, "new")


def test_a_replaced_file_keeps_its_owner_and_group():
    if os.getuid():
        pytest.skip("only root can give a file away")
    Path("file").touch(0o640)
    os.chown("file", 1234, 4321)
    write_atomically(Path("file"), "new")
    assert (Path("file").stat().st_uid, Path("file").stat().st_gid, mode_of("file")) == (1234, 4321, 0o640)


@pytest.mark.parametrize(
    "args",
    [
        ["rename", "private", "--task", "täsk 0", "--to", "x"],
        ["extract", "private", "--task", "täsk 0", "--without-base"],
        ["remove", "private", "--task", "täsk 0"],
        ["merge", "open", "private", "--replace"],
        ["export", "private", "--task", "täsk 0"],
    ],
    ids=lambda args: args[0],
)
def test_what_is_made_from_a_private_pack_is_private(args):
    for name in ("open", "private"):
        random_pack(name, kind="lowrank")
    Path("private").chmod(0o600)
    assert cli(*args, "--out", "new.safetensors") == 0
    assert mode_of("new.safetensors") == 0o600


def test_a_run_that_adds_to_a_private_pack_is_private(digits_run):
    Path("private").write_bytes((digits_run / "pack.safetensors").read_bytes())
    Path("private").chmod(0o600)
    fit("run", {"model.pack": "private", "data.tasks": [{**TASKS[0], "name": "new"}], "model.epochs": 1})
    assert (mode_of("run"), mode_of("run/pack.safetensors")) == (0o700, 0o600)

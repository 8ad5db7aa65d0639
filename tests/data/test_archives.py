"""An archive gives all its files or is refused, and its copy keeps to the cache's limit."""

import gzip
import io
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from support import write_images

from packlight import TaskData
from packlight.errors import PacklightError

CACHE = Path(".cache/packlight")


def selected(root, **settings):
    """The data, which keeps its entries of the cache while it lives, and its training files."""
    data = TaskData([{"name": "t", "root": root}], **settings)
    return data, list(map(Path, data.select()[0].found.splits["train"].items))


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole, at: whole[:at],
        lambda whole, at: whole[: at + 100],
        lambda whole, at: whole[: at + 600],
        lambda whole, at: whole[:at] + b"?" + whole[at + 1 :],
        lambda whole, at: whole[:at] + bytes(1024) + whole[at + 1024 :],
        lambda whole, at: whole[:at] + bytes(len(whole) - at),
        lambda whole, at: gzip.compress(whole[: at + 100]),
        lambda whole, at: gzip.compress(whole)[:-6],
        lambda whole, at: gzip.compress(whole)[:-8] + bytes(8),
    ],
)
def test_a_damaged_tar_is_refused(damage):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for folder in sorted(write_images("images", "abc", 12).iterdir()):
            at = archive.offset + 512
            archive.add(folder, folder.name)
    Path("download").mkdir()
    Path("download/data.tar").write_bytes(damage(content.getvalue(), at))
    for root in ("download", "download/data.tar"):
        with pytest.raises(PacklightError, match=r"data\.tar: it is damaged"):
            selected(root)


def test_a_cut_zip_is_not_taken_for_the_zip_within_it():
    inner = shutil.make_archive("inner", "zip", write_images("images"))
    with zipfile.ZipFile("data.zip", "w") as outer:
        outer.write(inner, "inner.zip")
    Path("data.zip").write_bytes(Path("data.zip").read_bytes()[:-40])
    with pytest.raises(PacklightError, match="damaged"):
        selected("data.zip")


@pytest.mark.parametrize(
    "purge", [Path.unlink, lambda f: f.write_bytes(b""), lambda f: shutil.rmtree(f.parent)]
)
def test_a_purged_copy_is_made_whole_again(purge):
    archive = shutil.make_archive("data", "gztar", write_images("images", "abc", 2))
    files = selected(archive)[1]
    contents, untouched = [file.read_bytes() for file in files], files[-1].stat().st_ctime_ns
    purge(files[0])
    assert [file.read_bytes() for file in selected(archive)[1]] == contents
    assert files[-1].stat().st_ctime_ns == untouched  # Another fit may be reading it.


@pytest.fixture
def archives():
    """Three archives of 0.1 MB."""
    (write_images("images", "ab", 2) / "padding").write_bytes(bytes(100_000))
    return [shutil.make_archive(name, "zip", "images") for name in "xyz"]


def test_the_least_recently_used_copy_is_evicted(archives):
    (CACHE / "not ours").mkdir(parents=True)
    x, y, _, z = (selected(archives[n], disk_gb=25e-5)[1][0] for n in (0, 1, 0, 2))
    assert [one.exists() for one in (x, y, z, CACHE / "not ours")] == [True, False, True, True]
    with pytest.raises(PacklightError, match="disk_gb"):
        selected(archives[1], disk_gb=5e-5)


def test_a_copy_that_a_running_fit_uses_is_never_evicted(archives):
    program = (
        "import sys; from packlight.data.cache_space import current_lease as lease;"
        "lease().keep(sys.argv[1]); print(flush=True); sys.stdin.read()"
    )
    data, (file, *_) = selected(archives[0])
    with pytest.raises(PacklightError, match="no room"):
        selected(archives[1], disk_gb=15e-5)
    entry = file.parents[1].stem
    with subprocess.Popen([sys.executable, "-c", program, entry], stdin=-1, stdout=-1) as other:
        other.stdout.readline()
        del data
        with pytest.raises(PacklightError, match="no room"):
            selected(archives[1], disk_gb=15e-5)
        assert file.exists()
        other.kill()
    selected(archives[1], disk_gb=15e-5)
    assert not file.exists()


@pytest.mark.parametrize("exists", [False, True])
def test_only_its_owner_may_enter_the_cache(exists, archives):
    if exists:
        CACHE.mkdir(0o755, parents=True)
    selected(archives[0])
    assert CACHE.stat().st_mode & 0o777 == 0o700

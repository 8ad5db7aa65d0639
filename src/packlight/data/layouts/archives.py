"""Zip and tar files, unpacked once into the cache."""

import hashlib
import lzma
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple

from packlight.data.cache import cache_folder
from packlight.errors import PacklightError, require

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
MAX_BYTES, MAX_FILES = 50 * 10**9, 2_000_000
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError, KeyError)


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None] | None  # None for a folder.


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and path.is_file()


def unpacked(archive: Path) -> Path:
    """A folder with the archive's files. It takes its name only once it is whole."""
    status = archive.stat()
    version = ascii((str(archive.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    folder = cache_folder() / "archives" / hashlib.sha256(version.encode()).hexdigest()[:16]
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, ExitStack() as files:
            limit = min(MAX_BYTES, shutil.disk_usage(scratch).free // 2)
            _write(_members(archive, files, limit), Path(scratch, "files"))
            Path(scratch, "files").rename(folder)
    except UnicodeDecodeError:
        raise PacklightError(f"{archive} has names that are not UTF-8. Unpack it yourself.") from None
    except (*_DAMAGE, OSError, ValueError) as error:
        if not folder.is_dir():  # Or another process has unpacked it meanwhile.
            raise PacklightError(f"cannot unpack {archive}: {str(error).partition(chr(10))[0]}") from None
    return folder


def _members(archive: Path, files: ExitStack, limit: int) -> list[_Member]:
    """All of them, checked before anything is written. A link within a tar file stands for a copy."""
    if archive.suffix.lower() == ".zip":
        zipped = files.enter_context(zipfile.ZipFile(archive, metadata_encoding="utf-8"))
        listed = (
            _Member(
                one.filename,
                one.file_size,
                None if one.filename.endswith(("/", "\\")) else partial(zipped.open, one),
            )
            for one in zipped.infolist()
        )
    else:
        tar = files.enter_context(tarfile.open(archive))  # noqa: SIM115
        listed = (
            _Member(one.name, _size(tar, one), None if one.isdir() else partial(tar.extractfile, one))
            for one in tar
        )
    members, size = list[_Member](), 0
    for member in listed:
        name, size = (
            PureWindowsPath(member.name),
            size + member.size,
        )  # It knows the separators of all systems.
        require(
            not (name.anchor or ".." in name.parts),
            f"{archive} is not unpacked, because {member.name!r} would lie outside its folder.",
        )
        require(
            size <= limit and len(members) < MAX_FILES,
            f"{archive} holds more than {limit / 1e9:.3g} GB or {MAX_FILES:,} files. Unpack it yourself.",
        )
        members.append(member)
    return members


def _size(tar: tarfile.TarFile, member: tarfile.TarInfo) -> int:
    if not (member.islnk() or member.issym()):
        return member.size
    target = tar.extractfile(member)
    require(target, f"{tar.name!s} has the link {member.name!r} to a folder. Unpack it yourself.")
    return target.seek(0, 2) if target else 0


def _write(members: list[_Member], folder: Path) -> None:
    folder.mkdir()
    for member in members:
        path = folder.joinpath(*PureWindowsPath(member.name).parts)
        (path.parent if member.open else path).mkdir(parents=True, exist_ok=True)
        if member.open and (source := member.open()):
            with source, path.open("xb") as target:  # Two files of one name are an error.
                shutil.copyfileobj(source, target)

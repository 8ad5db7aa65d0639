"""Zip and tar files, unpacked once into the cache."""

import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple

from packlight.data.cache_space import current_lease
from packlight.data.layouts.extracted import Extracted
from packlight.errors import PacklightError, require

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
MAX_FILES = 2_000_000
_LONGEST_END = 2**24  # Bytes of padding after the last file of a tar file.
_DAMAGE = (zipfile.BadZipFile, gzip.BadGzipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None] | None  # None for a folder.


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and path.is_file()


def unpacked(archive: Path) -> Path:
    """Return a folder in the cache with all the archive's files."""
    try:
        copy = Extracted(archive)
        if not copy.is_whole():
            with ExitStack() as files:
                members = _members(archive, files, current_lease().limit)
                contents = ((one.name, one.open and one.open()) for one in members)
                copy.write(sum(one.size for one in members), contents)
    except UnicodeDecodeError:
        raise PacklightError(f"{archive} has names that are not UTF-8. Unpack it yourself.") from None
    except (*_DAMAGE, OSError, ValueError, RuntimeError, KeyError) as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        cause = f"it is damaged or cut short ({cause})." if isinstance(error, _DAMAGE) else cause
        raise PacklightError(f"cannot unpack {archive}: {cause}") from None
    return copy.folder


def _members(archive: Path, files: ExitStack, limit: float) -> list[_Member]:
    """Return all the members, checked before anything is written."""
    members, size = dict[str, _Member](), 0
    for member in (_of_zip if archive.suffix.lower() == ".zip" else _of_tar)(archive, files):
        path = PureWindowsPath(member.name)  # It knows the separators of all systems.
        name, size = path.as_posix(), size + member.size
        require(
            not (path.anchor or ".." in path.parts),
            f"{archive} is not unpacked, because {member.name!r} would lie outside its folder.",
        )
        require(
            size <= limit and len(members) < MAX_FILES,
            f"{archive} holds more than data.disk_gb ({limit / 1e9:.3g} GB) or {MAX_FILES:,} files. "
            "Raise that setting, or unpack it yourself.",
        )
        require(not (member.open and name in members), f"cannot unpack {archive}: it has {name!r} twice.")
        members[name] = member._replace(name=name)
    return list(members.values())


def _of_zip(archive: Path, files: ExitStack) -> Iterator[_Member]:
    zipped = files.enter_context(zipfile.ZipFile(archive, metadata_encoding="utf-8"))
    with archive.open("rb") as file:  # Of a cut file, zipfile may find the index of a zip file within it.
        if file.read(4) == b"PK\3\4" and all(one.header_offset for one in zipped.infolist()):
            raise zipfile.BadZipFile("its index lacks its first file")
    for one in zipped.infolist():
        is_folder = one.filename.endswith(("/", "\\"))
        yield _Member(one.filename, one.file_size, None if is_folder else partial(zipped.open, one))


def _of_tar(archive: Path, files: ExitStack) -> Iterator[_Member]:
    """A link stands for a copy. Pipes and devices are left out."""
    tar = files.enter_context(tarfile.open(archive))  # noqa: SIM115
    for one in tar:
        if not one.isdev():
            yield _Member(one.name, _size(tar, one), None if one.isdir() else partial(tar.extractfile, one))
    # tarfile takes any bad header for the end. A true end is zeros up to a whole record, and reading them
    # also verifies a compressed file's checksum.
    assert tar.fileobj
    tar.fileobj.seek(tar.offset)
    end = tar.fileobj.read(_LONGEST_END)
    length = tar.offset + len(end)
    record = max(tarfile.RECORDSIZE, length & -length)  # Other sizes in use are powers of two.
    if any(end) or not tarfile.BLOCKSIZE <= len(end) < min(record + 2 * tarfile.BLOCKSIZE, _LONGEST_END):
        raise tarfile.ReadError(f"no file can be read after byte {tar.offset:,}")


def _size(tar: tarfile.TarFile, member: tarfile.TarInfo) -> int:
    if not (member.islnk() or member.issym()):
        return member.size
    target = tar.extractfile(member)
    require(target, f"{tar.name!s} has the link {member.name!r} to a folder. Unpack it yourself.")
    return target.seek(0, 2) if target else 0

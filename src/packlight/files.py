"""Paths as users write them, and files that are never seen half written."""

import os
import re
import secrets
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from packlight.errors import PacklightError, require


def user_path(text: str | os.PathLike[str], base: str | os.PathLike[str] = ".") -> Path:
    """Like `as_path`, for a setting. A URL is refused, or it would become a folder named `s3:`."""
    path = as_path(text, base)
    require(
        not is_url(text) or os.path.lexists(path),
        f"{text} is a URL. Give a path on this machine, or on a mounted drive.",
    )
    return path


def as_path(text: str | os.PathLike[str], base: str | os.PathLike[str] = ".") -> Path:
    """An absolute path from one that may be relative to `base`, start with `~` or use Windows separators."""
    literal, portable = (
        Path(base, os.path.expanduser(form)).absolute()  # noqa: PTH111  Path's version raises on "~name".
        for form in (os.fspath(text), os.fspath(text).replace("\\", "/"))
    )
    return literal if literal == portable or os.path.lexists(literal) else portable


def as_given(path: str | os.PathLike[str]) -> str:
    """A path as the user gave it, if it exists in that form, so that results can be matched with inputs."""
    return os.fspath(path if Path(path).exists() else user_path(path))


def is_url(text: str | os.PathLike[str]) -> bool:
    """Also after `Path` has made one slash of two, and for fsspec's chains. A drive has only one letter."""
    return bool(re.match(r"[A-Za-z][A-Za-z\d+.-]+:[:/\\]", os.fspath(text)))


def write_atomically(
    path: Path, content: bytes | memoryview | str | Iterable[bytes | memoryview], mode: int = 0o666
) -> None:
    """Replace `path` in one step. If that fails, or the process is killed, the old file stays whole.

    A file that is replaced keeps its permissions. A new file gets `mode`, less the umask.
    """
    content = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    # In the same folder, so on the same filesystem, and under a name that no other writer has.
    partial = path.with_name(f".{path.name[:50]}.{secrets.token_hex(6)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replaces = path.is_file()
        mode = path.stat().st_mode & 0o707 if replaces else mode  # It may start in another group.
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if replaces:
                _copy_permissions(path, partial)
            file.writelines([content] if isinstance(content, bytes | memoryview) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise PacklightError(f"cannot write {path}: {error.strerror}. No earlier file was changed.") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def mode_for_copies(path: Path) -> int:
    """The mode for a new file with this one's content: it opens to the group and to others no further."""
    return 0o600 | path.stat().st_mode & 0o066


def _copy_permissions(old: Path, new: Path) -> None:
    """Copy the group, mode, access list and owner, as far as this user and the filesystem allow."""
    wanted, found = old.stat(), new.stat()
    with suppress(OSError):
        if wanted.st_gid != found.st_gid:
            os.chown(new, -1, wanted.st_gid)
        shutil.copystat(old, new)
        if wanted.st_uid != found.st_uid:
            os.chown(new, wanted.st_uid, -1)


def remove_partial(path: Path) -> None:
    """Remove what a killed process had half written of this file."""
    for partial in path.parent.glob(f".{path.name}.*.partial"):
        partial.unlink(missing_ok=True)

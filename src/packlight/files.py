"""Paths as users write them, and files that are never seen half written."""

import os
from contextlib import suppress
from pathlib import Path

from packlight.errors import PacklightError


def user_path(text: str | os.PathLike[str], base: str | os.PathLike[str] = ".") -> Path:
    """An absolute path from one that may be relative to `base`, start with `~` or use Windows separators."""
    literal, portable = (
        Path(base, os.path.expanduser(form)).absolute()  # noqa: PTH111  Path's version raises on "~name".
        for form in (os.fspath(text), os.fspath(text).replace("\\", "/"))
    )
    return literal if literal == portable or os.path.lexists(literal) else portable


def write_atomically(path: Path, content: bytes | memoryview | str) -> None:
    """Replace `path` in one step. If that fails, or the process is killed, the old file stays whole."""
    partial = path.with_name(f".{path.name}.partial")  # The same folder, so the same filesystem.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise PacklightError(f"cannot write {path}: {error.strerror}. No earlier file was changed.") from None
    finally:
        with suppress(OSError):
            partial.unlink()

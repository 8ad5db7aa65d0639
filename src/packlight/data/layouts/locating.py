"""The files that a table's rows stand for: by path, by name or by id."""

import html
import os
import re
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from packlight.data.layouts.names import names_masks, split_in
from packlight.data.layouts.reading import ambiguous
from packlight.errors import listing
from packlight.files import as_path
from packlight.images.listing import Folder, composed, has_image_suffix

_ELSEWHERE = re.compile(r"[A-Za-z]:[\\/]|[\\/]|\w+://")
Parts = tuple[str, ...]


class Wanted(NamedTuple):
    """A row's text for its image, and what may tell files of one name apart."""

    text: str
    label: str | None
    split: str | None


def is_absolute(text: str) -> bool:
    """On any system, or as a URL."""
    return bool(_ELSEWHERE.match(text))


def is_file(path: str) -> bool:
    return os.path.isfile(path)  # noqa: PTH113  Path's version raises if a cell is too long for a name.


def tidy(path: Path) -> Path:
    """One spelling for one file: absolute, and without `..` unless a symlink makes that matter."""
    short = Path(os.path.normpath(path.absolute()))
    return short if ".." not in path.parts or short.resolve() == path.resolve() else path.absolute()


def beside(table: Path, text: str) -> str:
    return str(tidy(as_path(text, table.parent)))


class Locator:
    """Searches the folder that `scope` gives, which is listed only if a path does not lead to its file."""

    def __init__(self, scope: Callable[[], Folder]) -> None:
        self.scope, self._index = cache(scope), cache(self._indexed)

    def unescaped(self, table: Path, text: str) -> str:
        """Undo the escapes of a URL or of HTML, unless an image has the name as it is written."""
        bare = re.sub(r"^(\w+://[^?]*\.\w+)\?.*", r"\1", text)  # A signed URL has a query after the name.
        forms = dict.fromkeys([text, unquote(bare), html.unescape(text), unquote(bare.replace("+", " "))])
        if len(forms) == 1:
            return text
        found = chain(
            (form for form in forms if is_file(beside(table, form))),
            (form for form in forms if self._candidates(_parts(form)[-1:], 0, True)),
        )
        return next(found, text)

    def search(self, table: Path, rows: Sequence[Wanted]) -> list[str | None]:
        """Each row's image, by the longest end of its path with which the most are found."""
        texts = [_parts(row.text) for row in rows]
        shared = len(os.path.commonprefix([parts[:-1] for parts in texts]))  # noqa: RUF071
        best: list[list[Parts]] = [[] for _ in rows]
        for dropped, by_id in product(range(shared + 1), (False, True)):
            found = [self._candidates(parts, dropped, by_id) for parts in texts]
            best = max(best, found, key=lambda own: sum(map(bool, own)))
            if all(best):
                break
        if any(len(own) > 1 for own in best):  # Names repeat here, so a lone one may be a stranger's too.
            splits = {split_in(*parts[:-1]) for parts in self._files}
            best = [self._narrowed(table, row, own, splits) for row, own in zip(rows, best, strict=True)]
        return [self._files[own[0]] if own else None for own in best]

    @cached_property
    def _files(self) -> dict[Parts, str]:
        folder = self.scope()
        return {tuple(composed(folder.relative(path)).split("/")): path for path in folder.images()}

    def _indexed(self, length: int, by_id: bool) -> dict[Parts, list[Parts]]:
        index: dict[Parts, list[Parts]] = {}
        for parts in self._files:
            index.setdefault(_key(parts[-length:], by_id), []).append(parts)
        return index

    def _candidates(self, parts: Parts, dropped: int, by_id: bool) -> list[Parts]:
        found = self._index(len(parts) - dropped, by_id).get(_key(parts[dropped:], by_id), [])
        split = split_in(*parts[:dropped])  # Another split's files are other images, whatever their names.
        return [one for one in found if split_in(*one[:-1]) in (None, split)] if split else found

    def _narrowed(self, table: Path, row: Wanted, found: list[Parts], splits: set[str | None]) -> list[Parts]:
        found = [one for one in found if row.label in one[:-1]] or found
        found = [one for one in found if not any(map(names_masks, one[:-1]))] or found
        if (split := row.split or "train") in splits:
            found = [one for one in found if split_in(*one[:-1]) == split]
        if len(found) > 1:
            patterns = ("/".join([*one[:-1], f"*{Path(one[-1]).suffix}"]) for one in found)
            raise ambiguous(
                f"{row.text!r} in {table} could be {listing(map('/'.join, found), 4)}.",
                {f"images: '{pattern}'": "only those files" for pattern in patterns},
            )
        return found


def _parts(text: str) -> Parts:
    own = composed(text).rpartition("?d=")[2]  # As Label Studio names a local file.
    return tuple(part for part in re.split(r"[\\/]", own) if part not in ("", ".")) or ("",)


def _key(parts: Parts, by_id: bool) -> Parts:
    """An id lacks the extension, a spreadsheet's zeros, and the hash and underscores of Label Studio."""
    if not by_id:
        return parts
    name = parts[-1].rpartition(".")[0] if has_image_suffix(parts[-1]) else parts[-1]
    name = name.replace(" ", "_")
    return (*parts[:-1], re.sub(r"^0+(?=\d+$)|(?<=\d)\.0$|^[0-9a-f]{8}-(?![0-9a-f]{4}-)", "", name))

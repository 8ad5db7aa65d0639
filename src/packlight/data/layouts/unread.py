"""The guard against labels that were not read: in any format, a file that names the images may hold them."""

import bz2
import codecs
import gzip
import html
import lzma
import mimetypes
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from packlight.data.layouts.columns import is_incidental
from packlight.data.layouts.names import names_labels, names_no_labels, split_in
from packlight.data.layouts.sheets import SPREADSHEETS
from packlight.images.listing import Folder, composed, has_image_suffix

_SAMPLE = 2**22  # Bytes of each file. Only its start is searched.
_MANY = 20  # A file names the images if it names this many, or a third of them.
_MOST_SIDECARS, _MOST_OF_A_SUFFIX = 2000, 100  # How many files are searched.
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_EXTENSION = re.compile(r"\.(jpe?g|png|tiff?|bmp|gif|webp|heic|avif)", re.IGNORECASE)
_BINARY = re.compile("[\x01-\x08\x0e-\x1a]")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_TIMES_AND_AMOUNTS = re.compile(
    r"\d{4}[-/]\d\d[-/]\d\dt?|\d\d?:\d\d(?::\d\d)?(?:[.,]\d+)?"
    r"|\b\d+ ?x ?\d+\b|\b\d+(?:\.\d+)? ?(?:m?s|[kmg]i?b|bytes)\b"
)
_TOKEN = re.compile(rf"{_TIMES_AND_AMOUNTS.pattern}|[a-z0-9]+|[^\x00-\x7f\ufeff]+")
_SIDECAR_LABEL = re.compile(
    r"(?:\b(?:label|class|category)(?:_?name)?s?[\"']?\s*[:=>]|<object>\s*<name>)\W*([^\"'<,}\]\n]+)"
    r"|\A\s*(\d+(?=(?: [\d.]+){4})|[\w-]+(?: [\w-]+)?\s*\Z)",
    re.IGNORECASE,
)
_OWN_OUTPUT = re.compile(
    r'\{"tasks?": .*"(confusion|per_class)": |<!doctype html>.{0,500}packlight', re.I | re.S
)


class _Mention(NamedTuple):
    """The tokens from `start` to `end` name one of `images`."""

    start: int
    end: int
    images: list[str]


def could_be_other_labels(values: Sequence[str], classes: Sequence[Collection[str]]) -> bool:
    """Whether the values group the images as labels would, and do not just repeat or number their classes.

    `classes` has for each value the classes of the images that it may be about.
    """
    distinct = set(values) - {""}
    are_amounts = all(re.fullmatch(r"[\d.e+-]+", one) for one in distinct) and not all(
        re.fullmatch(r"-?\d{1,3}(\.0)?", one) for one in distinct
    )
    if not 1 < len(distinct) <= len(values) * (0.2 if are_amounts else 0.75):
        return False
    pairs = [(value, own) for value, own in zip(values, classes, strict=True) if value]
    if not all(map(str.isdecimal, distinct)):
        return any(not any(_is_part(value, name) for name in own) for value, own in pairs)
    meanings: dict[str, set[str]] = {}
    for value, own in pairs:
        meanings[value] = meanings.get(value, set(own)).intersection(own)
    return not all(meanings.values()) or len(set().union(*meanings.values())) < len(meanings)


def _is_part(value: str, name: str) -> bool:
    """Whether a value is a class's name, or words of it."""
    return f" {' '.join(_tokens(value))} " in f" {' '.join(_tokens(name))} "


class Suspects:
    """Searches files for the images in `classes`, which has None for an image without a class."""

    def __init__(self, root: Folder, classes: Mapping[str, str | None]) -> None:
        self._root, self._classes = root, classes
        self._counts = {folder.path: folder.count for folder in root.walk()}
        self._unlabelled = sum(name is None for name in classes.values())

    def among(self, files: Iterable[Path]) -> Iterator[Path]:
        """Yield the files that name the images and may say something else of them than their folders do."""
        sidecars, others, lists = dict[str, list[Path]](), list[Path](), dict[Path, set[str]]()
        for file in files:
            kind = mimetypes.guess_type(file)[0] or ""
            if not (names_no_labels(file) or kind.startswith(("video", "audio"))):
                (sidecars.setdefault(file.suffix, []) if file.stem in self._by_stem else others).append(file)
        for own in sidecars.values():
            if len(own) < min(_MANY, len(self._classes) / 3):
                others += own
            elif self._hold_other_labels(own):
                yield own[0]
        searched = Counter[str]()
        for file in sorted(others, key=lambda one: (not names_labels(one), len(one.parts))):
            searched[file.suffix] += 1
            if searched[file.suffix] > _MOST_OF_A_SUFFIX:
                continue
            text = _text(file)
            is_binary = bool(_BINARY.search(text))
            is_table = names_labels(file) or file.suffix.lower() in (".csv", ".tsv", *SPREADSHEETS)
            if (is_binary and not (is_table or _EXTENSION.search(text))) or _OWN_OUTPUT.match(text):
                continue
            if self._has_garbled_names(text, file):
                yield file
            tokens = _tokens(text)
            mentions = self._mentions(tokens, is_table, is_binary)
            named = {image for one in mentions for image in one.images}
            if min(len(named), len(mentions)) >= self._enough(file):
                if is_binary or self._says_more(tokens, mentions):
                    yield file
                elif not split_in(*self._root.relative(str(file)).split("/")):
                    lists[file] = named
        yield from self._lists_of_classes(lists)

    def _has_garbled_names(self, text: str, file: Path) -> bool:
        """Whether it lists images in an unknown encoding, in which these images' names cannot be found."""
        if not (_NOT_UTF8.search(text) or _BINARY.search(text)) or all(map(str.isascii, self._by_stem)):
            return False
        return len(_EXTENSION.findall(text)) >= self._enough(file)

    def _enough(self, file: Path) -> float:
        """A third of the images beside and below the file, of those without a class, or of all."""
        counts = (self._counts.get(str(file.parent)), self._unlabelled, len(self._classes))
        return max(min(_MANY, min(filter(None, counts), default=0) / 3), 4)

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for image in self._classes:
            name = image.replace("\\", "/").rpartition("/")[2]
            for key in {name, name.rpartition(".")[0] or name}:
                index.setdefault(key, []).append(image)
        return index

    @cached_property
    def _index(self) -> dict[tuple[str, ...], list[str]]:
        """The images by the tokens of their names and of their stems."""
        index: dict[tuple[str, ...], list[str]] = {}
        for name, images in self._by_stem.items():
            index.setdefault(tuple(_tokens(name)), []).extend(images)
        return index

    @cached_property
    def _lengths(self) -> dict[str, list[int]]:
        """The lengths of the keys of `_index` by their last token, the longest first."""
        lengths: dict[str, list[int]] = {}
        for length, last in sorted({(len(key), key[-1]) for key in self._index if key}, reverse=True):
            lengths.setdefault(last, []).append(length)
        return lengths

    def _mentions(self, tokens: list[str], is_table: bool, is_binary: bool) -> list[_Mention]:
        """Find file names, or else stems. Any file may have a short stem by chance, so those need more."""
        names, stems, short = list[_Mention](), list[_Mention](), list[_Mention]()
        for end, token in enumerate(tokens, 1):
            keys = (tuple(tokens[max(end - length, 0) : end]) for length in self._lengths.get(token, ()))
            if key := next((key for key in keys if key in self._index), None):
                start, stem = end - len(key), "".join(key)
                mention = self._with_path(tokens, _Mention(start, end, self._index[key]))
                is_telling = len(stem) > 5 or mention.start < start or not (stem.isdecimal() or is_binary)
                (names if has_image_suffix(f".{key[-1]}") else stems if is_telling else short).append(mention)
        covered = {image for one in short for image in one.images}
        count, total = min(len(covered), len(short)), len(self._classes)
        # Ids name each image about once.
        are_ids = 2 * count > total if is_table else count > 0.9 * total > 0.8 * len(short)
        return names if 4 * len(names) > len(stems) else short if are_ids else stems

    def _with_path(self, tokens: list[str], mention: _Mention) -> _Mention:
        """Widen a mention over the folders before it, and keep the images whose paths reach furthest."""
        starts = {}
        for image in mention.images[:_MANY]:
            own, start = _tokens(image), mention.end
            if own[-1] != tokens[start - 1]:  # The extension is left out.
                own.pop()
            while own and start and own.pop() == tokens[start - 1]:
                start -= 1
            starts[image] = min(start, mention.start)
        first = min(starts.values())
        images = [image for image, start in starts.items() if start == first]
        return _Mention(first, mention.end, images if first < mention.start else mention.images)

    def _says_more(self, tokens: list[str], mentions: list[_Mention]) -> bool:
        """Whether the names come with more than the same words, amounts, hashes or their own classes."""
        if mentions[0].start + len(tokens) - mentions[-1].end > max(len(mentions), _MANY):
            return True  # There is room for labels before or after the names.
        classes = [self._classes_of(one.images) for one in mentions]
        gaps = [tokens[one.end : other.start] for one, other in pairwise(mentions)]
        gaps = [[one for one in gap if not _TIMES_AND_AMOUNTS.fullmatch(one)] for gap in gaps]
        if len(set(map(len, gaps))) > 1:  # Classes may have several words, or head their images.
            words = {name: set(_tokens(name)) for name in set().union(*classes)}
            near = (set().union(*(words[name] for name in one | other)) for one, other in pairwise(classes))
            gaps = [[one for one in gap if one not in own] for gap, own in zip(gaps, near, strict=True)]
        if len(set(map(len, gaps))) > 1:
            return True
        slots = list(zip(*gaps, strict=True))
        outside = tokens[: mentions[0].start] + tokens[mentions[-1].end :]
        if not slots and len(outside) >= len(mentions):
            return True
        return any(
            could_be_other_labels(slot, classes[:-1]) and could_be_other_labels(slot, classes[1:])
            for number, slot in enumerate(slots)
            if not (number and is_incidental(slots[number - 1][0]) and all(map(str.isdecimal, slot)))
        )

    def _classes_of(self, images: Iterable[str]) -> set[str]:
        return set(filter(None, map(self._classes.get, images)))

    def _lists_of_classes(self, lists: dict[Path, set[str]]) -> Iterator[Path]:
        """Yield lists that share out the images between them, across the folders, as cat.txt and dog.txt."""
        parts = {file: own for file, own in lists.items() if len(own) < 0.9 * len(self._classes)}
        if len(parts) > 1 and len(set().union(*parts.values())) > 0.9 * len(self._classes):
            yield from (file for file, own in parts.items() if len(self._classes_of(own)) > 1)

    def _hold_other_labels(self, sidecars: list[Path]) -> bool:
        """Whether files that are each named after an image hold labels, as VOC's, LabelMe's and YOLO's do."""
        texts, classes = [], []
        for file in sidecars[:: 1 + len(sidecars) // _MOST_SIDECARS]:
            texts.append(_text(file, 4096))
            images = self._by_stem[file.stem]
            beside = [one for one in images if Path(one).parent.name == file.parent.name]
            classes.append(self._classes_of(beside or images))
        found = list(map(_SIDECAR_LABEL.search, texts))
        if any(found):
            labels = [(one[1] or one[2]).strip() if one else "" for one in found]
            return could_be_other_labels(labels, classes)
        words = [[one for one in _tokens(text) if one.isalpha()] for text in texts]
        are_forms = sidecars[0].suffix.lower() != ".txt" and len(set(map(len, words))) == 1  # Not captions.
        return are_forms and any(could_be_other_labels(slot, classes) for slot in zip(*words, strict=True))


def _text(file: Path, most: int = _SAMPLE) -> str:
    """Return the start of a file, decompressed and unescaped, with its ASCII intact whatever its encoding."""
    content = b""
    with suppress(OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError):
        if zipfile.is_zipfile(file):  # As spreadsheets are.
            with zipfile.ZipFile(file) as zipped:
                if file.suffix.lower() == ".zip" and any(map(has_image_suffix, zipped.namelist())):
                    return ""  # It is a copy of the data set.
                for member in sorted(zipped.infolist(), key=lambda one: -one.file_size)[:5]:
                    with zipped.open(member) as inner:
                        content += inner.read(most)
        else:
            with _OPENERS.get(file.suffix.lower(), open)(file, "rb") as stream:
                content = stream.read(most)
    if content[257:262] == b"ustar":  # A tar file names its own copies.
        return ""
    if content.startswith(codecs.BOM_UTF16_LE):
        content = content.decode("utf-16", "replace").encode()
    text = re.sub(b"\0{4,}", b" ", content).replace(b"\0", b"").decode(errors="surrogateescape")
    text = re.sub(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2})", lambda found: chr(int(found[1][1:], 16)), text)
    return html.unescape(unquote(text))


def _tokens(text: str) -> list[str]:
    spaced = _EXTENSION.sub(r"\g<0> ", composed(text).lower())  # Binary formats have no separators.
    return _TOKEN.findall(spaced)

"""What the names of folders, files and columns say."""

import re
from functools import lru_cache
from pathlib import Path

_STEMS = {
    "train": "train|training|trainval",
    "val": "val|valid|validate|validation|dev|eval|evaluation",
    "test": "test|testing|holdout",
}
_SPLIT = re.compile(
    f"({'|'.join(f'(?P<{split}>{stems})' for split, stems in _STEMS.items())})"
    "(set|data|dataset|images|imgs|list|labels)?"
)
PLAIN_SPLITS = ("train", "val", "valid", "validation", "test")  # These win over any other name for a split.
_IMAGES = "images?|imgs?|jpe?g(images)?|png|photos|pictures|pics"
_MASKS = "masks|ground|truth|gt|annotations?|segmentations?"
# Words for a part of a data set or of a project, and hardly ever for a class.
_GENERIC = re.compile(
    f"{_IMAGES}|{_MASKS}|data|datasets?|db|sets?|files|all|full|raw|original|resized|cropped|augmented|aug"
    "|processed|preprocessed|colou?r|gr[ae]yscale|segmented|fold|part|batch|split|session|v|version|labels"
    "|labell?ed|unlabell?ed|unknown|pred|predict|predictions?|samples?|examples?|demo|figures?|figs|plots|docs?"
    "|assets|static|screenshots|results|outputs?|inputs?|meta|metadata|lists|splits|src|scripts|notebooks"
    "|models|logs|runs|checkpoints|tmp|backup|archive"
)
_UNLABELLED = re.compile(
    "((no|without|missing|needs?)(labels?|annotations?)|no(class|category)|to(label|sort|annotate|classify)"
    "|(un|non|not|notyet|tobe)(labell?ed|annotated|sorted|classified|categori[sz]ed|tagged|assigned))"
    f"({_IMAGES}|data|set)?"
)
_LABEL_FILE = re.compile("label|ground.?truth|_classes", re.IGNORECASE)
_OTHER_FILE = re.compile(
    r"(^|[\W_])(readme|licen[cs]es?|credits|attributions?|change(log|s)|checksums?|hashes|(md5|sha\d+)(sums?)?"
    r"|logs?|thumbs\.db|desktop\.ini)($|\.)|\.(py|ipynb|sh|bat|sfv|torrent)$",
    re.IGNORECASE,
)


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@lru_cache(4096)
def split_and_rest(name: str) -> tuple[str | None, tuple[str, ...]]:
    """The one split that a name mentions, and its other words that could be part of a class's name."""
    splits, rest = set[str](), list[str]()
    for word in words(name):
        if found := _SPLIT.fullmatch(word):
            splits |= {split for split in _STEMS if found[split]}
        elif not (word.isdecimal() or _GENERIC.fullmatch(word)):
            rest.append(word)
    return splits.pop() if len(splits) == 1 else None, tuple(rest)


def split_in(*names: str) -> str | None:
    """The split that the last of these names to mention one mentions."""
    return next(filter(None, (split_and_rest(name)[0] for name in reversed(names))), None)


def is_generic(name: str) -> bool:
    return _consists_of(name, _GENERIC.pattern)


@lru_cache(4096)
def means_unlabelled(name: str) -> bool:
    """Whether a folder's name or a label says that there is no label, as `no_label` and `unsorted` do."""
    return bool(_UNLABELLED.fullmatch(re.sub(r"[\W_\d]", "", name.lower())))


def names_labels(file: Path) -> bool:
    return bool(_LABEL_FILE.search(file.stem))


def names_no_labels(file: Path) -> bool:
    """Whether a file is named as a README, a licence, checksums, a log or a program is."""
    return bool(_OTHER_FILE.search(file.name)) and not names_labels(file)


def names_images(name: str) -> bool:
    return _consists_of(name, _IMAGES)


def names_masks(name: str) -> bool:
    return _consists_of(name, _MASKS)


def class_in_file_name(stem: str) -> str:
    """`cat` for cat.12, cat_012 or cat (12)."""
    return re.sub(r"[\s._-]*\(?\d+\)?$", "", stem)


@lru_cache(4096)
def _consists_of(name: str, pattern: str) -> bool:
    own = [word for word in words(name) if not word.isdecimal()]
    return bool(own) and all(re.fullmatch(pattern, word) for word in own)

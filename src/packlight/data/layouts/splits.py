"""Which folders are splits, and which only wrap others."""

from collections import Counter
from collections.abc import Container

from packlight.data.layouts.names import PLAIN_SPLITS, is_generic, split_and_rest
from packlight.errors import require
from packlight.images.listing import Folder


def named_as_splits(folder: Folder) -> dict[Folder, str]:
    """Its folders that are named as splits. Further words must be shared, as by seg_train and seg_test."""
    named = {one: own for one in folder.filled if (own := split_and_rest(one.name))[0]}
    shared = Counter(rest for _, rest in set(named.values()))
    plain = {split for split, rest in named.values() if not rest}
    return {
        one: str(split)
        for one, (split, rest) in named.items()
        if not rest or shared[rest] > 1 or (split == "train" and plain - {"train"} and one.holds_folders)
    }


def has_splits(folder: Folder) -> bool:
    """Whether it has a training split and another, and not just classes of such names."""
    named = named_as_splits(folder)
    is_whole = "train" in named.values() and len(set(named.values())) > 1
    return is_whole and (any(one.holds_folders for one in named) or not possible_classes(folder))


def possible_classes(folder: Folder) -> list[Folder]:
    """Its folders that are named neither as splits nor as parts of a project."""
    named = named_as_splits(folder)
    return [one for one in folder.filled if not (one in named or is_generic(one.name))]


def one_for_each(named: dict[Folder, str]) -> dict[str, Folder]:
    """The folder of each split, the training split first."""
    found = {}
    for split in ("train", "val", "test"):
        own = [folder for folder in named if named[folder] == split]
        own = [folder for folder in own if folder.name.lower() in PLAIN_SPLITS] or own
        require(
            len(own) < 2,
            f"{' and '.join(one.path for one in own)} name the same split. Keep or rename one of them.",
        )
        if own:
            found[split] = own[0]
    return found


def unwrapped(folder: Folder, classes: Container[str], within_split: bool = False) -> Folder:
    """The folder inside any that only wrap it. One that is named after one of `classes` is no wrapper."""
    while len(folder.filled) == 1:
        (inner,) = folder.filled
        is_split = bool(named_as_splits(folder))
        is_class = inner.name in classes and not any(one.name in classes for one in inner.filled)
        wraps = inner.holds_folders or is_generic(inner.name) or inner.name == folder.name or is_split
        beside_empty_class = any(
            not (one.count or one.others or one.folders or is_generic(one.name)) for one in folder.folders
        )
        if is_class or not wraps or len(folder.own) > inner.count:
            break
        if beside_empty_class and not has_splits(inner):
            break
        if is_split and not within_split and not has_splits(unwrapped(inner, classes)):
            break
        folder = inner
    return folder

"""Labels from the names of folders, or of the files themselves."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from packlight.data.layouts.names import (
    PLAIN_SPLITS,
    class_in_file_name,
    is_generic,
    means_unlabelled,
    names_images,
    names_masks,
    split_and_rest,
)
from packlight.data.layouts.reading import Label, Layout, Reading, ambiguous
from packlight.data.layouts.splits import (
    has_splits,
    named_as_splits,
    one_for_each,
    possible_classes,
    unwrapped,
)
from packlight.errors import PacklightError, listing, require
from packlight.images.listing import Folder, composed

EXPECTED = (
    "Expected a folder for each class, within train/ and val/ or test/ if there are splits, or a "
    "table of labels."
)
_WHAT: dict[Layout, str] = {
    "classes": "a folder for each class",
    "splits": "class folders in splits",
    "splits_in_classes": "splits in class folders",
    "inner_classes": "each image's own folder is its class",
    "file_names": "classes in file names",
}


class FolderReader:
    """Reads `root` as `layout`, or finds which it has. `known` are names that are certainly classes.

    Any `bare` label is that of training images which lie in no class's folder.
    """

    def __init__(
        self, root: Folder, layout: Layout | None, known: Collection[str], bare: str | None = None
    ) -> None:
        self._bare = bare
        root = root.without(lambda name: means_unlabelled(name) and name not in known)
        self._root, self._is_sure, self._known = root, layout is not None, set(known)
        self._reading, self._top = Reading("", {}), unwrapped(root, known)
        self.layout = layout or self._found_layout()

    def read(self) -> Reading:
        top, splits = self._top, dict[str | None, Folder]()
        if self.layout == "splits_in_classes":
            self._splits_in_classes()
        elif self.layout == "splits" and self._has_classes_in_split_names():
            for folder, own in named_as_splits(top).items():
                self._add(folder, Label(" ".join(split_and_rest(folder.name)[1]), own))
        else:
            if self.layout == "splits" or (self.layout != "classes" and has_splits(top)):
                splits.update(one_for_each(named_as_splits(top)).items())
                require(splits, f"{top.path} has no folder that is named as a split, such as train.")
                _refuse_broken_links(top)
            for split, folder in (splits or {None: top}).items():
                self._split(unwrapped(folder, self._known, within_split=True) if split else folder, split)
        places = [one for one in splits.values() or [top] if one is not self._root]
        where = f" ({listing(self._root.relative(one.path) for one in places)})" if places else ""
        self._reading.layout = _WHAT[self.layout] + where
        return self._reading

    def _found_layout(self) -> Layout:
        top = self._top
        if self._is_split():
            return "splits"
        beside = possible_classes(top)
        whole = [one for one in top.filled if has_splits(unwrapped(one, ()))]
        if not whole:
            return "classes"
        splits = [split for one in whole for split in named_as_splits(unwrapped(one, ()))]
        classes = [one for one in top.filled if named_as_splits(unwrapped(one, ()))]
        if len(classes) > 1 and set(beside) <= set(classes) and not any(map(_holds_classes, splits)):
            return "splits_in_classes"
        raise ambiguous(
            f"{top.path} has splits inside {listing((one.name for one in whole), 3)}.",
            {"layout: splits_in_classes": "those folders are the classes", **self._each_alone(whole)},
        )

    def _is_split(self) -> bool:
        """Whether the folders that are named as splits are so, and not classes like `train` or `valid`."""
        named, beside = named_as_splits(self._top), possible_classes(self._top)
        are_plain = all(one.name.lower() in PLAIN_SPLITS for one in named)
        if not any(one.holds_folders for one in named):
            is_whole = len(set(named.values())) > 1 or (are_plain and len(named) == len(self._top.filled))
            return is_whole and not beside and not all(one.name in self._known for one in named)
        only, *others = named
        if others or not beside:
            return True
        if only.name in self._known or not (are_plain or _holds_classes(unwrapped(only, ()))):
            return any(one.name in self._known for one in only.filled)
        if are_plain and (len(beside) == 1 or any(_are_alike([only, one]) for one in beside)):
            return True
        raise ambiguous(
            f"{only.path} may be a split, or a class like {listing((one.name for one in beside), 3)}.",
            {"layout: splits": "its folders are the classes", "layout: classes": "it is a class"},
        )

    def _has_classes_in_split_names(self) -> bool:
        """As in cats_train and dogs_train."""
        named = named_as_splits(self._top)
        rests = {split_and_rest(one.name)[1] for one in named}
        return len(rests) > 1 and all(rests) and not any(one.holds_folders for one in named)

    def _splits_in_classes(self) -> None:
        for folder in self._classes(self._top, "train"):
            splits = one_for_each(named_as_splits(unwrapped(folder, ())))
            require(
                splits or is_generic(folder.name), f"the class {folder.path} has no splits, such as train."
            )
            for split, inner in splits.items():
                self._add(inner, Label(folder.name, split))

    def _split(self, folder: Folder, split: str | None) -> None:
        if self.layout == "inner_classes":
            for inner in (one for one in folder.walk() if one is not folder and not names_masks(one.name)):
                self._reading.labels |= dict.fromkeys(inner.own, Label(inner.name, split))
        elif self.layout == "file_names" or not (folder.filled or (folder.folders and not folder.own)):
            self._by_file_name(folder, split)
        else:
            if not self._is_sure:
                self._refuse_doubtful(folder)
            for inner in self._classes(folder, split):
                self._add(inner, Label(inner.name, split))
        self._known |= {label.name for label in self._reading.labels.values()}

    def _classes(self, folder: Folder, split: str | None) -> list[Folder]:
        _refuse_broken_links(folder)
        require(
            len({one.name for one in folder.folders}) == len(folder.folders),
            f"two class folders in {folder.path} differ only in how their accents are stored. Merge them.",
        )
        if split in (None, "train"):
            self._reading.empty += [
                one.path for one in folder.folders if not (one.count or is_generic(one.name))
            ]
        return folder.filled

    def _add(self, folder: Folder, label: Label) -> None:
        self._reading.labels |= dict.fromkeys(_without_masks(folder), label)

    def _by_file_name(self, folder: Folder, split: str | None) -> None:
        names = {path: class_in_file_name(composed(Path(path).stem)) for path in _without_masks(folder)}
        classes, is_scored = sorted(set(names.values())), bool(self._known) and split != "train"
        if self._known.issuperset(classes) if is_scored else self.layout == "file_names" and all(classes):
            self._reading.labels |= {
                path: Label(name, split) for path, name in names.items() if not means_unlabelled(name)
            }
            return
        if self._bare and split in (None, "train") and self.layout != "file_names":
            self._add(folder, Label(self._bare, split))
            return
        if not names or (split and self._known):
            return
        if self.layout == "file_names":
            nameless = (p for p, name in names.items() if not name or (is_scored and name not in self._known))
            raise PacklightError(f"{next(nameless)} has no class in its file name, as cat.1.jpg has.")
        cause = f"{folder.path} holds no class folders."
        if all(classes) and 1 < len(classes) <= len(names) / 2:
            raise ambiguous(
                f"{cause} Each file name may start with a class.",
                {"layout: file_names": f"the classes are {listing(classes, 5)}"},
            )
        raise PacklightError(f"{cause} {EXPECTED} If all its images are good ones, set `target: normal`.")

    def _refuse_doubtful(self, folder: Folder) -> None:
        """Refuse folders that may be something else than classes."""
        unknown = [one for one in folder.filled if one.name not in self._known]
        holding = [one for one in unknown if _holds_classes(unwrapped(one, ()))]
        flat, names = [one for one in folder.filled if one not in holding], [one.name for one in unknown]
        if (
            any(is_generic(one.name) for one in holding)
            or (len(holding) == 1 and flat and all(is_generic(one.name) for one in flat))
            or (len(holding) > 1 and not flat and _are_alike(holding))
            or (len(holding) > 1 and not flat and all(split_and_rest(name)[0] for name in names))
            or (any(map(names_images, names)) and all(map(is_generic, names)) and unknown == folder.filled)
        ):
            layout = "classes" if self.layout == "classes" else "splits"
            readings = {f"layout: {layout}": "they are the classes"}
            if holding:
                inner = listing((one.name for one in unwrapped(holding[0], ()).filled), 3)
                readings["layout: inner_classes"] = f"the classes are those inside, as {inner}"
            readings |= self._each_alone(holding if folder is self._top else [])
            raise ambiguous(f"the folders {listing(names, 4)} in {folder.path} may not be classes.", readings)

    def _each_alone(self, folders: list[Folder]) -> dict[str, str]:
        return {f"images: {self._root.relative(one.path)}": "only that folder is the task" for one in folders}


def _holds_classes(folder: Folder) -> bool:
    """Whether its folders could be classes, and not batches, dates, or images beside their masks."""
    inner = [one for one in folder.filled if not (is_generic(one.name) or re.match(r"(19|20)\d\d", one.name))]
    return folder.holds_folders and len(inner) > 1


def _are_alike(folders: list[Folder]) -> bool:
    """Whether they have the same folders inside, as splits have. Some may lack a few."""
    names = [{one.name for one in unwrapped(folder, ()).filled} for folder in folders]
    return all(len(own) > 1 and own <= max(names, key=len) for own in names)


def _without_masks(folder: Folder) -> Iterator[str]:
    """A class's images, without the segmentation masks that some data sets keep beside them."""
    stems = {os.path.splitext(path)[0] for path in folder.own}  # noqa: PTH122  A Path is slow to make.
    for path in folder.own:
        mask = re.fullmatch(r"(.*)[_-]mask(_\d+)?\.\w+", path) if "mask" in path else None
        if not (mask and mask[1] in stems):
            yield path
    has_images = any(names_images(one.name) for one in folder.filled)
    for inner in folder.filled:
        if not (has_images and names_masks(inner.name)):
            yield from _without_masks(inner)


def _refuse_broken_links(folder: Folder) -> None:
    broken = [path for path in (*folder.others, *folder.own) if not Path(path).exists()]
    require(not broken, f"{listing(broken)} link to nothing. Mend or remove them.")

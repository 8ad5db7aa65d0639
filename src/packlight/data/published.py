"""The data sets of the PackNet paper, in the layouts in which they are distributed, once unpacked."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from packlight.data.own_images import read_folder
from packlight.data.samples import Samples, Source
from packlight.errors import PacklightError, require
from packlight.images.decoding import Region
from packlight.images.listing import images_in

_CUB_TABLES = ("images", "image_class_labels", "train_test_split", "bounding_boxes", "classes")


class _Layout(AbstractContextManager["_Layout"]):
    """Finds a data set's parts in `root` or in the folder that its archive makes there."""

    def __init__(self, title: str, expected: str, root: Path, *inner: str) -> None:
        self._title, self._expected, self._root = title, expected, root
        self._folders = [*(root / name for name in inner), root]

    def find(self, *names: str) -> Path | None:
        paths = (folder / name for name in names for folder in self._folders)
        return next((path for path in paths if path.exists()), None)

    def need(self, *names: str) -> Path:
        if (path := self.find(*names)) is None:
            raise self.fault(f"lacks {names[0]}")
        return path

    def rows(self, *names: str) -> list[list[str]]:
        lines = self.need(*names).read_text("utf-8-sig").splitlines()
        return [line.split() for line in lines if line.strip()]

    def matlab(self, variable: str, *names: str) -> Any:
        from scipy.io import loadmat
        from scipy.io.matlab import MatReadError

        path = self.need(*names)
        try:
            return np.atleast_1d(loadmat(path, squeeze_me=True)[variable])
        except (MatReadError, OSError) as error:
            raise self.fault(f"has a damaged {path.name} ({error})") from None

    def fault(self, what: str) -> PacklightError:
        return PacklightError(f"{self._title} in {self._root} {what}. Expected {self._expected}")

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, LookupError | ValueError):
            raise self.fault(f"has lists that do not fit together ({error!r})") from None


def _source(classes: list[str], **splits: Sequence[tuple[Any, int]]) -> Source:
    if not all(0 <= label < len(classes) for pairs in splits.values() for _, label in pairs):
        raise ValueError("a label has no class")
    return Source(classes, {split: Samples.of_files(pairs) for split, pairs in splits.items()})


def read_cub(root: Path) -> Source:
    """CUB-200-2011, cropped to its bounding boxes."""
    expected = f"CUB_200_2011/ with images/ and {', '.join(f'{name}.txt' for name in _CUB_TABLES)}."
    with _Layout("CUB-200-2011", expected, root, "CUB_200_2011") as layout:
        paths, labels, is_training, boxes, classes = (
            {int(key): rest for key, *rest in layout.rows(f"{name}.txt")} for name in _CUB_TABLES
        )
        folder, index = layout.need("images"), {key: number for number, key in enumerate(classes)}
        splits: dict[str, list[tuple[Region, int]]] = {"train": [], "test": []}
        for key, (path,) in paths.items():
            left, top, width, height = map(float, boxes[key])
            region = Region(str(folder / path), (left, top, left + width, top + height))
            split = "train" if int(is_training[key][0]) else "test"
            splits[split].append((region, index[int(labels[key][0])]))
        return _source([name for (name,) in classes.values()], **splits)


def read_cars(root: Path) -> Source:
    """Stanford Cars, cropped to its bounding boxes."""
    expected = (
        "cars_train/, cars_test/, cars_test_annos_withlabels.mat, and devkit/ with cars_meta.mat and "
        "cars_train_annos.mat."
    )
    with _Layout("Stanford Cars", expected, root, "stanford_cars") as layout:
        splits: dict[str, list[tuple[Region, int]]] = {"train": [], "test": []}
        for split, name in (("train", "cars_train_annos.mat"), ("test", "cars_test_annos_withlabels.mat")):
            folder = layout.need(f"cars_{split}")
            for row in layout.matlab("annotations", f"devkit/{name}", name):
                left, top, right, bottom = (int(row[f"bbox_{edge}"]) for edge in ("x1", "y1", "x2", "y2"))
                box = (left - 1, top - 1, right, bottom)  # MATLAB counts from 1, and includes the last pixel.
                splits[split].append((Region(str(folder / str(row["fname"])), box), int(row["class"]) - 1))
        return _source([str(name) for name in layout.matlab("class_names", "devkit/cars_meta.mat")], **splits)


def read_flowers(root: Path) -> Source:
    """Flowers-102. Its train and val images together are the training split, as in the PackNet paper."""
    with _Layout("Flowers-102", "jpg/, imagelabels.mat and setid.mat.", root, "flowers-102") as layout:
        folder, labels = layout.need("jpg"), layout.matlab("labels", "imagelabels.mat").tolist()
        splits = {
            split: [
                (str(folder / f"image_{number:05d}.jpg"), labels[number - 1] - 1)
                for variable in variables
                for number in sorted(layout.matlab(variable, "setid.mat").tolist())
            ]
            for split, variables in (("train", ("trnid", "valid")), ("test", ("tstid",)))
        }
        return _source([str(number) for number in range(1, max(labels) + 1)], **splits)


def read_imagenet(root: Path) -> Source:
    """ILSVRC2012, with classes named by WordNet id. Its validation images may lie in one flat folder."""
    expected = (
        "train/ with a folder a class, and val/ either likewise, or flat with ILSVRC2012_devkit_t12/ "
        "unpacked beside it."
    )
    with _Layout("ImageNet", expected, root) as layout:
        train, val = layout.need("train"), layout.need("val")
        if not any(val.glob("ILSVRC2012_val_*")):
            return read_folder(train.parent)
        synsets = layout.matlab("synsets", "ILSVRC2012_devkit_t12/data/meta.mat")
        names = {int(row["ILSVRC2012_ID"]): str(row["WNID"]) for row in synsets}
        truth = layout.rows("ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt")
        source = read_folder(train)
        index = {name: number for number, name in enumerate(source.classes)}
        # By the number in a file's name, so that a missing image shifts no label.
        labelled = [(p, names[int(truth[int(Path(p).stem.split("_")[2]) - 1][0])]) for p in images_in(val)]
        flat = Samples.of_files([(path, index[name]) for path, name in labelled if name in index])
        return Source(source.classes, source.splits | {"val": flat})


def read_places(root: Path) -> Source:
    """Places365-Standard, small or large: by its file lists, or in its layout of class folders."""
    expected = (
        "data_256/ and val_256/ (or data_large/ and val_large/) with categories_places365.txt, "
        "places365_train_standard.txt and places365_val.txt; or train/ and val/ with a folder a class."
    )
    places = {
        "train": ("train_standard", ("data_256", "data_256_standard", "data_large", "data_large_standard")),
        "val": ("val", ("val_256", "val_large")),
    }
    with _Layout("Places365", expected, root, "places365_standard") as layout:
        if train := layout.find("train"):
            return read_folder(train.parent)
        categories = {int(number): name for name, number in layout.rows("categories_places365.txt")}
        classes = [categories[number].split("/", 2)[2] for number in range(len(categories))]  # /a/abbey
        require(classes, "categories_places365.txt is empty.")
        splits = {}
        for split, (listed, folders) in places.items():
            folder, rows = layout.need(*folders), layout.rows(f"places365_{listed}.txt")
            splits[split] = [(f"{folder}/{path.lstrip('/')}", int(label)) for path, label in rows]
        return _source(classes, **splits)

"""Writes the tasks of domains.py as OUT/TASK/{train,spare,test}/CLASS, from public repositories.

Clone those that SETS and PHOTOS name into one folder, each as OWNER+NAME. The images stay under their
makers' terms, and docs/measurements.md credits them.
"""

import argparse
import random
import shutil
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import pandas as pd

Labelled = Iterable[tuple[Path, str]]
TO_SCORE = 100  # The most images of a class in spare, and in test.


def by_folder(pattern: str, level: int = 0) -> Callable[[Path], Labelled]:
    return lambda clone: ((path, path.parents[level].name) for path in clone.glob(pattern))


def blood_cells(clone: Path) -> Labelled:
    table = pd.read_csv(clone / "Class Labels of Dataset 1.csv")
    # The fifth class has too few images.
    return ((clone / f"Dataset 1/{number:03}.bmp", str(kind)) for number, kind in table.values if kind < 5)


def solar_cells(clone: Path) -> Labelled:
    data = clone / "src/elpv_dataset/data"
    table = pd.read_csv(data / "labels.csv", sep=r"\s+", names=["file", "defect", "type"])
    certain = table[table.defect.isin([0, 1])]
    return ((data / row.file, "defective" if row.defect else "sound") for row in certain.itertuples())


def greek_letters(clone: Path) -> Labelled:
    with zipfile.ZipFile(clone / "python/images_background_small1.zip") as archive:
        archive.extractall(clone / "unpacked")
    return by_folder("unpacked/*/Greek/*/*.png")(clone)


class ImageSet(NamedTuple):
    repository: str
    labelled: Callable[[Path], Labelled]
    per_class: int  # To train on.


SETS = {
    "signs": ImageSet("ardamavi/Sign-Language-Digits-Dataset", by_folder("Dataset/*/*"), 10),
    "brains": ImageSet("KomalChaudhari8/BRAIN_TUMOR_APP", by_folder("Training/*/*.jpg"), 30),
    "tiles": ImageSet("abin24/Magnetic-tile-defect-datasets.", by_folder("MT_*/Imgs/*.jpg", level=1), 20),
    "blood": ImageSet("zxaoyou/segmentation_WBC", blood_cells, 10),
    "solar": ImageSet("zae-bayern/elpv-dataset", solar_cells, 30),
    "letters": ImageSet("brendenlake/omniglot", greek_letters, 5),
    "waste": ImageSet("congduytran12/Trash-Classification-", by_folder("dataset-resized/*/*.jpg"), 20),
}
PHOTOS = "EliSchwartz/imagenet-sample-images"
NOT_TUNED_ON = ("letters", "waste")  # These need no spare split, so test gets all that is left.


def write_task(name: str, clones: Path, folder: Path) -> None:
    source, classes = SETS[name], defaultdict(list)
    for path, label in sorted(source.labelled(clones / source.repository.replace("/", "+"))):
        classes[label].append(path)
    if not classes:
        raise SystemExit(f"{clones} has no clone of {source.repository}.")
    for label, paths in classes.items():
        random.Random(label).shuffle(paths)
        for place, path in enumerate(paths[: source.per_class + 2 * TO_SCORE], start=-source.per_class):
            split = "train" if place < 0 else "test" if place % 2 or name in NOT_TUNED_ON else "spare"
            (folder / split / label).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder / split / label)


def write_photos(clones: Path, folder: Path) -> None:
    """One photo of each ImageNet class: half to prune a published network with, and half to score it on."""
    photos = sorted((clones / PHOTOS.replace("/", "+")).glob("n*.JPEG"))
    if not photos:
        raise SystemExit(f"{clones} has no clone of {PHOTOS}.")
    for split, own in {"train": photos[::2], "test": photos[1::2]}.items():
        (folder / split).mkdir(parents=True, exist_ok=True)
        for photo in own:
            shutil.copy(photo, folder / split)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=[*SETS, "photos"], default=[*SETS, "photos"])
    options = parser.parse_args()
    for task in options.tasks:
        if task == "photos":
            write_photos(options.clones, options.out / task)
        else:
            write_task(task, options.clones, options.out / task)

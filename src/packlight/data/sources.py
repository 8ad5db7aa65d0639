"""The named data sets, and the table of all sources."""

import gzip
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from packlight.data.own_images import read_folder, read_own
from packlight.data.published import read_cars, read_cub, read_flowers, read_imagenet, read_places
from packlight.data.samples import Samples, Source
from packlight.errors import PacklightError, require

_FASHION = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot".split(",")  # noqa: SIM905
_DIGITS = [str(digit) for digit in range(10)]


def read_digits(_root: Path) -> Source:
    """The 1,797 handwritten digits of 8 x 8 pixels that scikit-learn embeds."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.round(digits.images * (255 / 16)).astype(np.uint8)
    return Source(_DIGITS, {"train": Samples(pixels, digits.target.astype(np.int64))}, mirrorable=False)


def read_mnist(name: str, classes: list[str], root: Path) -> Source:
    """The four IDX files, gzipped or not, in `root` or where torchvision puts them. Else download them."""
    folder = root if any(root.glob("train-images?idx3-ubyte*")) else root / name / "raw"
    if not any(folder.glob("train-images?idx3-ubyte*")):
        _from_torchvision(name, root, True, "train-images-idx3-ubyte.gz and its three companions")
    splits = {}
    for split, prefix in (("train", "train"), ("test", "t10k")):
        pixels, labels = _idx(folder, f"{prefix}-images", 3), _idx(folder, f"{prefix}-labels", 1)
        splits[split] = Samples(pixels, labels.astype(np.int64))
    return Source(classes, splits, mirrorable=name != "MNIST")


def read_cifar(name: str, root: Path) -> Source:
    """Class folders under `root`, or the Python archive there, which torchvision checks or downloads."""
    if (root / "train").is_dir():
        return read_folder(root)
    expected = "the unpacked Python archive, or class folders in train/ and test/,"
    sets = {split: _from_torchvision(name, root, split == "train", expected) for split in ("train", "test")}
    splits = {split: Samples(data.data, np.array(data.targets, np.int64)) for split, data in sets.items()}
    return Source(list(sets["train"].classes), splits)


def _from_torchvision(name: str, root: Path, train: bool, expected: str) -> Any:
    from torchvision import datasets

    try:
        return getattr(datasets, name)(root, train=train, download=True)
    except (OSError, RuntimeError) as error:
        raise PacklightError(
            f"{name} is not in {root} and could not be downloaded. Put {expected} there, or point "
            "--data.root at them."
        ) from error


def _idx(folder: Path, stem: str, rank: int) -> np.ndarray:
    files = sorted(file for file in folder.glob(f"{stem}?idx{rank}-ubyte*") if file.is_file())
    require(files, f"{folder} lacks {stem}-idx{rank}-ubyte.gz.")
    try:
        content = files[0].read_bytes()
        content = gzip.decompress(content) if files[0].suffix == ".gz" else content
        shape = np.frombuffer(content, ">u4", count=rank, offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)
    except Exception as error:
        raise PacklightError(f"{files[0]} is damaged: {error}") from None


SOURCES: dict[str, Callable[[Path], Source]] = {
    "folder": read_own,
    "csv": read_own,
    "digits": read_digits,
    "mnist": partial(read_mnist, "MNIST", _DIGITS),
    "fashion_mnist": partial(read_mnist, "FashionMNIST", _FASHION),
    "cifar10": partial(read_cifar, "CIFAR10"),
    "cifar100": partial(read_cifar, "CIFAR100"),
    "imagenet": read_imagenet,
    "places365": read_places,
    "cub200": read_cub,
    "stanford_cars": read_cars,
    "flowers102": read_flowers,
}

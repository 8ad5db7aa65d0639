from pathlib import Path

import miniatures
import numpy as np
import pytest
from support import fit_args, refusal
from torchvision import datasets

from packlight.data.sources import SOURCES
from packlight.images.decoding import scaled_pixels
from packlight.networks.classifier import Preprocess

EXPECTED = {
    "imagenet": (miniatures.WNIDS, {"train": 2, "val": 2}),
    "cub200": (["001.Black_footed_Albatross", "002.Laysan_Albatross"], {"train": 2, "test": 2}),
    "stanford_cars": (["AM General Hummer", "Ram C/V"], {"train": 2, "test": 2}),
    "flowers102": (["1", "2"], {"train": 3, "test": 2}),
    "places365": (["airfield", "apartment_building/outdoor"], {"train": 2, "val": 2}),
}


def read(name):
    miniatures.WRITERS[name]("data")
    return SOURCES[name](Path("data").absolute())


@pytest.mark.parametrize("name", EXPECTED)
def test_each_image_has_its_label_and_is_cropped_to_its_box(name):
    source = read(name)
    assert (source.classes, {split: len(samples) for split, samples in source.splits.items()}) == EXPECTED[
        name
    ]
    for samples in source.splits.values():
        for item, label in zip(samples.items, samples.labels, strict=True):
            pixels = scaled_pixels(item, Preprocess(32, 32)).astype(int)
            assert np.abs(pixels - miniatures.COLOURS[label]).max() < 10


def test_torchvision_reads_the_same_files_and_labels(monkeypatch):
    monkeypatch.setattr(datasets.Flowers102, "_check_integrity", lambda _: True)  # Its MD5 sums.
    root = Path("data").absolute()
    for name, kind in (("stanford_cars", datasets.StanfordCars), ("flowers102", datasets.Flowers102)):
        ours = read(name).splits["test"]
        assert {*zip(map(str, ours.items), ours.labels, strict=True)} == {*kind(root, "test", loader=str)}


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("imagenet", "ILSVRC2012_devkit_t12"),
        ("cub200", "bounding_boxes.txt"),
        ("stanford_cars", "cars_test_annos_withlabels.mat"),
        ("flowers102", "setid.mat"),
        ("places365", "categories_places365.txt"),
    ],
)
def test_a_missing_set_is_answered_with_its_layout(name, part, capsys):
    error = refusal(
        capsys, *fit_args("run", {"data.tasks": [{"name": "t", "source": name, "root": "nowhere"}]})
    )
    assert part in error.partition("Expected")[2]


@pytest.mark.parametrize(
    ("name", "file", "content", "cause"),
    [
        ("cub200", "bounding_boxes.txt", "1 0 0 5 5\n", "do not fit together"),
        ("cub200", "bounding_boxes.txt", "".join(f"{n} 90 0 5 5\n" for n in range(1, 5)), "lies outside it"),
        ("flowers102", "setid.mat", "", "damaged setid.mat"),
        ("places365", "places365_val.txt", "x.jpg 2\n", "a label has no class"),
    ],
)
def test_damaged_lists_are_named(name, file, content, cause, capsys):
    read(name)
    next(Path("data").rglob(file)).write_text(content)
    assert cause in refusal(capsys, *fit_args("run", {"data.tasks": [{"name": "t", "source": name}]}))

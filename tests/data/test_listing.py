"""Links and special files cost no more than their number, and never block."""

import os
from itertools import permutations
from pathlib import Path

import pytest
from support import write_images

from packlight.data.own_images import read_own
from packlight.errors import PacklightError
from packlight.images.listing import images_in

pytestmark = pytest.mark.timeout(60)


def link(path, target):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).symlink_to(Path(target).absolute())


@pytest.mark.parametrize("home", ["images", "elsewhere"])
def test_folders_that_all_link_to_each_other_keep_their_own_images(home):
    names = [f"kind{letter}" for letter in "abcdefghijklmnop"]
    write_images(home, names, 2)
    for one, other in permutations(names, 2):
        link(f"{home}/{one}/{other}", f"{home}/{other}")
    for name in names if home != "images" else []:
        link(f"images/{name}", f"{home}/{name}")
    link("images/kinda/up", ".")
    expected = [f"images/{name}/{n}.png" for name in names for n in range(2)]
    assert images_in(Path("images")) == expected
    source = read_own(Path("images"))
    assert (source.classes, list(map(os.path.relpath, source.splits["train"].items))) == (names, expected)


def test_splits_may_link_to_folders_within_the_root():
    write_images("images/all", "ab", 2)
    write_images("images/val", "ab", 1)
    for name in "ab":
        link(f"images/train/{name}", f"images/all/{name}")
    link("images/test", "images/val")
    counts = {split: len(own) for split, own in read_own(Path("images")).splits.items()}
    assert counts == {"train": 4, "val": 2, "test": 2}


def test_links_that_multiply_and_endless_depth_are_refused():
    write_images("images", ["40"], 1)
    for level in range(40):
        for name in "ab":
            link(f"images/{level}/{name}", f"images/{level + 1}")
    Path("deep", *"a" * 150).mkdir(parents=True)
    for root, cause in (("images", "over and over"), ("deep", "levels deep")):
        with pytest.raises(PacklightError, match=cause):
            images_in(Path(root))


def test_a_pipe_is_never_opened():
    write_images("images", "ab", 2)
    pipes = ["a/x.png", "a/y", "labels.csv", "x.parquet", "x.yaml", "x.tar"]
    for name in pipes:
        os.mkfifo(f"images/{name}")
    link("images/a/zero.png", "images/a/x.png")
    source = read_own(Path("images"))
    assert len(images_in(Path("images"))) == len(source.splits["train"]) == 4
    assert "a/x.png" in " ".join(source.notes)
    Path("images/x.csv").write_text("path,label\na/0.png,a\nb/0.png,b\na/x.png,a\n")
    for name in (*pipes, "x.csv"):
        with pytest.raises(PacklightError, match="pipe"):
            read_own(Path("images", name))

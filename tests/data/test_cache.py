import errno
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from support import write_images

from packlight.data import store
from packlight.data.cache_space import Lease
from packlight.data.own_images import read_folder, read_own
from packlight.images.augment import random_crop, random_flip
from packlight.images.decoding import Region, UnreadableImageError, open_image, scaled_pixels
from packlight.networks.classifier import Preprocess
from packlight.seeds import generator

EIGHT, EVERY = Preprocess(8, 8), torch.arange(12).flip(0)


@pytest.fixture
def samples():
    return read_folder(write_images("images")).splits["train"]


def test_a_second_run_decodes_nothing(samples, monkeypatch):
    expected = store.open_store(samples, EIGHT, True)[0].pixels(EVERY)
    store.open_store(samples, EIGHT, False, 1e6)
    monkeypatch.setattr(store, "scaled_pixels", lambda *_: pytest.fail("an image was decoded again"))
    assert torch.equal(store.open_store(samples, EIGHT, False, 1e6)[0].pixels(EVERY), expected)


@pytest.mark.parametrize("change", ["image", "size", "aspect", "truncated", "deleted"])
def test_the_cache_never_gives_stale_pixels(change, samples):
    opened = store.open_store(samples, EIGHT, False, 1e6)[0]
    way = {"size": Preprocess(6, 6), "aspect": Preprocess(8, 8, keep_aspect=True)}.get(change, EIGHT)
    if change == "image":
        write_images("images", seed=1)
    elif change == "truncated":
        opened.cached.write_bytes(opened.cached.read_bytes()[:-5])
    if change == "deleted":
        opened.cached.unlink()
    else:
        opened = store.open_store(samples, way, False, 1e6)[0]
    assert torch.equal(opened.pixels(EVERY), store.open_store(samples, way, True)[0].pixels(EVERY))


def test_the_cache_keeps_to_its_limit(samples):
    assert store.open_store(samples, EIGHT, False, 3000)[0].cached
    assert not store.open_store(samples, Preprocess(7, 7), False, 3000)[0].cached
    assert sum(file.stat().st_size for file in Path(".cache/packlight").iterdir()) <= 3000


def test_pixels_and_archives_share_the_limit_and_evict_each_other(samples):
    archive = Path(shutil.make_archive("images", "zip", "images"))
    limit = sum(Path(item).stat().st_size for item in samples.items) + 1000
    with Lease(limit).active():
        first = store.open_store(samples, EIGHT, False, limit)[0]
    with Lease(limit).active():
        unpacked = Path(read_own(archive).splits["train"].items[0])
        assert not store.open_store(samples, Preprocess(7, 7), False, limit)[0].cached
    assert not first.cached.exists()
    assert store.open_store(samples, EIGHT, False, limit)[0].cached
    assert not unpacked.exists()


@pytest.mark.parametrize("limit", [0, 1e6])
def test_a_read_error_that_has_passed_is_forgotten(limit, samples, monkeypatch):
    def failing(read):
        def attempt(item, *more):
            if item == samples.items[3]:
                raise UnreadableImageError(f"cannot read {item}: {os.strerror(errno.EIO)}")
            return read(item, *more)

        return attempt

    expected = store.open_store(samples, EIGHT, True)[0].pixels(torch.arange(12))
    with monkeypatch.context() as patch:
        patch.setattr(store, "open_image", failing(open_image))
        patch.setattr(store, "scaled_pixels", failing(scaled_pixels))
        for _ in range(2):
            skipping, faults = store.open_store(samples, EIGHT, False, limit)
            assert len(faults) == 1
    whole, faults = store.open_store(samples, EIGHT, False, limit)
    assert not faults
    assert torch.equal(whole.pixels(torch.arange(12)), expected)
    assert torch.equal(skipping.pixels(torch.arange(11)), expected[torch.arange(12) != 3])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have their own cache folders")
@pytest.mark.parametrize("variable, folder", [("XDG_CACHE_HOME", "packlight"), ("HOME", ".cache/packlight")])
def test_the_cache_is_in_the_users_cache_folder(variable, folder, samples, tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv(variable, str(tmp_path / "chosen"))
    assert store.open_store(samples, EIGHT, False, 1e6)[0].cached.parent == tmp_path / "chosen" / folder


@pytest.mark.parametrize("box", [None, (700, 100, 1900, 1300)])
def test_a_large_jpeg_is_decoded_smaller_and_looks_the_same(box):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (30, 40, 3), np.uint8))
    turned = Image.Exif()
    turned[0x0112] = 6
    noise.resize((2000, 1500)).filter(ImageFilter.SMOOTH).save("large.jpg", exif=turned)
    item = Region("large.jpg", box) if box else "large.jpg"
    assert open_image(item, 64).size == ((300, 300) if box else (375, 500))
    with Image.open("large.jpg") as whole:
        expected = whole.crop(box).rotate(-90, expand=True).resize((64, 64), Image.Resampling.BILINEAR)
    assert np.abs(scaled_pixels(item, Preprocess(64, 64)) - np.asarray(expected, float)).mean() < 1.5


def test_augmentation_stays_on_the_images_device():
    pixels = torch.empty(5, 8, 8, 3, dtype=torch.uint8, device="meta")  # Reading a value would raise.
    result = random_flip(random_crop(pixels, Preprocess(6, 8), generator(0)), generator(0))
    assert (result.is_meta, result.shape) == (True, (5, 6, 6, 3))

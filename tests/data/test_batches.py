import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import fit, pack_bytes, write_images

from packlight.data.batches import PADDING, Batches, Shard, plan_evaluation, plan_training
from packlight.data.samples import Samples
from packlight.data.splitting import HoldOut
from packlight.data.store import open_store
from packlight.data.tasks import TaskSpec, select_tasks
from packlight.errors import PacklightError
from packlight.images.augment import random_crop, random_flip, random_resized_crop
from packlight.networks.classifier import Preprocess
from packlight.seeds import generator


def numbered(count):
    pixels = np.arange(count, dtype=np.uint8)[:, None, None].repeat(4, 1).repeat(4, 2)
    return open_store(Samples(pixels, np.arange(count)), Preprocess(4, 4), True)[0]


@pytest.mark.parametrize(("count", "ranks"), [(17, 2), (1, 3), (9, 4), (16, 1)])
def test_ranks_get_equally_many_batches_and_score_each_image_once(count, ranks):
    shards = [plan_evaluation("t", numbered(count), 4, Shard(rank, ranks)) for rank in range(ranks)]
    assert len({len(plans) for plans in shards}) == 1
    labels = torch.cat([batch.labels for plans in shards for batch in Batches(plans, 0)])
    assert sorted(labels[labels != PADDING].tolist()) == list(range(count))


def test_an_epoch_holds_every_image_with_its_label_and_no_tiny_batch():
    batches = list(Batches(plan_training({"t": (numbered(17), ["crop"])}, 8, Shard(), (0,)), 0))
    assert [len(batch.labels) for batch in batches] == [6, 6, 5]
    assert all(torch.equal(batch.pixels[:, 0, 0, 0].long(), batch.labels) for batch in batches)
    assert sorted(torch.cat([batch.labels for batch in batches]).tolist()) == list(range(17))


@pytest.mark.parametrize(("side", "padding", "windows"), [(8, 1, 9), (11, 0, 16)])
def test_each_image_gets_its_own_window_of_the_mirrored_image(side, padding, windows):
    image = np.random.default_rng(0).integers(0, 255, (side, side, 3), np.uint8)
    padded = np.pad(image, ((padding,) * 2, (padding,) * 2, (0, 0)), "reflect")
    starts = range(len(padded) - 7)
    expected = {padded[y : y + 8, x : x + 8].tobytes() for y in starts for x in starts}
    crops = random_crop(torch.tensor(image).expand(300, -1, -1, -1), Preprocess(8, side), generator(0))
    assert {crop.numpy().tobytes() for crop in crops} == expected
    assert len(expected) == windows


def test_each_image_gets_its_own_flip_and_resized_crop():
    image = torch.randint(255, (8, 8, 3), dtype=torch.uint8, generator=generator(0))
    flipped = random_flip(image.repeat(100, 1, 1, 1), generator(0))
    mirrored = sum(torch.equal(result, image.flip(1)) for result in flipped)
    assert 30 < mirrored < 70
    assert sum(torch.equal(result, image) for result in flipped) == 100 - mirrored
    random, whole = generator(0), Image.fromarray(image.numpy())
    windows = [random_resized_crop(whole, (4, 4), random, Image.Resampling.BILINEAR) for _ in range(9)]
    assert len({window.tobytes() for window in windows}) == 9


@pytest.mark.parametrize("augment", [["crop", "flip"], ["resized_crop"]])
def test_streaming_gives_the_pack_that_memory_gives(augment):
    write_images("images", count=12)
    settings = {
        "data.tasks": [{"name": "t", "root": "images"}],
        "data.batch_size": 4,
        "data.augment": augment,
    }
    resident = pack_bytes(fit("resident", {**settings, "data.workers": 0}))
    for disk_gb in (0, 1):
        streamed = {"data.memory_gb": 0, "data.disk_gb": disk_gb, "data.workers": 1}
        assert pack_bytes(fit(f"streamed{disk_gb}", {**settings, **streamed})) == resident
        assert any(Path(".cache").rglob("*.pixels")) == bool(disk_gb)


def test_the_holdout_is_stratified_disjoint_and_blind_to_other_classes():
    write_images("images", "abc", 10)
    specs = [TaskSpec("all", root="images"), TaskSpec("few", root="images", classes=["c", "a"], per_class=3)]
    whole, few = select_tasks(specs, None)
    assert set(whole.splits["val"].labels) == {0, 1, 2}
    assert len({*whole.splits["val"].items, *whole.splits["train"].items}) == 30
    assert np.bincount(few.splits["train"].labels).tolist() == [3, 3]
    assert set(few.splits["val"].items) < set(whole.splits["val"].items)
    assert {
        Path(item).parent.name for item in few.splits["train"].items[few.splits["train"].labels == 0]
    } == {"c"}


def test_holdout_keeps_tuning_off_the_test_set():
    write_images("images/train", count=10)
    write_images("images/test", seed=1)
    (task,) = select_tasks([TaskSpec("t", root="images")], None, HoldOut(0.3))
    assert task.splits.origins == {"val": "held-out training images", "test": "test"}
    assert (len(task.splits["train"]) + len(task.splits["val"]), len(task.splits["test"])) == (20, 12)


def test_cifar_is_read_from_the_python_archive(monkeypatch):
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)  # Its MD5 sums.
    Path("data/cifar-100-python").mkdir(parents=True)
    planes = np.arange(3, dtype=np.uint8).repeat(1024)
    files = {
        split: {"data": np.stack([planes] * 4), "fine_labels": [0, 1, 1, 0]} for split in ("train", "test")
    }
    for name, content in {**files, "meta": {"fine_label_names": ["apple", "bed"]}}.items():
        Path("data/cifar-100-python", name).write_bytes(pickle.dumps(content))
    (task,) = select_tasks([TaskSpec("t", "cifar100")], None)
    assert task.classes == ["apple", "bed"]
    assert task.splits["test"].items[0, 5, 7].tolist() == [0, 1, 2]


@pytest.mark.parametrize(("source", "name"), [("mnist", "MNIST"), ("cifar10", "CIFAR10")])
def test_a_failed_download_says_what_to_put_where(source, name, monkeypatch):
    def offline(self):
        raise OSError("no network")

    monkeypatch.setattr(f"torchvision.datasets.{name}.download", offline)
    with pytest.raises(PacklightError, match=r"could not be downloaded\. Put"):
        select_tasks([TaskSpec("t", source)], None)

"""Data sets, transforms and networks that are given as Python objects."""

import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer, seed_everything
from PIL import Image
from support import cli, probe, process_args, refusal, write_images
from torch import nn
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import packlight
from packlight import PacklightError, TaskData, load_pack
from packlight.images.decoding import as_pixels
from packlight.images.transforms import Transforms
from packlight.networks.classifier import Preprocess

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def network(seed=0):
    torch.manual_seed(seed)
    layers = [nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(6, 10))


def train(folder, task, model=None, trainer=None, ckpt_path=None, **data):
    seed_everything(0, verbose=False)
    model = model or packlight.PackNetTask(backbone_args={"widths": [4]}, epochs=2, retrain_epochs=1)
    tasks = TaskData([{"name": "t", **task}], image_size=8, batch_size=4, **data)
    Trainer(default_root_dir=folder, **QUIET, **trainer or {}).fit(model, tasks, ckpt_path=ckpt_path)
    return Path(folder, "pack.safetensors")


def seal(file, **options):
    return load_pack(file, **options).task("t").seal


@pytest.fixture
def folders():
    write_images("images/train", count=6)
    write_images("images/val", ["dog"], count=2, seed=1)  # ImageFolder numbers this class 0.
    return {split: ImageFolder(f"images/{split}") for split in ("train", "val")}


def as_arrays(folder, form):
    labels = [folder.classes[label] for label in folder.targets]
    return form(np.stack([np.asarray(image) for image, _ in folder])), labels


def as_hugging_face(folder):
    import datasets

    features = datasets.Features(
        {"img": datasets.Image(), "label": datasets.ClassLabel(names=folder.classes)}
    )
    return datasets.Dataset.from_dict(
        {"img": [path for path, _ in folder.samples], "label": folder.targets}, features
    )


FORMS = {
    "torchvision": lambda folder: Subset(folder, range(len(folder))),
    "tensors": lambda folder: ImageFolder(folder.root, transforms.ToTensor()),
    "arrays": lambda folder: as_arrays(folder, np.asarray),
    "floats": lambda folder: as_arrays(folder, lambda pixels: torch.tensor(pixels).permute(0, 3, 1, 2) / 255),
    "paths": lambda folder: ([path for path, _ in folder.samples], np.array(as_arrays(folder, list)[1])),
    "hugging face": as_hugging_face,
}


@pytest.mark.parametrize("form", FORMS)
def test_objects_give_the_task_of_the_folder(form, folders):
    given = {split: FORMS[form](folder) for split, folder in folders.items()}
    assert seal(train("objects", given)) == seal(train("files", {"root": "images"}))
    (ours,), (theirs,) = (TaskData([{"name": "t", **one}]).select() for one in (given, {"root": "images"}))
    assert ours.splits["val"].labels.tolist() == theirs.splits["val"].labels.tolist() == [1, 1]


def test_arrays_that_differ_only_in_their_transparency_are_no_copies():
    drawings = np.zeros((20, 8, 8, 4), np.uint8)
    drawings[..., 3] = np.random.default_rng(0).integers(0, 256, (20, 8, 8))
    (task,) = TaskData([{"name": "t", "train": (drawings, [0, 1] * 10)}]).select()
    assert len(set(task.found.splits["train"].digests)) == 20
    assert np.array_equal(as_pixels(drawings[0])[..., 0], 255 - drawings[0, ..., 3])


def test_classes_name_numbered_labels():
    pixels, labels = torch.rand(24, 1, 8, 8), torch.arange(24) % 12
    for classes, expected in [(None, list(map(str, range(12)))), (list("zyxwvutsrqpo"),) * 2]:
        (task,) = TaskData(
            [{"name": "t", "train": TensorDataset(pixels, labels), "classes": classes}]
        ).select()
        assert (task.classes, task.found.splits["train"].labels.tolist()) == (expected, labels.tolist())


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (lambda: {"train": (torch.randn(4, 3, 8, 8), [0, 1] * 2)}, "without Normalize"),
        (lambda: {"train": (torch.rand(4, 64), [0, 1] * 2)}, "is not an image"),
        (lambda: {"train": (torch.rand(4, 3, 8, 8), [0, 1])}, "as many labels"),
        (lambda: {"train": (torch.rand(4, 3, 8, 8), torch.ones(4, 3))}, "target: labels"),
        (lambda: {"train": (torch.rand(4, 3, 8, 8), [1, 2] * 2), "classes": ["a", "b"]}, "none of 2 classes"),
        (lambda: {"train": ImageFolder("images/train", transforms.RandomHorizontalFlip())}, "as `augment`"),
        (lambda: {"train": (torch.rand(4, 3, 8, 8), [0, 1] * 2), "classes": [*"abc"]}, "no training .* 'c'"),
        (lambda: {"train": "images/train"}, "goes in `root`"),
        (lambda: {"val": ImageFolder("images/val")}, "needs a `train`"),
        (lambda: {"train": ImageFolder("images/train"), "root": "images"}, "leave out 'root'"),
        (
            lambda: {"root": "images", "augment": transforms.Normalize([0.5] * 3, [0.2] * 3)},
            "without Normalize",
        ),
        (lambda: {"root": "images", "augment": ["flop"]}, "not 'flop'"),
    ],
)
def test_wrong_objects_are_refused_before_training(task, cause, folders):
    with pytest.raises(PacklightError, match=cause):
        train("run", task())
    assert not Path("run/last.ckpt").exists()


@pytest.mark.parametrize(
    "step",
    [
        transforms.RandomResizedCrop(5),
        transforms.RandomErasing(p=1, value="random"),
        v2.Compose([v2.ToImage(), v2.RandomRotation(90), v2.ToDtype(torch.float32, scale=True)]),
        v2.GaussianNoise(),
        lambda image: image.rotate(360 * random.random()),
        lambda image: np.roll(image, np.random.randint(192)),
    ],
)
def test_a_transform_is_drawn_anew_for_each_image_and_only_from_its_key(step):
    same = torch.randint(256, (1, 8, 8, 3), dtype=torch.uint8).expand(8, -1, -1, -1)
    before, augment = (torch.get_rng_state(), random.getstate()), Transforms.tried([step], Preprocess(8, 8))
    batch = augment(same, ("key",))
    assert (batch.shape, batch.dtype) == (same.shape, torch.uint8)
    assert len(batch.unique(dim=0)) > 4
    assert torch.equal(batch, augment(same, ("key",))) and not torch.equal(batch, augment(same, ("other",)))
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()


def on_a_module(seed=0, **settings):
    return packlight.PackNetTask(backbone=network(seed), pretrained=True, epochs=3, **settings)


def test_a_run_of_objects_resumes_and_streams_exactly(folders):
    augment = v2.RandAugment()
    whole = train("whole", folders, on_a_module(), augment=augment)
    train("stopped", folders, on_a_module(), {"max_epochs": 1}, augment=augment)
    resumed = train("stopped", folders, on_a_module(), ckpt_path="stopped/last.ckpt", augment=augment)
    streamed = train("streamed", folders, on_a_module(), augment=augment, memory_gb=0, workers=1)
    plain = train("plain", folders, on_a_module(), augment=[])
    seals = [seal(file, backbone=network()) for file in (whole, resumed, streamed, plain)]
    assert seals[0] == seals[1] == seals[2] != seals[3]
    train("changed", folders, on_a_module(), {"max_epochs": 1})
    Image.new("RGB", (8, 8)).save("images/train/cat/0.png")
    with pytest.raises(PacklightError, match="have changed since this checkpoint"):
        train("changed", folders, on_a_module(), ckpt_path="changed/last.ckpt")


def test_a_pack_of_a_module_takes_one_from_the_caller(folders, capsys):
    mine = network()
    model = packlight.PackNetTask(backbone=mine, pretrained=True, epochs=2)
    file = train("run", folders, model)
    torch.testing.assert_close(mine.state_dict(), network().state_dict(), atol=0, rtol=0)
    expected = model.eval()(probe(), "t")
    torch.testing.assert_close(load_pack(file, backbone=network(1)).network("t")(probe()), expected)
    loaded = packlight.PackNetTask.load_from_checkpoint("run/last.ckpt", backbone=network(1))
    torch.testing.assert_close(loaded.eval()(probe(), "t"), expected)
    for without in (
        lambda: load_pack(file),
        lambda: packlight.PackNetTask.load_from_checkpoint("run/last.ckpt"),
    ):
        with pytest.raises(PacklightError, match="<Sequential>, so packlight cannot build it"):
            without()
    with pytest.raises(PacklightError, match="differ"):
        load_pack(file, backbone=nn.Sequential(nn.Conv2d(3, 2, 1)))
    assert "backbone=" in refusal(capsys, "predict", file, "images/val")
    assert cli("inspect", file) == cli("rename", file, "--task", "t", "--to", "old", "--out", "old") == 0
    added = train("added", folders, packlight.PackNetTask(pack="old", backbone=network(1), epochs=2))
    pack = load_pack(added, backbone=network(2))
    assert pack.task("t").seal == pack.task("old").seal
    updated = train(
        "updated",
        folders,
        packlight.PackNetTask(pack=str(added), update=["t"], backbone=network(1), epochs=2),
    )
    assert seal(updated, backbone=network()) == pack.task("t").seal


PROGRAM = """
import sys
sys.path.insert(0, {tests!r})
from test_objects import ImageFolder, on_a_module, train, v2

tasks = {{"objects": {{"train": ImageFolder("images/train")}}, "files": {{"root": "images/train"}}}}
for folder, task in tasks.items():
    train(folder, task, on_a_module(), {{"devices": 2, "strategy": "ddp"}}, augment=v2.RandAugment())
"""


@pytest.mark.slow
def test_two_ranks_train_objects_as_they_train_files(folders):
    Path("program.py").write_text(PROGRAM.format(tests=str(Path(__file__).parent)))
    done = subprocess.run(
        [sys.executable, "program.py"], env=process_args()["env"], capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr
    assert seal("objects/pack.safetensors", backbone=network()) == seal(
        "files/pack.safetensors", backbone=network()
    )

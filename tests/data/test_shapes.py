"""Images that are not square keep their shape."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from support import (
    ON_A_BASE,
    TRUSTED_CKPT,
    cli,
    fit,
    fit_args,
    format_without_familiar,
    pack_bytes,
    pack_of,
    refusal,
    results,
    tiny_vit,
    write_images,
)

import packlight
from packlight.images.augment import random_crop
from packlight.networks.classifier import Preprocess
from packlight.networks.taps import as_map
from packlight.seeds import generator


def tasks(**sizes):
    """A task of images of each width and height, in colours of its own."""
    classes = [f"kind{number}" for number in range(6)]
    entries = []
    for number, (name, size) in enumerate(sizes.items()):
        write_images(name, classes, 6, size)
        entries.append({"name": name, "root": name, "classes": classes[number % 3 :: 3]})
    return {"data.tasks": entries, "data.image_size": 16}


def planned_shapes(capsys, settings):
    capsys.readouterr()
    assert cli(*fit_args("run", settings), "--plan") == 0
    return [task["preprocess"].get("shape") for task in json.loads(capsys.readouterr().out)["tasks"].values()]


def test_only_long_narrow_images_get_a_shape(capsys):
    settings = tasks(photo=(48, 27), strip=(128, 32), tower=(20, 41))
    assert planned_shapes(capsys, settings) == [None, [8, 32], [23, 11]]
    assert planned_shapes(capsys, settings | {"data.image_size": [16, 16]}) == [None] * 3
    assert planned_shapes(capsys, settings | {"data.image_size": [8, 24]}) == [[8, 24]] * 3
    assert planned_shapes(capsys, settings | {"data.keep_aspect": True}) == [None] * 3
    assert planned_shapes(capsys, settings | {"model": "JointTraining"}) == [None] * 3


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_a_turned_photo_counts_as_it_is_shown(suffix, capsys):
    settings, exif = tasks(strip=(128, 32)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for path in list(Path("strip").glob("*/*")):
        Image.open(path).save(path.with_suffix(suffix), exif=exif)
        path.unlink()
    assert planned_shapes(capsys, settings) == [[32, 8]]


def test_a_vit_takes_a_given_shape_in_whole_patches(capsys):
    vit = {**tasks(strip=(128, 32)), "model.backbone": tiny_vit("vit"), "model.backbone_args": ...}
    assert planned_shapes(capsys, vit) == [None]
    assert planned_shapes(capsys, vit | {"data.image_size": [7, 33]}) == [[8, 32]]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"data.image_size": [8, 8, 8]}, "[height, width]"),
        ({"data.image_size": [8, 0]}, "[height, width]"),
        ({"data.image_size": [8, 32], "data.resize": 40}, "resize is the side of a square"),
        ({"data.image_size": [8, 24], "model.backbone": "mlp", "model.backbone_args": ...}, "8 x 24 pixels"),
    ],
)
def test_a_shape_that_cannot_be_is_refused(settings, cause, capsys):
    assert cause in refusal(capsys, *fit_args("run", settings))


def test_stripes_that_a_square_blurs_away_are_learnt():
    """Both classes average to the same grey over eight columns."""
    noise = np.random.default_rng(0)
    for name, period in {"fine": 2, "coarse": 4}.items():
        Path("strips", name).mkdir(parents=True)
        for number in range(30):
            columns = 200 * (np.arange(number, number + 128) // (period // 2) % 2)
            pixels = (columns + noise.integers(0, 50, (8, 128))).astype(np.uint8)
            Image.fromarray(pixels).save(f"strips/{name}/{number}.png")
    settings = {"data.tasks": [{"name": "strips", "root": "strips"}], "data.holdout": 0.4, "model.epochs": 12}
    settings |= {"model": "Classifier", "data.image_size": 32}
    shaped = results(fit("shaped", settings))["tasks"]["strips"]["top1"]
    squeezed = results(fit("squeezed", settings | {"data.image_size": [16, 16]}))["tasks"]["strips"]["top1"]
    assert (shaped, squeezed < 0.8) == (1, True)


def test_tasks_of_many_shapes_are_found_in_one_pass_and_answer_in_their_own(monkeypatch):
    settings = {**ON_A_BASE, **tasks(photo=(20, 20), strip=(128, 32), tower=(20, 80))}
    pack = pack_of(fit("run", settings))
    assert format_without_familiar(pack) == 6
    predictor, passes = pack.predictor(), []
    reference = predictor._backbone.reference
    monkeypatch.setattr(predictor._backbone, "reference", lambda x: passes.append(x.shape) or reference(x))
    paths = ["photo/kind0/0.png", "strip/kind1/0.png", "tower/kind2/0.png"]
    assert [line["task"] for line in predictor.predict(paths)] == pack.tasks
    assert passes == [(3, 3, 16, 16)]

    pixels = np.array(Image.open(paths[1]).resize((32, 8), Image.Resampling.BILINEAR))
    images = torch.tensor(pixels).permute(2, 0, 1)[None] / 255
    torch.testing.assert_close(pack.embed(paths[1:2], "strip"), pack.network("strip")[:-1](images))

    fit("stopped", settings | {"trainer.max_epochs": 3})
    assert cli("fit", *TRUSTED_CKPT, "stopped/last.ckpt", "--trainer.max_epochs", -1) == 0
    assert pack_bytes("stopped") == pack_bytes("run")


def test_a_task_of_a_given_shape_joins_a_pack_in_the_packs_own_square():
    fit("first", {**ON_A_BASE, **tasks(photo=(20, 20))})
    added = {**ON_A_BASE, **tasks(strip=(128, 32)), "model.pack": "first/pack.safetensors"}
    pack = pack_of(fit("second", added | {"data.image_size": [8, 64]}))
    assert pack.preprocess("strip").shape == (8, 64)
    assert pack.preprocess("strip").square == pack.preprocess("photo")


@pytest.mark.parametrize("student_size", [16, [16, 16]])
def test_a_vit_of_a_shape_teaches(student_size):
    strips = tasks(strip=(128, 32))
    vit = {"model.backbone": tiny_vit("vit"), "model.backbone_args": ..., "data.image_size": [12, 48]}
    fit("teacher", {**strips, **vit, "model.retrain_epochs": ...})
    taught = {"model": "VIDStudent", "model.teacher": "teacher/pack.safetensors", "model.losses": {"vid": 1}}
    fit("student", {**strips, **taught, "data.image_size": student_size})
    assert packlight.load_pack("student/pack.safetensors").tasks == ["strip"]
    tokens = torch.arange(37.0).view(1, 37, 1)
    assert torch.equal(as_map(tokens, (12, 48))[0, 0], torch.arange(1.0, 37).view(3, 12))


def test_each_axis_is_shifted_by_its_own_share():
    image = np.random.default_rng(0).integers(0, 255, (8, 16, 3), np.uint8)
    padded = np.pad(image, ((1, 1), (2, 2), (0, 0)), "reflect")
    expected = {padded[y : y + 8, x : x + 16].tobytes() for y in range(3) for x in range(5)}
    way = Preprocess(11, 11, shape=(8, 16))
    crops = random_crop(torch.tensor(image).expand(300, -1, -1, -1), way, generator(0))
    assert {crop.numpy().tobytes() for crop in crops} == expected

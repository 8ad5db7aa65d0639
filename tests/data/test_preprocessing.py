"""A pretrained backbone's own interpolation and crop go with its tasks."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from lightning.pytorch import Trainer
from PIL import Image
from support import ROOT, TASKS, random_pack, results, version_of, write_images

import packlight
from packlight.images.augment import centre_crop
from packlight.images.decoding import scaled_pixels
from packlight.networks.backbones import BackboneSpec, as_published, native_input
from packlight.networks.classifier import Preprocess, Standardise, as_floats


@pytest.mark.parametrize(
    "name", ["vit_base_patch16_224.augreg_in21k", "resnet18.a1_in1k", "torchvision.models.vit_b_16"]
)
@pytest.mark.parametrize("shape", [(375, 500), (333, 250), (61, 61)])
def test_the_input_is_that_of_the_makers_transform(name, shape):
    spec = BackboneSpec(name)
    size, mean, std = native_input(spec, True)
    way = as_published(spec, Preprocess(size, size, mean=mean, std=std))
    noise = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    ours = Standardise(mean, std)(as_floats(centre_crop(torch.tensor(scaled_pixels(noise, way))[None], way)))
    if spec.family == "timm":
        config = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
        theirs = timm.data.create_transform(**config)
    else:
        theirs = torchvision.models.ViT_B_16_Weights.DEFAULT.transforms()
    assert (ours[0] - theirs(Image.fromarray(noise))).abs().mean() < 0.01  # Pillow rounds between its passes.


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({}, (16, 16, False)),
        ({"tasks": TASKS[:1]}, (16, 20, True)),
        ({"image_size": 8}, (8, 8, False)),
        ({"keep_aspect": False}, (16, 16, False)),
        ({"resize": 18}, (16, 18, False)),
    ],
)
def test_only_a_published_data_set_gets_the_published_crop(data, expected):
    network = timm.create_model(
        "test_resnet",
        pretrained_cfg_overlay={"input_size": (3, 16, 16), "crop_pct": 0.8, "interpolation": "bicubic"},
    )
    model = packlight.PackNetTask(backbone=network, pretrained=True, epochs=1, statistics=False)
    tasks = packlight.TaskData(**{"tasks": [{"name": "a", "root": str(write_images("images"))}], **data})
    Trainer(default_root_dir="run", logger=False, accelerator="cpu").fit(model, tasks)
    way = packlight.load_pack("run/pack.safetensors", backbone=network).preprocess("a")
    assert (way.size, way.resize, way.keep_aspect, way.interpolation) == (*expected, "bicubic")
    assert version_of("run/pack.safetensors") == 5
    assert (
        packlight.PackNetTask.load_from_checkpoint("run/last.ckpt", backbone=network).tasks["a"].preprocess
        == way
    )


def test_a_pack_that_needs_nothing_newer_stays_in_format_3():
    random_pack("pack")
    assert version_of("pack") == 3


def test_a_stored_pack_of_format_4_gives_its_scores():
    fixture = ROOT / "tests/fixtures/pack-of-format-4"
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8))
    predictor = packlight.load_pack(fixture / "pack.safetensors").predictor()
    for task, score in results(fixture, "scores.json").items():
        assert predictor.predict([image], task)[0]["score"] == pytest.approx(score, abs=1e-5)

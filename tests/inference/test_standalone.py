"""A standalone ONNX file against `predict`, and its scaling against Pillow's."""

import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from colours import paint_tasks, train
from PIL import Image
from sklearn.datasets import load_digits
from support import ROOT, cli, random_pack, refusal

from packlight import load_pack
from packlight.images.augment import as_batch
from packlight.images.decoding import scaled
from packlight.images.resampling import resampled
from packlight.networks.classifier import Preprocess

WAYS = [
    Preprocess(16, 16),
    Preprocess(16, 21),
    Preprocess(16, 19, keep_aspect=True),
    Preprocess(16, 19, keep_aspect=True, torchvision_crop=True),
    Preprocess(16, 16, shape=(8, 32)),
    Preprocess(16, 16, shape=(32, 8), keep_aspect=True),
]


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("way", WAYS)
def test_scaling_is_pillows(way, interpolation):
    way, chance = replace(way, interpolation=interpolation), np.random.default_rng(0)
    for height, width in [(16, 16), (1, 1), (3, 50), *chance.integers(2, 120, (12, 2))]:
        pixels = chance.integers(40, 216, size=(height, width, 3), dtype=np.uint8)
        expected = as_batch([scaled(Image.fromarray(pixels), way)], way)
        gaps = 255 * (resampled(torch.from_numpy(pixels), way) - expected).abs()
        assert gaps.max() < 2.5 and gaps.mean() < 0.4, (height, width)


@pytest.mark.parametrize("size", [8, pytest.param([8, 16], marks=pytest.mark.long)])
def test_the_file_gives_predicts_scores_and_distance(size, tmp_path):
    images = paint_tasks(tmp_path / "images", 2)
    file = train("run", images, ["warm", "cool"], **{"data.image_size": size}) / "pack.safetensors"
    assert cli("export", file, "--task", "cool", "--out", "cool.onnx", "--standalone", "--allow-import") == 0
    session, pack = onnxruntime.InferenceSession("cool.onnx"), load_pack(file, allow_import=True)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    paths = sorted(images.glob("*/val/*/0.png"))
    photos = [Image.open(path).resize((9 + 7 * n, 21 - n)) for n, path in enumerate(paths)]
    lines = pack.predict(photos, "cool")
    assert {line["known"] for line in lines} == {True, False}
    for photo, line in zip(photos, lines, strict=True):
        scores, distance = session.run(["scores", "distance"], {"image": np.asarray(photo)})
        expected = {one["label"]: one["score"] for one in line["top_k"]}
        assert dict(zip(classes, scores, strict=True)) == pytest.approx(expected, abs=2e-3)
        assert distance == pytest.approx(line["distance"], rel=0.03)


def test_a_task_that_is_judged_by_the_base_takes_that_along():
    file = ROOT / "tests/fixtures/format-6/pack.safetensors"
    assert cli("export", file, "--task", "b", "--out", "b.onnx", "--standalone") == 0
    image = Image.fromarray((load_digits().images[3] * 15).astype("uint8")).convert("RGB")
    (distance,) = onnxruntime.InferenceSession("b.onnx").run(["distance"], {"image": np.asarray(image)})
    assert distance == pytest.approx(load_pack(file).predict([image], "b")[0]["distance"], rel=0.01)


def test_a_task_without_statistics_gives_only_scores(capsys):
    random_pack("pack", tasks=1)
    export = "export", "pack", "--standalone", "--out"
    assert "end out.safetensors in .onnx" in refusal(capsys, *export, "out.safetensors")
    assert "not quantised" in refusal(capsys, *export, "out.onnx", "--int8", ".")
    assert cli(*export, "out.onnx") == 0
    assert [one.name for one in onnxruntime.InferenceSession("out.onnx").get_outputs()] == ["scores"]

"""The methods of `Pack` give what the commands give."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import cli, pack_of, results, write_images
from torchvision.transforms.functional import to_tensor

from packlight import PacklightError


@pytest.fixture
def images():
    return sorted(write_images("images", ("3", "4"), count=3, size=(8, 8)).rglob("*.png"))


def test_results_predict_evaluate_and_export_match_the_commands(digits_run, images, capsys):
    pack, file = pack_of(digits_run), digits_run / "pack.safetensors"
    assert pack.results["b"]["top1"] == results(digits_run)["tasks"]["b"]["top1"]
    capsys.readouterr()
    assert cli("predict", file, *images) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [{"path": str(p), **line} for p, line in zip(images, pack.predict(images), strict=True)] == lines
    assert cli("evaluate", file, "images", "--task", "b", "--json") == 0
    scores = pack.evaluate(Path("images"), task="b")
    assert scores == json.loads(capsys.readouterr().out)
    assert f"{scores['top1']:.1%}" in scores._repr_html_()
    pack.export("b", "one.safetensors")
    assert cli("export", file, "--task", "b", "--out", "two.safetensors") == 0
    assert Path("one.safetensors").stat().st_size == Path("two.safetensors").stat().st_size


def test_embed_gives_what_the_head_gets(digits_run, images):
    pack = pack_of(digits_run)
    features = pack.embed([images[0], images[1].read_bytes(), Image.open(images[2])], "b")
    network, batch = pack.network("b"), torch.stack([to_tensor(Image.open(one)) for one in images[:3]])
    torch.testing.assert_close(network.head(features), network(batch))
    assert pack.embed(images * 11).shape[0] == 66
    with pytest.raises(PacklightError, match="a list of images"):
        pack.embed(images[0])

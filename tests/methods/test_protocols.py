"""The paper's configs, changed in nothing but root and length. Random weights stand in for downloads.

By default a small network stands in for the architecture too. `pytest -m slow` runs the real ones.
"""

import csv
from pathlib import Path

import miniatures
import pytest
import torch
import yaml
from support import (
    CONFIGS,
    DROPOUT_NET,
    cli,
    dropout_net,
    fit_args,
    pack_of,
    probe,
    refusal,
    results,
    write_images,
)

from packlight.networks import backbones
from packlight.seeds import seeded

BACKBONES = ["vgg16", "vgg16-bn", "resnet50", "densenet121"]
SIZES = ["small", pytest.param("real", marks=pytest.mark.slow)]


@pytest.fixture
def size(request, monkeypatch):
    construct = backbones._construct

    def without_download(spec, pretrained, timm_args):
        with seeded("published" if pretrained else "blank"):
            if request.param == "real":
                return construct(spec, False, timm_args)
            network = dropout_net()
            network.stem[0].stride = (4, 4)
            if spec.family == "timm" and timm_args.get("num_classes") == 0:
                network.out = torch.nn.Identity()
            return network

    monkeypatch.setattr(backbones, "_construct", without_download)


def fit_config(*names, extra=()):
    configs = [part for name in names for part in ("--config", CONFIGS / f"{name}.yaml")]
    short = ["--model.epochs", 1, "--model.retrain_epochs", 1, "--data.root", "miniature"]
    assert cli("fit", *configs, *short, *extra, "--trainer.default_root_dir", "run") == 0
    return results("run")


def write_miniatures(name):
    for task in yaml.safe_load((CONFIGS / f"{name}.yaml").read_text())["data"]["tasks"]:
        miniatures.WRITERS[task["source"]](Path("miniature", task["root"]))


def shares(found):
    return [task["weights_owned"] / found["weights"]["total"] for task in found["tasks"].values()]


@pytest.mark.parametrize("size", SIZES, indirect=True)
@pytest.mark.parametrize("percent", [50, 75])
@pytest.mark.parametrize("backbone", BACKBONES)
def test_imagenet_cub_cars_and_flowers(backbone, percent, size):
    write_miniatures(f"paper-{backbone}")
    found = fit_config(f"paper-{backbone}", *["paper-75"] * (percent == 75))
    left = percent / 100
    assert shares(found) == pytest.approx([1 - left, left / 4, left * 3 / 16, left * 9 / 16], abs=0.005)
    rows = csv.DictReader(Path("run/metrics.csv").read_text().splitlines())
    assert [(row["task"], row["phase"], float(row["lr"])) for row in rows] == [
        ("imagenet", "retrain", 1e-3),
        *[(task, *phase) for task in ("cub", "cars") for phase in (("train", 1e-3), ("retrain", 1e-4))],
        ("flowers", "train", 1e-3),
    ]
    assert [task.preprocess.resize for task in pack_of("run").contents.tasks] == [256, 224, 224, 256]


@pytest.mark.parametrize("size", SIZES, indirect=True)
def test_imagenet_then_places365(size):
    write_miniatures("paper-places365")
    assert shares(fit_config("paper-places365")) == pytest.approx([0.25, 0.75], abs=0.005)


@pytest.mark.parametrize("size", SIZES, indirect=True)
def test_cifar100_superclasses(size):
    tasks = yaml.safe_load((CONFIGS / "cifar100-superclasses.yaml").read_text())["data"]["tasks"]
    classes = {name for task in tasks for name in task["classes"]}
    assert len(classes) == 100
    for split in ("train", "test"):
        write_images(f"miniature/{split}", classes, 1)
    found = fit_config("cifar100-superclasses")
    assert shares(found) == pytest.approx([0.05] * 20, abs=0.01)
    assert pack_of("run").classes("people") == ["baby", "boy", "girl", "man", "woman"]


@pytest.mark.parametrize("size", ["small"], indirect=True)
@pytest.mark.parametrize("name", ["paper-vgg16", "paper-resnet50"])
def test_the_first_task_keeps_the_published_rows_of_its_classes(name, size):
    write_miniatures(name)
    fit_config(name, extra=["--model", "ClassifierOnly", "--trainer.max_epochs", 1])
    ours = pack_of("run").network("imagenet")
    published = backbones.build_network(
        backbones.BackboneSpec("torchvision.models.vgg16"), pretrained=True
    ).eval()
    torch.testing.assert_close(ours(probe()), published(ours.standardise(probe()))[:, [1, 281]])


@pytest.mark.parametrize("size", ["small"], indirect=True)
def test_a_head_with_other_classes_is_refused(size, capsys):
    settings = {**DROPOUT_NET, "model.pretrained_head": True}
    assert "needs `pretrained: true`" in refusal(capsys, *fit_args("run", settings))
    assert "has 1000 classes" in refusal(capsys, *fit_args("run", {**settings, "model.pretrained": True}))

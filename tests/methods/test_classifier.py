import csv
from pathlib import Path

import pytest
import timm
import torch
from support import CONFIGS, TASKS, cli, fit, pack_of, results, write_images


def test_the_best_checkpoint_is_that_of_the_best_epoch():
    overshoot = {
        "model.lr": 3,
        "model.recalibrate": False,
        "model.schedule": "constant",
        "trainer.check_val_every_n_epoch": 1,
    }
    fit("run", {"model": "Classifier", "data.tasks": TASKS[:1], "model.epochs": 8, **overshoot})
    curve = [
        float(row["val_top1"]) for row in csv.DictReader(Path("run/metrics.csv").read_text().splitlines())
    ]
    assert results("run")["mean_top1"] == curve[-1]
    assert cli("validate", "--ckpt_path", "run/best.ckpt") == 0
    best = results("run", "results-validate.json")
    assert (best["mean_top1"], best["epochs_done"]) == (max(curve), curve.index(max(curve)) + 1)


def test_pretrained_weights_and_their_preprocessing_are_used(monkeypatch):
    create, published = timm.create_model, timm.create_model("test_efficientnet", num_classes=0)
    monkeypatch.setattr(
        timm,
        "create_model",
        lambda name, pretrained, **args: published if pretrained else create(name, **args),
    )
    settings = {"model.backbone": "test_efficientnet", "model.backbone_args": ..., "model.pretrained": True}
    tasks = {"data.tasks": [{**TASKS[0], "per_class": 2}], "data.holdout": 0.01, "data.image_size": ...}
    stem = published.conv_stem.weight.detach().clone()
    pack = pack_of(fit("run", {"model": "Classifier", **settings, **tasks, "model.lr": 0, "model.epochs": 1}))
    assert torch.equal(pack.state("a")["conv_stem.weight"], stem)
    config = published.pretrained_cfg
    assert (pack.preprocess("a").size, pack.preprocess("a").mean) == (config["input_size"][1], config["mean"])


@pytest.mark.parametrize("name", ["imagenet", "places365"])
@pytest.mark.long
def test_large_scale_configs(name):
    for split in ("train", "val"):
        write_images(f"images/{split}", "abcdef"[: 6 if name == "imagenet" else 2], 1, size=(50, 40))
    short = ["--data.root", "images", "--model.epochs", 1, "--trainer.default_root_dir", "run"]
    assert cli("fit", "--config", CONFIGS / f"{name}.yaml", *short, "--model.recalibrate", "false") == 0
    assert (results("run")["tasks"][name]["top5"] is not None) == (name == "imagenet")
    assert pack_of("run").preprocess(name).resize == 256
    assert Path("run/best.ckpt").exists()

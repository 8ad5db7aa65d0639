import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
from support import (
    CONFIGS,
    TASKS,
    cli,
    command,
    fit_args,
    pack_bytes,
    pack_of,
    refusal,
    results,
    write_images,
)


@pytest.mark.long
def test_the_quick_start_is_accurate_and_quiet():
    done = command("fit")
    assert done.returncode == 0, done.stderr
    (run,) = Path("runs").iterdir()
    names = {"config.yaml", "last.ckpt", "metrics.csv", "pack.safetensors", "results.json"}
    assert {file.name for file in run.iterdir()} == names
    assert len(results(run)["tasks"]) == 3
    assert results(run)["mean_top1"] >= 0.95
    assert str(run) in done.stdout
    assert "[2/3] digits-2 retrain" in done.stderr
    assert [line for line in done.stderr.splitlines() if line.strip() and "/3] digits-" not in line] == []


def test_a_runs_own_config_repeats_it(digits_run):
    assert cli("fit", "--config", digits_run / "config.yaml", "--trainer.default_root_dir", "again") == 0
    assert pack_bytes("again") == pack_bytes(digits_run)


def test_another_seed_gives_another_pack(digits_run):
    assert cli(*fit_args("run", {"seed_everything": 1})) == 0
    assert pack_bytes("run") != pack_bytes(digits_run)


def test_fast_dev_run_writes_nothing():
    assert cli(*fit_args("run", {"trainer.fast_dev_run": True})) == 0
    assert not Path("run").exists()


SHORT = ["--model.epochs", 1, "--model.retrain_epochs", 1, "--trainer.default_root_dir", "run"]


@pytest.mark.long
def test_split_cifar100_config():
    classes = [f"class{index:02}" for index in range(99)] + ["train"]  # CIFAR-100 has a class of that name.
    write_images("cifar/train", classes, 1)
    write_images("cifar/test", classes, 1)
    assert cli("fit", "--config", CONFIGS / "split-cifar100.yaml", "--data.root", "cifar", *SHORT) == 0
    pack = pack_of("run")
    assert [pack.classes(task) for task in pack.tasks] == [classes[n : n + 10] for n in range(0, 100, 10)]
    assert results("run")["weights"]["free"] == 0


def test_split_fashion_mnist_config():
    for prefix, count in (("train", 40), ("t10k", 20)):
        images = struct.pack(">4I", 2051, count, 28, 28) + np.random.default_rng(0).bytes(count * 784)
        labels = struct.pack(">2I", 2049, count) + bytes(index % 10 for index in range(count))
        Path(f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        Path(f"{prefix}-labels-idx1-ubyte").write_bytes(labels)
    assert cli("fit", "--config", CONFIGS / "split-fashion-mnist.yaml", "--data.root", ".", *SHORT) == 0
    assert pack_of("run").classes("fashion-5") == ["Bag", "Ankle boot"]
    assert results("run")["tasks"]["fashion-1"]["samples"] == 4


@pytest.mark.long
def test_folders_config_learns_and_is_scored_from_another_folder(monkeypatch):
    write_images("data/birds", ["jay", "owl", "tit"], 10)
    for split, count in (("train", 8), ("val", 3), ("test", 4)):
        write_images(f"data/cars/{split}", ["bus", "van"], count, seed=count)
    assert cli("fit", "--config", CONFIGS / "folders.yaml", "--data.batch_size", 8) == 0
    assert results("runs/birds-cars")["mean_top1"] == 1
    monkeypatch.chdir("runs")
    assert cli("test", "--ckpt_path", "birds-cars/last.ckpt") == 0
    Path("../data").rename("data")
    assert cli("validate", "--ckpt_path", "birds-cars/last.ckpt", "--data.root", ".") == 0
    for name, split, count in (("results.json", "val", 6), ("results-test.json", "test", 8)):
        cars = results("birds-cars", name)["tasks"]["cars"]
        assert (cars["evaluated_on"], cars["samples"]) == (split, count)


WRONG = [
    ({"model.prune_ratio": 1.5}, "prune_ratio must be at least 0 and below 1"),
    ({"model.prune_ratio": -0.1}, "prune_ratio must be at least 0 and below 1"),
    ({"model.prune_ratio": [0.5]}, "1 ratios for 3 tasks"),
    ({"model.prune_ratio": 0}, "no free weights are left for task 'b'"),
    ({"model.reserve": -1}, "reserve must be 0 or more"),
    ({"model.epochs": 0}, "0 training epochs"),
    ({"model.epochs": "many"}, "epochs"),
    ({"model.epoch": 3}, "epoch"),
    ({"model.lr": [0.1]}, "each of the 3 tasks"),
    ({"model.lr": -1}, "learning rate"),
    ({"model.norm": "shared"}, "per_task"),
    ({"model.backbone": "resnet1"}, "'resnet18'"),
    ({"model.backbone": "resnet18.nothing"}, "unknown backbone"),
    ({"model.backbone": "no_such_module.make"}, "No module named"),
    ({"model.pretrained": True}, "no pretrained weights"),
    ({"model.optimizer": "torch.optim.Adamw"}, "'torch.optim.AdamW'"),
    ({"model.optimizer": "SparseAdam"}, "sparse gradients"),
    ({"model.optimizer_args": {"betas": [0.9, 0.9]}}, "betas"),
    ({"model.overrides": [{"task": "z", "lr": 0.1}]}, "no task is 'z'"),
    ({"data.image_size": 2}, "try another data.image_size"),
    ({"data.image_size": 4, "data.batch_size": 1}, "batch of one image"),
    ({"data.batch_size": 0}, "batch_size must be 1 or more"),
    ({"data.tasks": []}, "at least one task"),
    ({"data.tasks": [TASKS[0], TASKS[0]]}, "'a' is repeated"),
    ({"data.tasks": [{"name": "x", "root": "nowhere"}]}, "there is no folder"),
    ({"data.tasks": [{"name": "x"}]}, "needs a root"),
    ({"data.tasks": [{"name": "x", "source": "svhn"}]}, "unknown source"),
    ({"data.tasks": [{"name": "x", "source": "digits", "classes": [1, 12]}]}, "no class '12'"),
    ({"data.tasks": [{"name": "x", "source": "digits", "split": 6}]}, "two classes or more"),
    ({"trainer.max_steps": 5}, "max_steps is not supported"),
    ({"trainer.val_check_interval": 0.5}, "val_check_interval is not supported"),
    ({"trainer.callbacks": [{"class_path": "EarlyStopping", "init_args": {"monitor": "x"}}]}, "whole run"),
    ({"trainer.accelerator": "abacus"}, "abacus"),
    ({"config": "missing.yaml"}, "no config file"),
    ({"ckpt_path": "missing.ckpt"}, "no checkpoint file"),
]


@pytest.mark.parametrize(("settings", "cause"), WRONG, ids=[cause for _, cause in WRONG])
def test_a_wrong_setting_gets_one_message_before_anything_is_written(settings, cause, capsys):
    error = refusal(capsys, *fit_args("run", settings))
    assert cause in error
    assert len(error.splitlines()) <= 2, error
    assert not Path("run").exists()


def test_scoring_needs_a_checkpoint(capsys):
    assert "--ckpt_path" in refusal(capsys, "test")

"""A run has one plan. A setting changes what it names, and spelling out a default changes nothing."""

import json
import random
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer
from support import ON_A_BASE, TASKS, cli, fit, fit_args, pack_bytes, pack_of, refusal, results

import packlight
from packlight.training.checkpoint import read_checkpoint
from packlight.training.plan import Plan

BASE = {**ON_A_BASE, "data.tasks": TASKS[:2], "data.batch_size": ..., "model.statistics": False}
SCRATCH = {"data.tasks": TASKS[:2], "data.batch_size": ..., "model.statistics": False}
STUDENT = {"model": "VIDStudent", "data.tasks": TASKS[:1], "model.teacher": "support.published_net"}
STUDENT |= {"model.teacher_size": 8, "model.statistics": False}
# Each way of training, its defaults as the manual gives them, and settings that are for task b alone.
WAYS = {
    "base": (
        BASE,
        {
            **{"lr": 0.001, "optimizer": "AdamW", "optimizer_args": {"weight_decay": 0.01}, "base": True},
            **{"schedule": "one_cycle", "label_smoothing": 0.1, "norm": "per_task", "norm_lr": 0.003},
            **{"adapter": "lowrank", "rank": 2, "lowrank_lr": 0.04, "mask_lr": 0.02, "fit_heads": True},
            **{"frozen_statistics": True, "retrain_epochs": 0, "data.batch_size": 16, "data.resize": 8},
        },
    ),
    "shared out": (
        SCRATCH,
        {
            **{"lr": [0.1, 0.02], "optimizer": "SGD", "optimizer_args": {"momentum": 0.9}, "base": False},
            **{"schedule": "cosine", "label_smoothing": 0, "norm": "frozen", "masks": False, "mask_lr": 0.02},
            **{"pretrained": False, "fit_heads": False, "data.batch_size": 64, "data.augment": ["crop"]},
        },
    ),
    "student": (
        STUDENT,
        {
            **{"lr": 0.02, "optimizer": "torch.optim.AdamW", "optimizer_args": {"weight_decay": 0.05}},
            **{"schedule": "one_cycle", "losses": {"vid": 30}, "mix": "none", "data.keep_aspect": False},
            **{"features_until": 0.2, "label_smoothing": 0.1, "mean_layers": 1},
        },
    ),
}
FOR_TASK_B = [{"lr": 0.003}, {"optimizer": "Muon"}, {"optimizer": "SGD", "epochs": 1}, {"schedule": "linear"}]


def tensors(run, task="a"):
    return pack_of(run).network(task).state_dict()


def assert_equal(one, other):
    assert one.keys() == other.keys()
    assert all(torch.equal(one[key], other[key]) for key in one)


@pytest.mark.parametrize("way", WAYS)
def test_spelled_out_defaults_and_other_tasks_settings_change_no_tensor(way):
    (settings, defaults), chance = WAYS[way], random.Random(way)
    expected = tensors(fit("plain", settings))
    for trial, override in enumerate(chance.sample(FOR_TASK_B, 4)[: 1 if way == "student" else 4]):
        names = chance.sample(sorted(defaults), len(defaults) // (2 if trial else 1))
        spelled = {name if "." in name else f"model.{name}": defaults[name] for name in names}
        if way != "student":
            spelled["model.overrides"] = [{"task": "b", **override}]
            spelled["data.tasks"] = [TASKS[0], {**TASKS[1], "per_class": 5 + trial, "augment": ["flip"]}]
        assert_equal(tensors(fit(f"trial{trial}", settings | spelled)), expected)


def test_on_a_base_lr_sets_the_pace_of_every_group():
    settings = {**BASE, "data.tasks": TASKS[:1], "model.schedule": "constant"}
    runs = [fit(f"run{lr}", {**settings, "model.lr": lr}) for lr in (1e-3, 1e-5)]
    rates = [pd.read_csv(run / "metrics.csv").iloc[0] for run in runs]
    for column, usual in {"lr": 0.001, "lr_gains": 0.003, "lr_lowrank": 0.04}.items():
        assert [row[column] for row in rates] == pytest.approx([usual, usual / 100])
    usual, slow = (
        sum(
            float(one.float().norm())
            for key, one in pack_of(run).task("a").parts["lowrank"].items()
            if "/up" in key
        )
        for run in runs
    )
    assert slow < usual / 20


def test_the_printed_plan_is_the_one_that_is_stored_and_followed(capsys):
    settings = {"data.tasks": TASKS[:2], "trainer.accumulate_grad_batches": 2}
    assert cli(*fit_args("run", settings), "--plan") == 0
    text = capsys.readouterr().out
    assert not Path("run").exists()
    assert "null" not in text
    plan = json.loads(text)
    assert Plan.from_dict(plan).to_dict() == plan
    fit("run", settings)
    assert (
        "from scratch. Its weights are pruned and shared out among the tasks, because"
        in capsys.readouterr().out
    )
    assert results("run")["plan"] == read_checkpoint(Path("run/last.ckpt"))["plan"] == plan
    ends = pd.read_csv("run/metrics.csv").groupby(["task", "phase"], sort=False)["step"].max()
    assert [phase["steps"] for phase in plan["phases"]] == ends.diff().fillna(ends).tolist()


def test_a_resume_follows_the_stored_plan_and_not_todays_defaults(monkeypatch, capsys):
    whole = fit("whole", BASE)
    fit("run", {**BASE, "trainer.max_epochs": 1})
    monkeypatch.setitem(packlight.training.defaults.ADAM_RATES, "lowrank", 0.5)
    resume = ["fit", "--ckpt_path", "run/last.ckpt", "--model.allow_import", "true"]
    assert "in its epochs: it has 2, and the config has 3" in refusal(capsys, *resume, "--model.epochs", 3)
    assert "in its adapter" in refusal(capsys, *resume, "--model.adapter", "mask")
    assert "in its optimizer" in refusal(capsys, *resume, "--model.optimizer", "SGD")
    assert cli(*resume, "--model.label_smoothing", 0.1, "--trainer.max_epochs", 3) == 0
    assert cli(*resume, "--model.norm_lr", 0.001) == 0
    assert_equal(tensors("run"), tensors(whole))
    assert pack_bytes("run") != pack_bytes(whole)
    groups = results("run")["plan"]["phases"][1]["groups"]
    assert (groups["gains"]["lr"], groups["lowrank"]["lr"]) == (0.001, 0.04)


@pytest.mark.parametrize(
    ("backbone", "pretrained", "expected"),
    [
        ("test_resnet.r160_in1k", None, True),
        ("test_resnet.r160_in1k", False, False),
        ("test_resnet", None, False),
    ],
)
def test_a_weights_tag_asks_for_those_weights(backbone, pretrained, expected):
    module = packlight.PackNetTask(backbone=backbone, pretrained=pretrained)
    plan = module.plan_run(Trainer(logger=False), packlight.TaskData(TASKS, image_size=32), training=False)
    assert (plan.pretrained, plan.base) == (expected, expected)


def test_patches_cover_the_whole_image():
    module = packlight.PackNetTask(backbone="vit_small_patch14_dinov2", backbone_args={"depth": 1})
    plan = module.plan_run(Trainer(logger=False), packlight.TaskData(TASKS, image_size=64), training=False)
    assert {task.preprocess.size for task in plan.tasks.values()} == {70}

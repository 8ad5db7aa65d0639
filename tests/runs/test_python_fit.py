"""`packlight.fit` does what the command does."""

import logging
import os
import signal
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from support import SMALL, TASKS, WIDTHS, cli, fit_args, pack_bytes, refusal, results, write_images
from torchvision.transforms import v2

import packlight
from packlight.data.datamodule import TaskData
from packlight.networks.builtin import convnet

QUICK = {"backbone": "convnet", "image_size": 8, "epochs": 1, "retrain_epochs": 1}


def callers_state():
    loggers = map(logging.getLogger, ("", "packlight", "packlight.output", "lightning.pytorch"))
    logs = [(one.level, one.propagate, list(one.handlers)) for one in loggers]
    return logs, list(warnings.filters), os.environ.get("PL_GLOBAL_SEED"), torch.get_rng_state().tolist()


def test_python_and_the_command_give_the_same_files_and_output(capsys):
    birds, cars = write_images("data/birds"), write_images("data/cars", ("bus", "van"), seed=1)
    before = callers_state()
    with warnings.catch_warnings(record=True) as warned:
        pack = packlight.fit([birds, "data/cars"], out="one", seed=2, lr=(0.1, np.float64(0.2)), **QUICK)
    assert (callers_state(), warned) == (before, [])
    printed = capsys.readouterr()
    flags = ["--data.image_size=8", "--model.epochs=1", "--model.retrain_epochs=1", "--model.lr=[0.1, 0.2]"]
    flags += ["--model.backbone=convnet"]
    assert cli("fit", birds, cars, "--out", "two", "--seed_everything", 2, *flags) == 0
    assert printed.out == capsys.readouterr().out.replace("in two", "in one")
    assert all("/2] " in line for line in printed.err.splitlines() if line.strip())
    assert pack.tasks == ["birds", "cars"]
    assert {file.name for file in Path("one").iterdir()} == {file.name for file in Path("two").iterdir()}
    for name in ("config.yaml", "pack.safetensors"):
        assert Path("one", name).read_bytes() == Path("two", name).read_bytes()
    with pytest.raises(packlight.PacklightError, match="already holds a run"):
        packlight.fit(birds, out="one", **QUICK)


def test_objects_train_and_resume_and_are_asked_for_again(capsys):
    class Own(packlight.PackNetTask):
        pass

    images = torch.rand(20, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    task = {"name": "own", "train": (images, [0, 1] * 10), "classes": ["x", "y"]}
    given = {"method": Own, **QUICK, "backbone": convnet(widths=WIDTHS), "augment": v2.RandomRotation(5)}
    assert packlight.fit(task, "run", trainer={"max_epochs": 1}, **given) is None
    pack = packlight.fit(task, ckpt_path="run/last.ckpt", **given)
    assert pack.network("own")(images).shape == (20, 2)
    packlight.fit(task, "whole", callbacks=[Callback()], **given)
    assert pack_bytes("run") == pack_bytes("whole")
    assert "Python objects" in refusal(capsys, "fit", "--config", "run/config.yaml", "--model", "PackNetTask")
    assert cli("report", "run", "whole") == 0
    with pytest.raises(packlight.PacklightError, match="cannot hold Python objects"):
        packlight.fit(task, jobs=2)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"step": 3}, "no setting 'step'. The nearest are 'model.steps'"),
        ({"imagesize": 3}, "'data.image_size'"),
        ({"steps": "many"}, "model.steps"),
        ({"steps": True}, "model.steps"),
        ({"method": dict}, "not a subclass"),
        ({"method": "VIDStudent"}, "needs model.teacher"),
        ({"tasks": [{"name": "a", "rot": "a"}]}, "'root'"),
        ({"tasks": [3]}, "is like {name"),
        ({"trainer": {"max_epoch": 1}}, "'trainer.max_epochs'"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_a_wrong_setting_is_named(settings, cause):
    with pytest.raises(packlight.PacklightError, match=cause):
        packlight.fit(**settings)
    assert not Path("runs").exists()


@pytest.mark.parametrize("epoch", [0, 1])
def test_ctrl_c_says_how_to_go_on(epoch, capsys, monkeypatch):
    def interrupt(module, batch):
        return signal.raise_signal(signal.SIGINT) if module.current_epoch == epoch else real(module, batch)

    real, handler = packlight.PackNetTask.loss_terms, signal.getsignal(signal.SIGINT)
    with monkeypatch.context() as patch:
        patch.setattr(packlight.PackNetTask, "loss_terms", interrupt)
        assert cli(*fit_args("a run", {"data.tasks": TASKS[:1]})) == 130
    assert "interrupted. To go on: packlight fit --ckpt_path 'a run/last.ckpt'" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGINT) is handler
    assert cli("fit", "--ckpt_path", "a run/last.ckpt") == 0
    assert results("a run")["finished"]


def test_ctrl_c_while_the_images_are_read(capsys, monkeypatch):
    monkeypatch.setattr(TaskData, "select", lambda *_, **__: signal.raise_signal(signal.SIGINT))
    assert cli(*fit_args("run")) == 130
    assert "interrupted. The same command starts it again." in capsys.readouterr().err
    with pytest.raises(KeyboardInterrupt):
        packlight.fit(**SMALL)

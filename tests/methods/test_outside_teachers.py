"""Teachers from outside packlight, what they see, and images without labels."""

import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer, seed_everything
from odd_networks import LOADS, colour_teacher
from PIL import Image
from support import TRUSTED_CKPT, TWO_RANKS, cli, fit, fit_args, pack_bytes, refusal, results, write_images
from torch.nn.functional import avg_pool2d

import packlight
from packlight.distill.mixing import Mixer
from packlight.distill.teacher import Teacher

COLOURS = ["red", "green", "blue"]  # In the order of the teacher's logits, which is not the task's.
INPUT = {"size": 16, "mean": 0, "std": 1}


@pytest.fixture
def student():
    write_images("images", COLOURS, count=10, size=(16, 16))
    write_images("more", "abc", count=5, size=(16, 16), seed=1)
    return {
        "model": "VIDStudent",
        "model.teacher": "odd_networks.colour_teacher",
        "model.teacher_preprocess": INPUT,
        "model.teacher_classes": COLOURS,
        "data.tasks": [{"name": "t", "root": "images"}],
    }


def with_unlabelled(student):
    return {**student, "data.tasks": [{"name": "t", "root": "images", "unlabelled": "more"}]}


def test_a_function_teaches_by_class_name_and_is_loaded_once(student, caplog):
    caplog.set_level(logging.INFO, "packlight")
    LOADS.clear()
    run = fit("run", student)
    assert len(LOADS) == 1
    assert {term["loss"] for term in results(run)["distillation"]["terms"]} == {"vid", "kd"}
    assert "The teacher of t scores 100.0% on" in caplog.text


def test_a_teacher_in_the_wrong_order_is_refused_where_its_logits_are_used(student, capsys):
    swapped = {**student, "model.teacher_classes": [*COLOURS[1:], "red"]}
    assert "scores 0.0%" in refusal(capsys, *fit_args("swapped", swapped))
    assert not Path("swapped/last.ckpt").exists()
    fit("swapped", {**swapped, "model.losses": {"vid": 1}})


def test_a_module_teaches_as_its_function_does_and_stays_as_it_is(student):
    teacher = colour_teacher().train()
    for folder, given in {"module": teacher, "function": student["model.teacher"]}.items():
        seed_everything(0)
        model = packlight.VIDStudent(
            teacher=given, teacher_preprocess=INPUT, teacher_classes=COLOURS, epochs=1
        )
        data = packlight.TaskData(student["data.tasks"], image_size=8)
        Trainer(default_root_dir=folder, logger=False, accelerator="cpu").fit(model, data)
    assert pack_bytes("module") == pack_bytes("function")
    assert teacher.training and all(parameter.requires_grad for parameter in teacher.parameters())
    assert torch.load("module/last.ckpt", weights_only=True)["packlight"]["identity"]["teacher"][1] == 16


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model.teacher_classes": ["red", "green", "sky"]}, "lacks 'blue'"),
        ({"model.teacher_classes": ["red", "green"]}, "gives 3 outputs"),
        ({"model.teacher_classes": ["red", "red", "blue"]}, "a class twice"),
        ({"model.teacher_preprocess": {"side": 16}}, "not 'side'"),
        ({"model.teacher_preprocess": {"mean": [0, 0]}}, "one number or three"),
        ({"model.teacher_size": 16}, "size once"),
        ({"model.teacher": "run/pack.safetensors"}, "a pack knows its own"),
        ({"model.teacher": "odd_networks.absent"}, "cannot build"),
        ({"data.tasks": [{"name": "t", "root": "images", "unlabelled": "absent"}]}, "there are none in"),
    ],
)
def test_wrong_settings(settings, cause, student, capsys):
    assert cause in refusal(capsys, *fit_args("run", {**student, **settings}))


@pytest.mark.parametrize("augment", [["crop", "flip"], ["resized_crop", "flip"], []])
def test_the_teacher_sees_more_detail_under_the_students_crop_flip_and_mix(augment, student, monkeypatch):
    for number, path in enumerate(sorted([*Path("images").glob("*/*"), *Path("more").glob("*/*")])):
        ramp = np.linspace(0, 150, 16)[:: (-1) ** number]
        stripes = 60 * (np.indices((16, 16))[0] % 2)  # Too fine for the student's 8 pixels.
        channels = [ramp[None] + np.zeros((16, 1)), ramp[:, None] + np.zeros(16), stripes + 4 * number]
        Image.fromarray(np.stack(channels, 2).astype(np.uint8)).save(path)
    seen, embed, teach = {"student": [], "teacher": []}, packlight.VIDStudent.embed, Teacher.__call__
    monkeypatch.setattr(
        packlight.VIDStudent, "embed", lambda self, x: seen["student"].append(x) or embed(self, x)
    )
    monkeypatch.setattr(Teacher, "__call__", lambda self, x: seen["teacher"].append(x) or teach(self, x))
    settings = {"data.augment": augment, "model.mix": "mixup", "model.epochs": 1, "model.losses": {"vid": 1}}
    fit("run", {**with_unlabelled(student), **settings})
    small, large = (torch.cat(seen[who]) for who in ("student", "teacher"))
    count = 2 * results("run")["plan"]["tasks"]["t"]["images"]
    assert (small.shape, large.shape) == ((count, 3, 8, 8), (count, 3, 16, 16))
    assert (avg_pool2d(large, 2) - small)[:, :2].abs().mean() < 0.01
    assert (avg_pool2d(large, 2) - small)[:, 2].mean((1, 2)).abs().max() < 0.02
    assert large[:, 2].diff(dim=1).abs().mean() > 0.04


def test_cutmix_pastes_its_share_at_any_size():
    images = torch.arange(3.0).view(3, 1, 1, 1).expand(3, 1, 20, 20)
    mixer = Mixer(0.25, (0.2, 1.0))
    expected = images.clone()
    expected[..., 2:12, 10:] = torch.tensor([2.0, 0, 1]).view(3, 1, 1, 1)
    assert torch.equal(mixer(images), expected)
    assert torch.equal(mixer(images[..., ::2, ::2]), expected[..., ::2, ::2])


@pytest.mark.parametrize("ranks", [{}, TWO_RANKS], ids=["one", "two"])
def test_mixing_and_unlabelled_images_resume_exactly(ranks, student):
    settings = {
        **with_unlabelled(student),
        "model.mix": "cutmix",
        "model.losses": {"vid": 1, "dkd": 1},
        **ranks,
    }
    whole = pack_bytes(fit("whole", settings))
    fit("parts", {**settings, "trainer.max_epochs": 1})
    assert pack_bytes(fit("parts", {**settings, "ckpt_path": "parts/last.ckpt"})) == whole


def test_unlabelled_images_count_and_are_kept_track_of(student, capsys, caplog):
    settings = with_unlabelled(student)
    packs = [pack_bytes(fit(name, own)) for name, own in {"with": settings, "without": student}.items()]
    streamed = fit("streamed", {**settings, "data.memory_gb": 0, "data.workers": 0})
    assert pack_bytes(streamed) == packs[0] != packs[1]
    fit("stopped", {**settings, "trainer.max_epochs": 1})
    Image.new("RGB", (8, 8)).save("more/a/0.png")
    assert "have changed since" in refusal(capsys, "fit", *TRUSTED_CKPT, "stopped/last.ckpt")
    assert cli("test", *TRUSTED_CKPT, "with/last.ckpt") == 0
    fit("alone", {"model": "Classifier", "data.tasks": settings["data.tasks"]})
    assert "Ignoring the unlabelled images" in caplog.text

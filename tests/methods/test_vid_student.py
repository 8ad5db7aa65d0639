import copy
import csv
import shutil
from pathlib import Path

import pytest
import timm
import torch
from support import (
    CONFIGS,
    TASKS,
    TRUSTED_CKPT,
    TWO_RANKS,
    WITNESS,
    cli,
    fit,
    fit_args,
    pack_bytes,
    pack_of,
    probe,
    refusal,
    results,
    write_images,
)

from packlight.methods.vid_student import VIDStudent
from packlight.networks.taps import tapped
from packlight.training.teacher import load_teacher


@pytest.fixture
def student(digits_run):
    teacher = {"model.teacher": digits_run / "pack.safetensors", "model.teacher_task": "a"}
    return {"model": "VIDStudent", **teacher, "data.tasks": TASKS[:1]}


def terms(run):
    return results(run)["distillation"]["terms"]


@pytest.mark.slow
def test_the_digits_configs_distil_and_beat_the_student_alone(caplog):
    caplog.set_level("INFO", "packlight")
    assert cli("fit", "--config", CONFIGS / "digits-teacher.yaml") == 0
    for name, flags in {"taught": [], "alone": ["--model", "packlight.Classifier"]}.items():
        where = ["--trainer.default_root_dir", name]
        assert cli("fit", "--config", CONFIGS / "digits-student.yaml", *flags, *where) == 0
    assert results("taught")["mean_top1"] > results("alone")["mean_top1"]
    assert "block4 (256 x 2 x 2)" in caplog.text
    assert pack_of("taught").state("digits").keys() == pack_of("alone").state("digits").keys()
    assert (
        Path("taught/pack.safetensors").stat().st_size < Path("alone/pack.safetensors").stat().st_size + 100
    )


def test_all_losses_combine_and_are_logged(student):
    weights = {"task": 0.5, "vid": 2, "vid_lp": 3, "fitnet": 4, "attention": 5, "kd": 6, "dkd": 7}
    pairs = [{"teacher": "block2", "student": "block3.norm"}]
    pairs += [{"teacher": "block1", "student": "block1", "loss": "vid", "weight": 9}]
    run = fit("run", {**student, "model.losses": weights, "model.pairs": pairs})
    assert [term["weight"] for term in terms(run)] == [2, 4, 5, 9, 3, 6, 7]
    last = list(csv.DictReader(Path("run/metrics.csv").read_text().splitlines()))[-1]
    total = 0.5 * float(last["train_task"]) + sum(term["weight"] * term["value"] for term in terms(run))
    assert float(last["train_loss"]) == pytest.approx(total, rel=1e-4)
    learnt = [term for term in terms(run) if term["variance"]]
    assert [len(term["variance"]) for term in learnt] == [12, 8, 3]
    assert all(0 < min(term["variance"]) < 1 for term in learnt)
    assert float(last["train_information_vid_block1_block1"]) == learnt[1]["information"]


@pytest.mark.parametrize(
    "settings",
    [
        {"model.backbone": "mlp", "model.backbone_args": {"hidden": 16}},
        {"model.backbone": "test_vit", "model.backbone_args": ..., "data.image_size": 32},
        {"data.tasks": TASKS[1:2], "data.image_size": 12, "model.losses": {"vid": 1, "vid_lp": 1}},
        {"trainer.precision": "bf16-mixed"},
        {"trainer.precision": "bf16-true"},
        {"model.optimizer": "Muon"},
    ],
    ids=["mlp", "vit", "transfer", "bf16-mixed", "bf16-true", "muon"],
)
def test_unlike_students_learn_their_variances(student, settings):
    learnt = [term["variance"] for term in terms(fit("run", {**student, **settings})) if term["variance"]]
    assert len(learnt) >= 2
    assert all(variance != pytest.approx([1] * len(variance)) for variance in learnt)


@pytest.mark.parametrize(
    ("settings", "taught", "mix", "smoothing"),
    [
        ({}, [True, True], "cutmix", 0),
        ({"model.backbone": "mlp", "model.backbone_args": {"hidden": 16}}, [True, True], "none", 0.1),
        ({"data.tasks": TASKS[1:2]}, [True, False], "none", 0.1),
        ({"data.tasks": TASKS[1:2], **TWO_RANKS}, [True, False], "none", 0.1),
        ({"model.features_until": 0.5}, [True, False], "cutmix", 0),
    ],
    ids=["alike", "mlp", "other classes", "two ranks", "given"],
)
def test_features_of_other_classes_are_only_a_start(student, settings, taught, mix, smoothing):
    run = fit("run", {**student, **settings, "model.epochs": 2})
    (task,) = results(run)["plan"]["tasks"].values()
    assert (task["teacher"]["mix"], results(run)["plan"]["label_smoothing"]) == (mix, smoothing)
    rows = csv.DictReader(Path("run/metrics.csv").read_text().splitlines())
    for row, is_taught in zip(rows, taught, strict=True):
        features = [float(row[key]) for key in row if key.startswith("train_vid_") and row[key]]
        assert bool(features) == is_taught
        total = float(row["train_task"]) + float(row.get("train_kd", 0))
        total += task["teacher"]["losses"]["vid"] * sum(features)
        assert float(row["train_loss"]) == pytest.approx(total, rel=1e-4)


def test_weight_decay_spares_the_variances(student):
    # With next to no weight on VID, only decay could move them.
    settings = {"model.losses": {"vid": 1e-12}, "model.optimizer_args": {"weight_decay": 0.1}}
    assert terms(fit("run", {**student, **settings}))[-1]["variance"] == pytest.approx([1] * 16)


def test_the_teacher_stays_as_it_was_and_out_of_the_checkpoint(student, digits_run, monkeypatch):
    seen = []
    for hook in ("on_train_epoch_start", "on_fit_end"):
        monkeypatch.setattr(VIDStudent, hook, lambda self: seen.append(copy.deepcopy(self.teacher.network)))
    fit("run", student)
    assert not any(layer.training for layer in seen[-1].modules())
    torch.testing.assert_close(seen[0].state_dict(), seen[-1].state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(
        seen[-1](probe()), pack_of(digits_run).network("a")(probe()), atol=1e-4, rtol=0
    )
    saved = torch.load("run/last.ckpt", weights_only=True)["state_dict"]
    assert {key.partition(".")[0] for key in saved} == {"backbone", "heads", "distiller"}
    assert not any("teacher" in key or "block" in key for key in saved if key.startswith("distiller"))


def test_a_student_resumes_exactly_and_is_scored_without_its_teacher(student, monkeypatch):
    shutil.copy(student["model.teacher"], "teacher.safetensors")
    student["model.teacher"] = "teacher.safetensors"
    whole = fit("whole", student).absolute()
    fit("stopped", {**student, "trainer.max_epochs": 1})
    monkeypatch.chdir("stopped")
    assert cli("fit", *TRUSTED_CKPT, "last.ckpt") == 0
    assert pack_bytes(".") == pack_bytes(whole)
    assert terms(".") == terms(whole)
    Path("../teacher.safetensors").unlink()
    assert cli("test", *TRUSTED_CKPT, "last.ckpt") == 0


def test_two_ranks_train_one_student(student):
    run = fit("run", {**student, **TWO_RANKS, **WITNESS})
    torch.testing.assert_close(*(torch.load(run / f"a-rank{r}.pt") for r in (0, 1)), rtol=0, atol=0)
    assert min(terms(run)[0]["variance"]) < 1


def test_a_subset_of_the_classes_gets_the_teachers_matching_logits(digits_run):
    teacher = load_teacher(str(digits_run / "pack.safetensors"), "a", None, False)
    assert teacher.match_classes(["2", "0"])
    torch.testing.assert_close(
        teacher(probe()).class_logits, pack_of(digits_run).network("a")(probe())[:, [2, 0]]
    )


def test_a_teacher_is_folded_around_its_taps_and_stops_at_the_last(digits_run):
    teacher = load_teacher(str(digits_run / "pack.safetensors"), "a", None, False)
    taps = ["block1.conv", "block2.norm"]
    with tapped(teacher.backbone, taps) as expected:
        teacher.network(probe())
    teacher.narrow_to(taps, needs_logits=False)
    assert [name for name, layer in teacher.backbone.named_modules() if hasattr(layer, "running_var")] == [
        "block1.norm"
    ]
    teacher.backbone.block3.register_forward_pre_hook(lambda *_: pytest.fail("it ran past its last tap"))
    found = teacher(probe()).taps
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert not any(tensor.requires_grad for tensor in found.values())


def test_a_pretrained_teacher_gets_its_own_size_and_statistics(student, monkeypatch):
    create, inputs = timm.create_model, []

    def without_download(name, pretrained, **args):
        assert pretrained
        network = create(name, **args)
        network.register_forward_pre_hook(lambda _, images: inputs.append(images[0]))
        return network

    monkeypatch.setattr(timm, "create_model", without_download)
    settings = {"model.teacher": "test_vit.r160_in1k", "model.teacher_task": ..., "model.teacher_size": 32}
    run = fit("run", {**student, **settings})
    assert "kd" not in [term["loss"] for term in terms(run)]
    assert inputs[-1].shape[1:] == (3, 32, 32)
    assert inputs[-1].min() == -1  # A mean and deviation of 0.5, where the student has ImageNet's.


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model.pairs": [{"teacher": "blok2", "student": "block2"}]}, "nearest are 'block2'"),
        ({"model.pairs": [{"teacher": "block2", "student": "layer1"}]}, "student's layer 'layer1' does not"),
        (
            {"model.pairs": [{"teacher": "flatten", "student": "block1", "loss": "attention", "weight": 1}]},
            "two maps",
        ),
        ({"model.losses": {"crd": 1}}, "unknown loss 'crd'"),
        ({"model.losses": {"kd": -1}}, "0 or more"),
        ({"model.losses": {"task": 1}}, "use packlight.Classifier"),
        ({"model.losses": {"kd": 1}, "model.teacher_task": "b"}, "knows the student's classes"),
        ({"model.teacher_task": ...}, "Set teacher_task to one of 'a', 'b', 'c'"),
        ({"model.teacher_task": "z"}, "no task 'z'"),
        ({"model.teacher": "runs/nowhere/pack.safetensors"}, "cannot read the pack"),
        ({"model.teacher": ...}, "teacher"),
        ({"data.tasks": TASKS}, "trains one task"),
    ],
)
def test_wrong_settings(student, settings, cause, capsys):
    assert cause in refusal(capsys, *fit_args("run", {**student, **settings}))
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("teacher", "pupil"),
    [
        ("wrn-40-2-cifar10", "wrn-16-1-cifar10"),
        ("wrn-40-2-cifar100", "wrn-16-2-cifar100"),
        ("cifar10-teacher", "cifar10-student"),
        ("cifar10-teacher", "cifar10-mlp"),
    ],
)
def test_shipped_cifar_configs(teacher, pupil):
    write_images("data/train", count=3)
    write_images("data/test", count=1)
    assert cli("fit", "--config", CONFIGS / f"{teacher}.yaml", "--model.epochs", 1) == 0
    assert (
        cli(
            "fit",
            "--config",
            CONFIGS / f"{pupil}.yaml",
            "--model.epochs",
            1,
            "--trainer.default_root_dir",
            "run",
        )
        == 0
    )
    assert sum(term["loss"] == "vid" for term in terms("run")) >= 2

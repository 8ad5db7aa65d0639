"""The modules behave as any LightningModule does."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer, seed_everything
from promises.outputs import RELEASE
from support import ON_A_BASE, TASKS, WIDTHS, fit, images_of, logits, pack_bytes, pack_of, probe, results
from torch.utils.data import DataLoader, TensorDataset

import packlight
from packlight import PacklightError, PackNetTask, TaskData
from packlight.data.tasks import TaskSpec, select_tasks
from packlight.report.runs import by_label, load_runs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMALL = {"backbone_args": {"widths": WIDTHS}, "epochs": 2, "retrain_epochs": 1}


def quiet(folder="scores", **settings):
    silent = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(default_root_dir=folder, accelerator="cpu", **silent, **settings)


def digits(tasks=TASKS):
    return TaskData(tasks, image_size=8, batch_size=16)


def test_a_trainer_with_default_arguments_gives_the_command_lines_pack(digits_run):
    module, trainer = PackNetTask(**SMALL), Trainer()
    trainer.fit(module, digits())
    assert pack_bytes(".") == pack_bytes(digits_run)
    assert trainer.test(datamodule=digits())[0]["test_top1"] == pytest.approx(results(".")["mean_top1"])
    loaded = PackNetTask.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    for network in (module, copy.deepcopy(loaded), loaded):
        assert all(torch.equal(network(probe(), task), logits(".", task)) for task in "abc")
    with pytest.raises(PacklightError, match="trained already"):
        Trainer(default_root_dir="again").fit(loaded, digits())
    assert torch.equal(loaded(probe(), "a"), logits(".", "a"))


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "PackNetTask", **ON_A_BASE},
        {"model": "PackNetTask", "trainer.precision": "64-true", "model.masks": True},
        {"model": "PackNetTask", "model.pack": "old.safetensors", "data.tasks": [{**TASKS[0], "name": "d"}]},
        {
            "model": "VIDStudent",
            "model.teacher": "old.safetensors",
            "model.teacher_task": "a",
            "data.tasks": TASKS[:1],
        },
        {"model": "BNReference", "model.layer": "none", "data.tasks": TASKS[:1]},
        {"model": "IndividualNetworks", "model.overrides": [{"task": "b", "epochs": 1}]},
        {"model": "LwF"},
    ],
    ids=["base", "float64", "added", "student", "batchnorm", "individual", "lwf"],
)
def test_a_checkpoint_loads_without_images_teacher_or_old_pack(settings, digits_run, monkeypatch):
    shutil.copy(digits_run / "pack.safetensors", "old.safetensors")
    run = fit("run", settings)
    Path("old.safetensors").unlink()
    monkeypatch.chdir(run)
    monkeypatch.setattr("packlight.data.datamodule.select_tasks", lambda *_: pytest.fail("it read the data"))
    module = getattr(packlight, settings["model"]).load_from_checkpoint("last.ckpt", allow_import=True).eval()
    for name in module.tasks:
        network = packlight.load_pack(results(".")["tasks"][name]["pack"], allow_import=True).network(name)
        torch.testing.assert_close(module(probe(), name), network(probe()))


def test_a_loaded_student_needs_no_task_name_and_resumes(digits_run):
    teacher = {"model.teacher": digits_run / "pack.safetensors", "model.teacher_task": "a"}
    settings = {"model": "VIDStudent", **teacher, "data.tasks": TASKS[:1]}
    fit("stopped", {**settings, "trainer.max_epochs": 1})
    module = packlight.VIDStudent.load_from_checkpoint("stopped/last.ckpt")
    quiet("stopped").fit(module, digits(TASKS[:1]), ckpt_path="stopped/last.ckpt")
    assert pack_bytes("stopped") == pack_bytes(fit("whole", settings))
    torch.testing.assert_close(module.eval()(probe()), logits("whole", "a"))


def test_a_checkpoint_of_the_first_release_loads_and_keeps_its_plan_from_python():
    fixture = RELEASE.parent / "format-1"
    assert torch.equal(
        PackNetTask.load_from_checkpoint(fixture / "last.ckpt")(probe(), "a"), logits(fixture, "a")
    )
    shutil.copytree(fixture, "old")
    module = PackNetTask(backbone_args={"widths": WIDTHS}, epochs=2, retrain_epochs=1, norm="per_task")
    quiet("old").fit(module, digits(), ckpt_path="old/last.ckpt")
    assert results("old")["finished"]
    assert not module.run_plan.statistics  # Today's default is true.


OTHER = {"name": "c", "source": "digits", "classes": ["7", "5"]}


@torch.no_grad()
def on_other_images(run):
    samples = select_tasks([TaskSpec(**OTHER)], None)[0].splits["test"]
    return pack_of(run).network("c")(images_of(samples, pack_of(run), "c")), torch.tensor([2, 0])[
        samples.labels
    ]


@pytest.mark.parametrize("how", ["fitted", "loaded", "ckpt_path"])
def test_other_data_is_matched_by_the_names_of_tasks_and_classes(how, digits_run, caplog):
    module, checkpoint = PackNetTask(**SMALL), digits_run / "last.ckpt"
    if how == "fitted":
        quiet("run").fit(module, digits())
    elif how == "loaded":
        module = PackNetTask.load_from_checkpoint(checkpoint)
    quiet().test(
        module, TaskData([OTHER], image_size=12), ckpt_path=checkpoint if how == "ckpt_path" else None
    )
    (name, found), (scores, labels) = (
        *results("scores", "results-test.json")["tasks"].items(),
        on_other_images(digits_run),
    )
    assert (name, found["samples"]) == ("c", len(labels))
    assert found["top1"] == pytest.approx(float((scores.argmax(1) == labels).double().mean()))
    assert "Ignoring data.image_size, because the network of task 'c' takes 8." in caplog.text


@pytest.mark.parametrize(
    ("task", "cause"), [({"name": "z"}, "no task 'z'"), ({"classes": ["5", "9"]}, "without the classes '9'")]
)
def test_data_that_the_module_does_not_know_is_refused(task, cause, digits_run):
    with pytest.raises(PacklightError, match=cause):
        quiet().test(PackNetTask.load_from_checkpoint(digits_run / "last.ckpt"), TaskData([OTHER | task]))


def test_predict_takes_task_data_or_plain_images(digits_run):
    checkpoint = digits_run / "last.ckpt"
    module = PackNetTask.load_from_checkpoint(checkpoint)
    batches = quiet().predict(module, TaskData([OTHER], batch_size=16))
    torch.testing.assert_close(torch.cat([batch["c"] for batch in batches]), on_other_images(digits_run)[0])
    expected = [{task: logits(digits_run, task) for task in "abc"}]
    torch.testing.assert_close(quiet().predict(module, DataLoader(probe(), 6)), expected)
    labelled = DataLoader(TensorDataset(probe(), torch.zeros(6)), 6)
    torch.testing.assert_close(
        quiet().predict(PackNetTask(**SMALL), labelled, ckpt_path=checkpoint), expected
    )
    with pytest.raises(PacklightError, match="no network yet"):
        quiet().predict(PackNetTask(), labelled)
    with pytest.raises(PacklightError, match="name one of the tasks 'a', 'b', 'c'"):
        module(probe())


def test_a_report_averages_runs_from_python_only_if_their_data_and_trainer_agree():
    for name, (seed, data, trainer) in {
        "first": (0, {}, {}),
        "second": (1, {}, {}),
        "augment": (0, {"augment": []}, {}),
        "clipped": (0, {}, {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}),
    }.items():
        seed_everything(seed)
        module = packlight.Classifier(backbone_args={"widths": WIDTHS}, epochs=1)
        quiet(f"runs/{name}", **trainer).fit(module, TaskData(TASKS[:1], image_size=8, **data))
    groups = by_label(load_runs("runs")).values()
    assert sorted([run.name for run in group] for group in groups) == [
        ["augment"],
        ["clipped"],
        ["first", "second"],
    ]

"""Runs share a row if, and only if, their files differ in nothing but the seed and incidentals."""

import json
import runpy
import shutil
from functools import reduce
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Trainer, seed_everything
from support import ON_A_BASE, ROOT, TASKS, WIDTHS, cli, fit, results, write_images

import packlight
from packlight.report import tables
from packlight.report.runs import load_run, load_runs

OLD = {f"results/{key}": ... for key in ("plan", "fingerprints", "arguments", "devices", "batch_size")}
RELEASED = ROOT / "tests/fixtures/release-8ff319b"
PRINTS = {"results/fingerprints": {"a": "0a", "b": "0b", "c": "0c"}}
CHANGED = {"results/fingerprints": {"a": "0a", "b": "ff", "c": "0c"}}
FOLDERS = {"config/data/tasks": [{"name": name, "root": name} for name in "abc"], "config/data/root": "/here"}
PYTHON = {"config": ..., **PRINTS, "results/arguments": {"lr": 0.1}, "results/devices": 1}
CHECKPOINT = "lightning.pytorch.callbacks.ModelCheckpoint"


@pytest.fixture
def edited(digits_run):
    """Writes copies of a run as an earlier release left it, with some values set, or removed by `...`."""

    def edited(*changes):
        for seed, change in enumerate(changes):
            files = {"config": yaml.safe_load((digits_run / "config.yaml").read_text())}
            files["results"] = results(digits_run)
            for path, value in {
                **OLD,
                "config/seed_everything": seed,
                "results/seed": seed,
                **change,
            }.items():
                *parents, key = path.split("/")
                holder = reduce(dict.get, parents, files)
                holder.pop(key, None)
                holder.update({} if value is ... else {key: json.loads(json.dumps(value))})
            folder = Path(f"runs/{seed}")
            folder.mkdir(parents=True)
            shutil.copy(digits_run / "metrics.csv", folder)
            names = {"config": "config.yaml", "results": "results.json", "tested": "results-test.json"}
            for name, content in files.items():
                (folder / names[name]).write_text(json.dumps(content))
        return load_runs("runs")

    return edited


def model(**values):
    return {f"config/model/init_args/{key}": value for key, value in values.items()}


def trainer(**values):
    return {f"config/trainer/{key}": value for key, value in values.items()}


@pytest.mark.parametrize(
    ("first", "second", "shown"),
    [
        (FOLDERS, {**FOLDERS, "config/data/root": "/there"}, "data #2"),
        ({**FOLDERS, **PRINTS}, {**FOLDERS, **CHANGED}, "data #2"),
        (PRINTS, {**PRINTS, "config/data/tasks": [{**TASKS[0], "augment": []}, *TASKS[1:]]}, "data #2"),
        ({}, {"results/classes/b": ["4", "3"]}, "data #2"),
        ({}, {"results/tasks/b/samples": 5}, "variant 2"),
        ({}, {"config/data/augment": []}, "augment []"),
        ({}, trainer(devices=2), "devices 2"),
        ({}, trainer(devices=[0, 1], num_nodes=2), "devices 4"),
        ({"results/devices": 1}, {"results/devices": 8}, "devices 8"),
        ({}, trainer(gradient_clip_val=0.5), "gradient_clip_val 0.5"),
        ({}, trainer(limit_val_batches=2), "limit_val_batches 2"),
        (trainer(limit_train_batches=1.0), trainer(limit_train_batches=1), "limit_train_batches 1"),
        ({}, trainer(sync_batchnorm=True), "sync_batchnorm true"),
        ({}, trainer(callbacks=[{"class_path": "mine.Noise"}]), "mine.Noise"),
        (model(label_smoothing=...), model(label_smoothing=0.1), "label_smoothing 0.1"),
        ({}, model(strength=5), "strength 5"),
        (model(root=1), model(root=2), "root 2"),
        (model(batch_size=1), model(batch_size=2), "model.batch_size 2"),
        (model(flavour="1"), model(flavour=1), "flavour 1, variant 2"),
        (model(sizes=[1] * 99), model(sizes=[2] * 99), "sizes #2"),
        ({"results/method": "Mine"}, {"results/method": "Mine", **model(reserve=3)}, "reserve 3"),
        ({"config/model/class_path": "a.Net"}, {"config/model/class_path": "b.Net"}, "b.Net"),
        (model(pack="/a"), model(pack="/b"), "pack /b"),
        (
            {"results/tasks/a/recorded": True},
            {"results/tasks/a/recorded": True, "results/tasks/a/top1": 0},
            "2",
        ),
        ({"config": ...}, {"config": ...}, "run 1"),
        (PYTHON, {**PYTHON, "results/arguments": {"lr": 0.2}}, "lr 0.2"),
        (PYTHON, {**PYTHON, **CHANGED}, "data #2"),
        ({**PYTHON, "results/batch_size": 8}, {**PYTHON, "results/batch_size": 4}, "batch_size 4"),
        (
            {**PYTHON, "results/data_arguments": {"image_size": 8}},
            {**PYTHON, "results/data_arguments": {"image_size": 9}},
            "image_size 9",
        ),
        (
            {**PYTHON, "results/trainer_arguments": {"precision": "32-true"}},
            {**PYTHON, "results/trainer_arguments": {"precision": "16-mixed"}},
            "precision 16-mixed",
        ),
        (PRINTS, PYTHON, "no config"),
    ],
)
def test_unlike_runs_get_rows_of_their_own(first, second, shown, edited):
    runs = edited(first, second)
    assert tables.methods_table(runs)["runs"].tolist() == [1, 1]
    assert shown in runs[1].label
    assert tables.methods_table([load_run(run.folder) for run in runs])["runs"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({**FOLDERS, **PRINTS}, {**FOLDERS, **PRINTS, "config/data/root": "/there"}),
        (FOLDERS, {**FOLDERS, **PRINTS, "results/devices": 1, "results/batch_size": 16}),
        ({}, {"results/arguments": {"epochs": 2, "_instantiator": "x", "overrides": [], "future": None}}),
        ({}, model(label_smoothing=..., prune_steps=..., masks=..., base=...) | {"results/base": ...}),
        ({}, {"config/data/split_seed": ..., "config/data/tasks": TASKS, "config/data/workers": 3}),
        ({}, trainer(precision=32, devices=1, limit_val_batches=1.0, sync_batchnorm=..., max_epochs=99)),
        ({}, trainer(callbacks=[{"class_path": CHECKPOINT, "init_args": {"dirpath": "seed1"}}])),
        (
            model(overrides=[{"task": "a", "lr": 1, "phase": None}]),
            model(overrides=[{"lr": 1.0, "task": "a"}]),
        ),
        (PYTHON, {**PYTHON, "results/arguments": {"lr": 0.1, "clip_norm": 1}}),
    ],
)
def test_like_runs_share_a_row(first, second, edited):
    assert tables.methods_table(edited(first, second))["runs"].to_dict() == {"PackNetTask": 2}


def test_an_old_run_joins_neither_of_two_versions_of_its_images(edited):
    runs = edited(FOLDERS, {**FOLDERS, **PRINTS}, {**FOLDERS, **CHANGED})
    assert tables.methods_table(runs)["runs"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(("samples", "is_shown"), [(9, True), (8, False)])
def test_scores_on_other_test_images_are_not_averaged(samples, is_shown, edited):
    tested = {"format_version": 2, "mean_top1": 0.5, "epochs_done": 9}
    runs = edited(*({"tested": {**tested, "tasks": {"a": {"samples": count}}}} for count in (9, samples)))
    assert (tables.methods_table(runs)["test_top1"] == 0.5).tolist() == [is_shown]


def test_a_study_is_drawn_only_if_its_means_are_of_like_runs(edited, caplog):
    def ratios(*values):
        pruned = {f"results/tasks/{name}/prune_ratio": one for name, one in zip("abc", values, strict=True)}
        slow_to_draw = ["results/accuracy_matrix", *(f"results/tasks/{name}/after_pruning" for name in "abc")]
        return {**pruned, **model(prune_ratio=values), **PRINTS, **dict.fromkeys(slow_to_draw, ...)}

    runs = edited(
        ratios(0.5, 0.5, 0.5), ratios(0.9, 0.9, 0.9), ratios(0.9, 0.5, 0.5), ratios(0, 0, 0) | CHANGED
    )
    for other, is_drawn in ((1, True), (2, False), (3, False)):
        assert cli("report", "runs/0", f"runs/{other}") == 0
        assert ("Pruning ratio" in Path("report.html").read_text("utf-8")) == is_drawn
    tables.ratio_table(runs)
    assert "differ in more than prune_ratio" in caplog.text


def test_real_runs_on_other_images_or_from_python_are_told_apart():
    for seed in (0, 1):
        write_images(f"images{seed}/t", seed=seed)
        tasks = {"data.tasks": [{"name": "t", "root": "t"}], "data.root": f"images{seed}"}
        fit(f"runs/command{seed}", {**tasks, "model.epochs": 1, "model.retrain_epochs": 0})
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    for name, lr, limit in (("a", 0.1, None), ("b", 0.01, None), ("c", 0.1, 1)):
        seed_everything(0, verbose=False)
        module = packlight.Classifier(backbone_args={"widths": WIDTHS}, epochs=1, lr=lr)
        own = {"default_root_dir": f"runs/{name}", "limit_train_batches": limit, "max_epochs": -1}
        data = packlight.TaskData(TASKS[:1], image_size=8, batch_size=16)
        Trainer(accelerator="cpu", **own, **quiet).fit(module, datamodule=data)
    assert tables.methods_table(load_runs("runs"))["runs"].tolist() == [1] * 5


def test_a_run_that_was_resumed_at_another_rate_stands_apart(digits_run):
    fit("mended", {"model.lr": 0.5, "trainer.max_epochs": 1})
    assert cli("fit", "--ckpt_path", "mended/last.ckpt", "--model.lr", "null") == 0
    assert labels(digits_run, "mended") == ["PackNetTask, variant 1", "PackNetTask, variant 2"]


def labels(*folders):
    return [run.label for run in load_runs(*folders or ["runs"])]


def test_a_rate_that_once_chose_sgd_is_not_averaged_with_adamw():
    asked = {**ON_A_BASE, "data.tasks": TASKS[:1], "model.lr": 1e-3}
    fit("runs/adamw", asked)
    old = Path(shutil.copytree(fit("runs/sgd", {**asked, "model.optimizer": "SGD"}), "runs/old"))
    # 8ff319b trained with SGD although no optimiser was named, and stored no plan.
    config, stored = yaml.safe_load((old / "config.yaml").read_text()), results(old)
    config["model"]["init_args"]["optimizer"] = stored["arguments"]["optimizer"] = None
    del stored["plan"]
    (old / "config.yaml").write_text(json.dumps(config))
    (old / "results.json").write_text(json.dumps(stored))
    assert labels() == [f"PackNetTask, optimizer {name}" for name in ("AdamW", "SGD", "SGD")]


@pytest.mark.parametrize(
    ("name", "old_label"),
    [
        ("baseline", None),
        ("overrides", None),
        ("student", "VIDStudent, label_smoothing 0.0, earlier release"),
        ("own-images-lr-alone", "PackNetTask, data #2, earlier release"),
    ],
)
def test_a_run_of_8ff319b_shares_a_row_only_with_one_that_did_the_same(name, old_label):
    old = shutil.copytree(RELEASED / name, Path("runs/old"))
    config = torch.load(old / "stopped.ckpt")["packlight"]["config"]
    asked = runpy.run_path(str(RELEASED / "make.py"))["RUNS"][name]
    if name == "own-images-lr-alone":  # With its optimiser, so that only the hold-out is another.
        asked |= {"model.optimizer": "SGD"}
        for seed, task in enumerate("ab"):
            write_images(f"images/{task}", count=10, seed=seed)
    (old / "config.yaml").write_text(json.dumps(config))
    fit("runs/new", {**asked, "seed_everything": 1})
    new_label, found = labels()
    assert found == (old_label or new_label)
    assert (found == new_label) == (old_label is None)


def test_own_images_of_an_earlier_release_stand_apart_although_their_files_are_the_same():
    for split in ("train", "val"):
        write_images(f"images/{split}", seed=len(split))
    new = fit("runs/new", {"data.tasks": [{"name": "t", "root": "images"}], "model.retrain_epochs": 0})
    old = Path(shutil.copytree(new, "runs/old"))
    (old / "results.json").write_text(json.dumps({k: v for k, v in results(new).items() if k != "plan"}))
    assert labels() == ["PackNetTask", "PackNetTask, earlier release"]


def test_a_default_that_is_spelled_out_changes_no_row():
    asked = {**ON_A_BASE, "data.tasks": TASKS[:1]}
    fit("runs/a", {**asked, "model.lr": 1e-3, "model.optimizer": "AdamW", "seed_everything": 1})
    fit("runs/b", asked)
    fit("runs/c", {**asked, "model.lr": 0.01})
    assert labels() == ["PackNetTask", "PackNetTask", "PackNetTask, lr 0.01"]


def test_a_label_leaves_out_what_follows_from_the_backbone(digits_run):
    assert labels(digits_run, fit("base", ON_A_BASE)) == [
        "PackNetTask, retrain_epochs 1, backbone convnet",
        "PackNetTask, backbone support.published_net",
    ]

import csv
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from sklearn.metrics import top_k_accuracy_score
from support import TASKS, WIDTHS, cli, fit, images_of, pack_of, results, write_images

import packlight
from packlight.data.tasks import TaskSpec, select_tasks


@torch.no_grad()
def scored_by_sklearn(run, spec, k):
    pack, samples = pack_of(run), select_tasks([TaskSpec(**spec)], None)[0].splits["val"]
    scores = pack.network(spec["name"])(images_of(samples, pack, spec["name"]))
    return top_k_accuracy_score(samples.labels, scores, k=k), len(samples)


def test_accuracies_are_those_of_the_pack():
    specs = [{"name": "ten", "source": "digits", "per_class": 10}, TASKS[0]]
    run = fit("run", {"data.tasks": specs, "model.norm": "per_task"})
    tasks = results(run)["tasks"]
    for spec in specs:
        assert (tasks[spec["name"]]["top1"], tasks[spec["name"]]["samples"]) == scored_by_sklearn(
            run, spec, 1
        )
    assert tasks["ten"]["top5"] == scored_by_sklearn(run, specs[0], 5)[0]
    assert tasks["a"]["top5"] is None
    assert results(run)["mean_top1"] == pytest.approx((tasks["ten"]["top1"] + tasks["a"]["top1"]) / 2)


def test_a_sequence_reports_its_matrix_and_equal_shares(digits_run):
    found = results(digits_run)
    top1 = {name: task["top1"] for name, task in found["tasks"].items()}
    assert found["accuracy_matrix"] == {after: {t: top1[t] for t in "abc" if t <= after} for after in "abc"}
    assert found["backward_transfer"] == 0
    total = 9 * (3 * 8 + 8 * 12 + 12 * 16)
    assert found["weights"] == {"total": total, "free": total // 4}
    for task in found["tasks"].values():
        assert task["weights_owned"] == total // 4
        assert task["after_retraining"] == task["top1"]
        assert task["evaluated_on"] == "held-out training images"


def test_accuracy_around_pruning_is_measured_at_the_right_moments():
    settings = {"data.tasks": TASKS[:1], "model.epochs": 12, "model.prune_ratio": 0.97}
    task = results(
        fit("run", {**settings, "trainer.check_val_every_n_epoch": 1, "model.recalibrate": False})
    )["tasks"]["a"]
    rows = list(csv.DictReader(Path("run/metrics.csv").read_text().splitlines()))
    assert task["before_pruning"] == float(rows[11]["val_top1"]) > 0.8
    assert task["after_pruning"] < 0.7
    assert task["after_retraining"] == float(rows[12]["val_top1"])


def test_statistics_are_recalibrated_if_no_retraining_follows():
    settings = {
        "data.tasks": TASKS[:1],
        "model.epochs": 12,
        "model.retrain_epochs": 0,
        "model.prune_ratio": 0.7,
    }
    stale = results(fit("stale", {**settings, "model.recalibrate": False}))["tasks"]["a"]
    fresh = results(fit("fresh", settings))["tasks"]["a"]
    assert fresh["before_pruning"] == stale["before_pruning"]
    assert fresh["top1"] > stale["top1"] + 0.1


def test_a_task_with_few_images_is_not_sealed_with_stale_statistics():
    write_images("images", "xyz")
    few = {"data.tasks": [{"name": "t", "root": "images"}], "model.epochs": 4}
    pack = pack_of(fit("run", few))
    samples = select_tasks([TaskSpec("t", root="images")], None)[0].splits["train"]
    network = pack.network("t")
    variance, mean = torch.var_mean(
        network.backbone.block1.conv(network.standardise(images_of(samples, pack, "t"))), (0, 2, 3)
    )
    norm = network.backbone.block1.norm
    torch.testing.assert_close((norm.running_mean, norm.running_var), (mean, variance))


def test_one_ratio_prunes_every_task_and_zero_prunes_none():
    halves = results(fit("halves", {"model.prune_ratio": 0.5}))
    assert [task["weights_owned"] for task in halves["tasks"].values()] == [1404, 702, 351]
    assert results(fit("full", {"model.prune_ratio": [0.5, 0.5, 0]}))["weights"]["free"] == 0


def test_rates_and_schedules_by_task_and_phase():
    overrides = [
        {"task": "b", "phase": "retrain", "lr": 0.007, "epochs": 2},
        {"task": "c", "optimizer": "Adam"},
    ]
    fit("run", {"model.lr": [0.04, 0.02, 0.5], "model.schedule": "constant", "model.overrides": overrides})
    rows = csv.DictReader(Path("run/metrics.csv").read_text().splitlines())
    assert [(row["task"], row["phase"], float(row["lr"])) for row in rows] == [
        *[("a", "train", 0.04)] * 2,
        ("a", "retrain", 0.02),
        *[("b", "train", 0.02)] * 2,
        *[("b", "retrain", 0.007)] * 2,
        *[("c", "train", 0.001)] * 2,
        ("c", "retrain", 0.0005),
    ]


@pytest.mark.parametrize("command", ["validate", "test"])
def test_scoring_a_moved_run_needs_only_its_checkpoint(command, digits_run, capsys):
    shutil.copytree(digits_run, "moved")
    assert cli(command, "--ckpt_path", "moved/last.ckpt") == 0
    assert "mean top-1" in capsys.readouterr().out
    scored, trained = results("moved", f"results-{command}.json"), results(digits_run)
    assert [task["top1"] for task in scored["tasks"].values()] == [
        t["top1"] for t in trained["tasks"].values()
    ]
    assert results("moved") == trained


def test_names_stay_text_in_the_csv():
    fit("run", {"data.tasks": [{**TASKS[0], "name": '=1+1,"x"'}]})
    assert next(csv.DictReader(Path("run/metrics.csv").read_text().splitlines()))["task"] == '\'=1+1,"x"'


def test_a_plain_trainer_runs_the_module():
    module = packlight.PackNetTask(backbone_args={"widths": WIDTHS}, epochs=1, retrain_epochs=1)
    data = packlight.TaskData(TASKS, image_size=8)
    trainer = Trainer(default_root_dir="run", max_epochs=-1, logger=False, enable_checkpointing=False)
    trainer.fit(module, data)
    assert trainer.test(module, data)[0]["test_top1"] == pytest.approx(results("run")["mean_top1"])

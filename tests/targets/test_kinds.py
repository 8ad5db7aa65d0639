"""The whole life of a pack that has a task of each target."""

import csv
import io
import json
import random
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from kinds import SPOTS, TARGETS, entries, on_stages, train
from PIL import Image
from running_server import post, serving, wait_for
from sklearn import metrics
from support import (
    ON_A_BASE,
    TRUSTED_CKPT,
    TWO_RANKS,
    cli,
    fit,
    fit_args,
    format_without_familiar,
    logits,
    pack_bytes,
    pack_of,
    probe,
    refusal,
    results,
)

from packlight import load_pack
from packlight.metrics.intervals import resampled_comparison, resampled_interval
from packlight.metrics.ranking import area_under_roc, average_precision
from packlight.report.flat_tables import flat_tables

LEARNING = ["spots", "level"]


def printed(capsys, *args):
    capsys.readouterr()
    assert cli(*args) == 0
    return capsys.readouterr().out


def validation(world, task):
    rows = csv.reader((world.root / task / "labels.csv").read_text().splitlines())
    return zip(
        *((world.root / task / path, label) for path, label, split in rows if split == "val"), strict=True
    )


@pytest.fixture
def photos(world):
    paths = ["warm/val/red/0.png", "spots/images/2.png", "level/images/2.png", "parts/test/good/0.png"]
    return [world.root / path for path in paths]


@pytest.mark.parametrize("seed", range(3))
def test_weighted_scores_are_those_of_scikit_learn(seed):
    chance = np.random.default_rng(seed)
    scores, truth, weights = (
        chance.integers(8, size=50) / 8,
        chance.integers(2, size=50),
        chance.integers(3, size=50),
    )
    for ours, theirs in (
        (average_precision, metrics.average_precision_score),
        (area_under_roc, metrics.roc_auc_score),
    ):
        assert ours(scores, truth)(weights) == pytest.approx(theirs(truth, scores, sample_weight=weights))


def test_a_bootstrap_is_as_wide_as_the_groups_and_not_the_images_allow():
    values = np.random.default_rng(0).normal(size=100).repeat(4)

    def mean(weights):
        return values @ weights / weights.sum()

    low, high = resampled_interval(mean, np.arange(400) // 4)
    assert high - low == pytest.approx(2 * 1.96 * values.std() / 10, rel=0.15)
    assert resampled_comparison(mean, mean, np.arange(400)) == (0, [0, 0], 1)
    assert resampled_comparison(lambda weights: mean(weights) + 1, mean, np.arange(400)).p_value < 0.01


def test_labels_are_scored_as_scikit_learn_scores_the_answers(world, run):
    paths, labels = validation(world, "spots")
    lines, names, found = pack_of(run).predict(paths, "spots"), sorted(SPOTS), results(run)["tasks"]["spots"]
    truth = [[name in own.split(";") for name in names] for own in labels]
    scores = [[line["scores"][name] for name in names] for line in lines]
    given = [[name in line["labels"] for name in names] for line in lines]
    assert found["score"] == found["map"] == pytest.approx(metrics.average_precision_score(truth, scores))
    expected = metrics.precision_recall_fscore_support(truth, given)[:3]
    np.testing.assert_allclose(
        [[found["per_class"][n][key] for n in names] for key in ("precision", "recall", "f1")], expected
    )
    assert found["f1"] > 0.9
    assert any(not line["labels"] for line in lines)
    assert all(
        "red" in line["labels"] for line in pack_of(run).predict(paths, "spots", thresholds={"red": 1e-12})
    )


def test_a_number_comes_in_its_own_unit_with_an_interval(world, run):
    paths, labels = validation(world, "level")
    lines, true, found = (
        pack_of(run).predict(paths, "level"),
        np.array(labels, float),
        results(run)["tasks"]["level"],
    )
    values, low, high = (np.array([line[key] for line in lines]) for key in ("value", "low", "high"))
    assert found["score"] == pytest.approx(metrics.mean_absolute_error(true, values), rel=1e-3)
    assert found["r2"] == pytest.approx(metrics.r2_score(true, values), rel=1e-3)
    assert found["coverage"] == ((low <= true) & (true <= high)).mean() > 0.6  # 15 images set the margin.
    assert found["mae"] < 20 and (high - low).max() < 120


def test_good_images_alone_tell_a_defect_and_where_it_is(world, run):
    pack, found = pack_of(run), results(run)["tasks"]["parts"]
    assert (found["auroc"], found["found"]) == (1, 1) and found["false_alarms"] <= 0.15
    assert not list(pack.task("parts").adapters())
    assert pack.evaluate(world.root / "parts", "parts")["pixel_auroc"] > 0.95
    hole = world.root / "parts/test/hole/0.png"
    assert [
        pack.predict([hole], "parts", thresholds=own)[0]["anomalous"] for own in ({}, {"anomalous": 1e-9})
    ] == [True] * 2


def test_only_a_pack_with_such_a_task_has_the_new_format(run):
    assert [format_without_familiar(pack_of(run).only(name)) for name in TARGETS] == [6, 7, 7, 7]


def test_one_batch_finds_every_task_and_gives_its_own_answer(run, photos):
    pack = pack_of(run)
    for line, name, photo in zip(pack.predict(photos), TARGETS, photos, strict=True):
        (alone,) = pack.only(name).predict([photo])
        assert line.keys() == alone.keys() and line["task"] == name
        for key in line.keys() & {"value", "scores", "anomalous", "labels", "label", "known"}:
            assert line[key] == (
                alone[key] if key in ("labels", "label") else pytest.approx(alone[key], rel=1e-2)
            )
    assert [
        line["known"] for line in pack.predict([photos[1], photos[2], photos[1]], ["level", "spots", "parts"])
    ] == [False] * 3
    assert all(results(run)["tasks"][name]["found_without_task"] > 0.7 for name in [*TARGETS][1:])


@pytest.mark.parametrize("name", [*TARGETS][1:])
def test_evaluate_review_calibrate_and_pick(name, world, run, pack, capsys):
    where, recorded = (pack, "--task", name, world.root / name), results(run)["tasks"][name]
    found = json.loads(printed(capsys, "evaluate", *where, "--json", "--against", pack))
    assert found["metric"] == recorded["metric"] and (found["difference"], found["p_value"]) == (0, 1)
    assert [found["score"], *found["interval"]] == pytest.approx(
        [recorded["score"], *recorded["interval"]], rel=1e-3
    )
    assert "(95%: " in printed(capsys, "evaluate", *where, "--html", "page.html")
    assert ("Predicted against true" in Path("page.html").read_text()) == (name == "level")
    assert json.loads(printed(capsys, "review", *where, "--json", "--html", "review.html"))["samples"] >= 60
    assert cli("calibrate", *where, "--out", "again") == 0
    assert torch.equal(load_pack("again").network(name)(probe(16)), logits(run, name, 16))
    assert len(printed(capsys, "predict", *where, "--pick", 3, "--heat-maps", "maps").splitlines()) == 3
    assert len([*Path("maps").iterdir()]) == 3


@pytest.mark.parametrize(
    ("name", "wrong"), [("spots", "red;green;light blue"), ("level", "9000"), ("parts", None)]
)
def test_review_puts_a_planted_mistake_first(name, wrong, world, run):
    shutil.copytree(world.root / name, "copy")
    if wrong:
        rows = [*csv.reader(Path("copy/labels.csv").read_text().splitlines())]
        planted = next(row for row in rows[1:] if row[2] == "train" and (name == "level" or not row[1]))
        planted[1] = wrong
        csv.writer(text := io.StringIO()).writerows(rows)
        Path("copy/labels.csv").write_text(text.getvalue())
    else:
        planted = [shutil.move("copy/test/hole/0.png", "copy/train/good/planted.png")]
    assert pack_of(run).review("copy", name)["suspects"][0]["path"].endswith(planted[0])


def test_a_table_has_the_columns_of_every_target(pack, photos, capsys):
    rows = [*csv.DictReader(printed(capsys, "predict", pack, *photos, "--csv").splitlines())]
    keys = ["label", "score of red", "value", "anomalous"]
    assert [[bool(row[key]) for key in keys] for row in rows] == np.eye(4, dtype=bool).tolist()


@pytest.mark.parametrize("name", [*TARGETS][1:])
def test_a_standalone_file_answers_as_predict_does(name, run, photos):
    pack, photo = pack_of(run), photos[[*TARGETS].index(name)]
    pack.export(name, "whole.onnx", standalone=True)
    scores, distance = onnxruntime.InferenceSession("whole.onnx").run(
        None, {"image": np.asarray(Image.open(photo))}
    )
    (line,) = pack.predict([photo], name)
    expected = (
        [*line["scores"].values()] if name == "spots" else [line["value" if name == "level" else "score"]]
    )
    assert [*scores, distance] == pytest.approx([*expected, line["distance"]], rel=1e-2)
    pack.export(name, "plain.onnx")
    session = onnxruntime.InferenceSession("plain.onnx")
    assert session.get_modelmeta().custom_metadata_map["target"] == TARGETS[name]
    np.testing.assert_allclose(
        session.run(None, {"images": probe(16).numpy()})[0], logits(run, name, 16), 1e-3, 1e-3
    )


def test_reports_give_each_task_its_own_score(run, pack, capsys):
    for kind in ("html", "csv", "tex"):
        assert cli("report", run, "--out", f"report.{kind}") == 0
    assert all(
        word in Path("report.html").read_text() for word in ("mAP ", "MAE ", "AUROC ", "Predicted against")
    )
    (row,), tasks = csv.DictReader(Path("report.csv").read_text().splitlines()), results(run)["tasks"]
    assert float(row["mae of level"]) == pytest.approx(tasks["level"]["score"])
    assert (
        results(run)["mean_top1"] == tasks["warm"]["top1"] and "level (MAE)" in Path("report.tex").read_text()
    )
    assert "level: MAE" in printed(capsys, "inspect", pack)
    assert flat_tables(results(run))["scores"][1] == [
        [n, tasks[n]["metric"], tasks[n]["score"]] for n in [*TARGETS][1:]
    ]


def test_the_server_and_its_page_word_every_answer(browser, pack, photos, tmp_path):
    with serving(pack, tmp_path, "--known-rate", 0.999) as server, server.client() as client:
        lines = [post(client, photo.read_bytes()).json() for photo in photos]
        assert f'mean_score{{task="level"}} {lines[2]["value"]}' in client.get("/metrics").text
        browser.get(server.url)
        browser.find_element("id", "heat").click()
        browser.find_element("id", "photos").send_keys("\n".join(map(str, photos)))
        script = "return [...document.querySelectorAll('article h2')].map((one) => one.textContent)"
        wait_for(lambda: len(found := browser.execute_script(script)) == 4 and "…" not in found)
        label, labels, number, verdict = browser.execute_script(script)
    assert (label, labels, verdict) == ("red", ", ".join(lines[1]["labels"]) or "No label", "Normal")
    assert number.startswith(f"{lines[2]['value']:,.0f} (90%: ")


@pytest.mark.parametrize("seed", range(3))
def test_random_edits_of_mixed_kinds_change_no_other_task(seed, run, pack):
    chance, whole = random.Random(seed), {name: logits(run, name, 16) for name in TARGETS}
    held = dict(whole)
    shutil.copy(pack, "pack")
    for step in range(8):
        name, edit = chance.choice([*held]), chance.choice(["remove", "rename", "merge"])
        if edit == "remove" and len(held) > 1:
            assert cli("remove", "pack", "--task", name, "--out", "pack") == 0
            del held[name]
        elif edit == "rename":
            assert cli("rename", "pack", "--task", name, "--to", step, "--out", "pack") == 0
            held = {str(step) if old == name else old: own for old, own in held.items()}
        else:
            name = chance.choice([*whole])
            assert cli("extract", pack, "--task", name, "--without-base", "--out", "aside") == 0
            assert cli("merge", "pack", "aside", "--replace", "--out", "pack") == 0
            held[name] = whole[name]
        edited = load_pack("pack")
        assert edited.tasks == [*held]
        assert all(torch.equal(edited.network(name)(probe(16)), own) for name, own in held.items())


def test_an_update_is_compared_with_the_old_task_and_changes_no_other(world, run, pack, capsys):
    names = ["parts", "level"]
    settings = {"model.pack": pack, "model.update": names, "model.backbone": ..., "model.backbone_args": ...}
    tasks = results(train("updated", world, names, **settings, **{"model.epochs": 1}))["tasks"]
    for name in names:
        before = results(run)["tasks"][name]["score"]
        assert tasks[name]["before_update"] == pytest.approx(before, rel=1e-4)
        assert tasks[name]["against_old"]["difference"] == pytest.approx(
            tasks[name]["score"] - before, abs=1e-2
        )
    assert " in MAE (95%" in capsys.readouterr().out
    assert all(torch.equal(logits("updated", name, 16), logits(run, name, 16)) for name in ("warm", "spots"))


def test_a_run_stopped_after_every_epoch_or_cut_into_jobs_gives_the_same_pack(world, run, launched):
    train("stopped", world, **{"trainer.max_epochs": 1})
    for epochs in range(2, 8):
        assert cli("fit", *TRUSTED_CKPT, "stopped/last.ckpt", "--trainer.max_epochs", epochs) == 0
    assert pack_bytes("stopped") == pack_bytes(run)
    assert cli("test", *TRUSTED_CKPT, "stopped/last.ckpt") == 0
    tested = results("stopped", "results-test.json")["tasks"]
    assert [tested["level"]["coverage"], tested["spots"]["f1"]] == [
        results(run)["tasks"][n][k] for n, k in (("level", "coverage"), ("spots", "f1"))
    ]
    train("jobs", world, jobs=2)
    assert [task.seal for task in pack_of("jobs").contents.tasks] == [
        task.seal for task in pack_of(run).contents.tasks
    ]


def test_two_ranks_count_every_image_once(world, run):
    tasks = results(train("ranks", world, ["parts", *LEARNING], **TWO_RANKS))["tasks"]
    for name, task in tasks.items():
        found = pack_of("ranks").evaluate(world.root / name, name)
        assert (task["samples"], task["score"]) == (found["samples"], pytest.approx(found["score"], rel=1e-3))


def test_shared_out_and_taught(world, pack):
    teachers = [{"teacher": str(pack)}, {"task": "level", "teacher": "self", "mix": "mixup"}]
    settings = {
        "data.tasks": entries(world.root, LEARNING),
        "data.image_size": 16,
        "model.teachers": teachers,
    }
    found = results(
        fit("shared", settings | {"model.epochs": 12, "model.retrain_epochs": 6, "model.patience": 9})
    )
    assert found["tasks"]["spots"]["map"] > 0.8 and found["tasks"]["level"]["r2"] > 0.5
    assert found["tasks"]["level"]["weights_owned"] and [*found["teachers"]] == LEARNING
    assert cli("report", "shared") == 0


@pytest.mark.parametrize("method", ["Classifier", "IndividualNetworks", "FineTune"])
def test_other_methods_store_what_the_target_found(method, world):
    names = ["level"] if method == "Classifier" else ["level", "spots"]
    fit("run", {"model": method, "data.tasks": entries(world.root, names)})
    recorded = results("run")["tasks"]["level"]
    found = load_pack(Path("run", recorded["pack"])).evaluate(world.root / "level", "level")
    assert (found["mae"], found["coverage"]) == pytest.approx(
        (recorded["mae"], recorded["coverage"]), rel=1e-3
    )


def test_a_convolutional_base_and_the_short_command(world):
    args = fit_args("run", {**ON_A_BASE, "data.tasks": ..., "data.image_size": [16, 16], "model.epochs": ...})
    assert cli(*args, world.root / "parts/train/good", "--target", "normal") == 0
    assert pack_of("run").evaluate(world.root / "parts/test")["auroc"] > 0.95
    assert (
        pack_of("run").evaluate(world.root / "parts/train/good")["samples"]
        == results("run")["tasks"]["good"]["samples"]
    )


def test_what_cannot_work_is_refused_with_its_reason(world, pack, capsys):
    def fitting(names, **settings):
        return fit_args("refused", {"data.tasks": entries(world.root, names), **settings})

    staged, level = on_stages(world.backbone), (pack, "--task", "level")
    for args, cause in (
        (fitting(["parts"]), "needs PackNetTask on a base"),
        (fitting(["parts"], **staged, **{"model.teachers": [{"teacher": str(pack)}]}), "no teacher can"),
        (
            fitting(["spots"], **{"model.teachers": [{"teacher": str(pack), "losses": {"kd": 1}}]}),
            "compare classes",
        ),
        (fitting(LEARNING, model="LwF"), "softmax over classes"),
        (fitting(LEARNING, model="JointTraining"), "mixes classes"),
        (("evaluate", pack, world.root / "level"), "no score in common"),
        (("evaluate", *level, world.root / "warm"), "is none"),
        (("add-class", *level, world.root / "warm", "--out", "x"), "only a class can be added"),
        (("predict", *level, world.root / "warm", "--threshold", "value=0.5"), "no class is called"),
        (("export", *level, "--out", "x.onnx", "--int8", world.root / "level"), "the class that wins"),
        (("export", pack, "--task", "parts", "--out", "x.safetensors"), "Export to .onnx"),
    ):
        assert cause in refusal(capsys, *args)

"""Predicting without a task's name, and all else that a task's statistics are for."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from colours import COLOURS, paint, paint_tasks, train
from PIL import Image
from support import ROOT, cli, fit, logits, pack_of, probe, refusal, results
from torch import nn
from torchvision.transforms.functional import to_tensor

import packlight
from packlight.inference.routing import CANDIDATES
from packlight.report.flat_tables import flat_tables


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return paint_tasks(tmp_path_factory.mktemp("images"), 20)


@pytest.fixture(scope="module")
def run(images):
    return train(images / "run", images)


@pytest.fixture
def pack(run):
    return run / "pack.safetensors"


@pytest.fixture
def printed(capsys):
    def lines(*args):
        capsys.readouterr()
        assert cli(*args, "--allow-import") == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return lines


def share(lines, key):
    return np.mean([line[key] for line in lines])


@pytest.mark.parametrize("on_a_base", [True, False])
def test_the_task_is_found_even_where_class_names_are_shared(on_a_base, images, run, printed):
    if not on_a_base:
        tasks = [{"name": task, "root": str(images / task)} for task in COLOURS]
        run = fit("run", {"data.tasks": tasks, "model.norm": "per_task", "model.epochs": 8})
    for task, name in [("warm", "red"), ("warm", "other"), ("cool", "other"), ("twin", "grey")]:
        lines = printed("predict", run / "pack.safetensors", images / task / "val" / name, "--top-k", 99)
        assert {(line["task"], line["label"]) for line in lines} == {(task, name)}
        assert lines[0]["top_k"][0] == {key: lines[0][key] for key in ("label", "score", "task")}
        assert share(lines[0]["top_k"], "score") * len(lines[0]["top_k"]) == pytest.approx(1)


@pytest.mark.parametrize("named", [[], ["--task", "warm"]])
def test_strangers_are_not_known_and_a_flag_sets_the_rate(named, images, pack, printed):
    strangers = paint("strangers", {"violet": (220, 20, 220), "black": (5, 5, 5)}, 10)
    assert share(printed("predict", pack, strangers, *named), "known") == 0
    own = ["predict", pack, images / "warm/val", *named]
    assert share(printed(*own), "known") >= 0.85
    assert 0.05 < share(printed(*own, "--known-rate", 0.3), "known") < 0.6


def test_a_named_task_keeps_its_logits_and_its_scores_have_the_temperature(images, run, pack, printed):
    plain = train("plain", images, **{"model.statistics": False})
    assert all(torch.equal(logits(run, task), logits(plain, task)) for task in COLOURS)
    file = images / "cool/val/teal/0.png"
    raw = pack_of(run).network("cool")(to_tensor(Image.open(file))[None])[0]
    temperature = pack_of(run).task("cool").parts["statistics"]["temperature"].item()
    assert abs(temperature - 1) > 0.05
    for folder, divisor, known in [(run, temperature, (True, False)), (plain, 1, (None,))]:
        (line,) = printed("predict", folder / "pack.safetensors", file, "--task", "cool")
        scores = [entry["score"] for entry in line["top_k"]]
        assert scores == pytest.approx(sorted((raw / divisor).softmax(0).tolist(), reverse=True), abs=1e-5)
        assert (line["task"], line["known"] in known) == ("cool", True)


def test_statistics_ignore_the_validation_images(images, run):
    shutil.copytree(images / "warm/train", "images/warm/train")
    paint("images/warm/val", {"red": (0, 0, 250)}, 3)
    assert pack_of(train("run", Path("images"), ["warm"])).task("warm").seal == pack_of(run).task("warm").seal


def test_the_limit_of_known_is_that_of_the_held_out_images():
    paint("images/warm", COLOURS["warm"], 100)
    pack = pack_of(train("run", Path("images"), ["warm"], **{"data.holdout": 0.5}))
    (task,) = packlight.TaskData([{"name": "warm", "root": "images/warm"}], holdout=0.5).select()
    files = task.splits["val"].items.tolist()
    assert len(pack.task("warm").parts["familiar"]["distances"]) == len(files) != 100
    for rate in (0.3, 0.9):
        assert share(pack.predict(files, known_rate=rate), "known") == pytest.approx(rate, abs=0.07)


def test_answers_survive_merging_in_any_order_and_removing(images, run):
    whole, files = pack_of(run), sorted(images.glob("*/val/*/1*.png"))
    parts = [whole.only(task) for task in COLOURS]
    expected = whole.predictor().predict(files)
    assert packlight.merge(parts[::-1]).predictor().predict(files) == expected
    two = pack_of(train("two", images, ["cool", "warm"]))
    assert whole.without("twin").predictor().predict(files) == two.predictor().predict(files) != expected


@pytest.mark.parametrize(
    ("copies", "task", "passes"), [(12, "copy 3", 1), (1, None, 2), (12, None, 1 + CANDIDATES)]
)
def test_a_named_answer_takes_one_pass_and_only_doubt_adds_to_two(copies, task, passes, images, run):
    whole, seen = pack_of(run), []
    alike = [whole.only("warm").renamed("warm", f"copy {number}") for number in range(copies)]
    predictor = packlight.merge([*alike, whole.only("cool")]).predictor()
    files = sorted(images.glob("warm/val/red/*"))
    assert predictor.predict(files[:1], task)[0]["known"] is not None

    def count(layer, inputs):
        if isinstance(layer, nn.Conv2d) and layer.in_channels == 3:
            seen.append(len(inputs[0]))

    with nn.modules.module.register_module_forward_pre_hook(count):
        predictor.predict(files, task)
    assert sum(seen) == 20 * passes


def test_tasks_with_other_image_sizes_are_found(images, pack, printed):
    paint("more/dark/train", {"brown": (90, 50, 10), "plum": (80, 10, 90)}, 12)
    added = {"model.pack": pack, "model.allow_import": True, "data.image_size": 12}
    larger = train("larger", Path("more"), ["dark"], **added) / "pack.safetensors"
    lines = printed("predict", larger, "more/dark/train/plum/0.png", images / "warm/val/red/0.png")
    assert [(line["task"], line["label"]) for line in lines] == [("dark", "plum"), ("warm", "red")]


def test_python_takes_paths_bytes_and_images_with_any_mix_of_tasks(images, run, pack, printed):
    file, predictor = images / "warm/val/red/0.png", pack_of(run).predictor()
    (line,) = printed("predict", pack, file)
    del line["path"]
    for image in (file, str(file), file.read_bytes(), Image.open(file).convert("RGBA")):
        assert predictor.predict([image]) == [line]
    assert [one["task"] for one in predictor.predict([file] * 3, ["cool", None, "twin"])] == [
        "cool",
        "warm",
        "twin",
    ]
    assert predictor.predict([]) == []
    for arguments, cause in [
        (([b"text"],), "cannot read the given bytes"),
        ((file,), "a list of images"),
        (([3],), "not int"),
        (([file], "hot"), "no task 'hot'"),
        (([file], ["warm", "warm"]), "one for each of the 1"),
    ]:
        with pytest.raises(packlight.PacklightError, match=cause):
            predictor.predict(*arguments)


def test_results_evaluate_and_reports_show_which_tasks_are_mistaken(images, run, pack, printed):
    found = results(run)
    for task in COLOURS:
        lines, own = printed("predict", pack, images / task / "val"), found["tasks"][task]
        right = [(one["task"], one["label"]) == (task, Path(one["path"]).parent.name) for one in lines]
        assert own["top1_without_task"] == pytest.approx(np.mean(right))
        assert sum(own["mistaken_for"].values()) == sum(line["task"] != task for line in lines)
    assert found["mean_top1_without_task"] < found["mean_top1"]
    assert "top1_without_task" not in pack_of(run).task("cool").results
    taken = found["tasks"]["cool"]["mistaken_for"]["twin"]
    assert ["cool", "twin", taken, taken / 60] in flat_tables(found)["mistaken_tasks"][1]

    (scores,) = printed("evaluate", pack, images / "cool", "--json", "--html", "page.html")
    assert (scores["task"], scores["tasks"]) == (None, {"cool": 60 - taken, "twin": taken})
    assert scores["top1"] == found["tasks"]["cool"]["top1_without_task"]
    assert cli("report", run) == 0
    assert all(text in Path("report.html").read_text() for text in ("taken for", "top-1, task unnamed"))


def test_calibrate_gives_a_pack_the_statistics_that_training_would_have(images, run, capsys):
    file = train("plain", images, **{"model.statistics": False}) / "pack.safetensors"
    assert "packlight calibrate" in refusal(capsys, "predict", file, "x.png", "--allow-import")
    assert "needs statistics" in refusal(
        capsys, "predict", file, "x.png", "--task", "warm", "--known-rate", 0.9, "--allow-import"
    )
    for task in COLOURS:
        assert cli("calibrate", file, "--task", task, images / task, "--out", file, "--allow-import") == 0
        assert torch.equal(logits("plain", task), logits(run, task))
        added, trained = (pack_of(one).task(task).parts["statistics"] for one in ("plain", run))
        for key in ("means", "counts", "distances", "temperature"):
            torch.testing.assert_close(added[key], trained[key], rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_calibrate_keeps_the_logits_of_every_format(version, printed):
    shutil.copytree(ROOT / f"tests/fixtures/format-{version}", "old")
    old, file = pack_of("old"), "old/pack.safetensors"
    before = {task: old.network(task)(probe()) for task in old.tasks}
    for number, task in enumerate(old.tasks):
        paint(task, {name: (100 * number, 80 * n, 50) for n, name in enumerate(old.classes(task))}, 4)
        assert cli("calibrate", file, "--task", task, task, "--out", file, "--allow-import") == 0
    assert all(torch.equal(logits("old", task), expected) for task, expected in before.items())
    assert {line["task"] for line in printed("predict", file, "b")} == {"b"}


@pytest.mark.parametrize("path", ["new/violet", "new"])
def test_a_class_is_added_without_the_old_images(path, images, run, pack, printed):
    paint("new", {"violet": (220, 20, 220)}, 10)
    Path("grown").mkdir()
    printed("add-class", pack, "--task", "warm", path, "--out", "grown/pack.safetensors")
    assert pack_of("grown").classes("warm") == ["other", "red", "violet"]
    torch.testing.assert_close(logits("grown", "warm")[:, :2], logits(run, "warm"))
    assert pack_of("grown").task("cool").seal == pack_of(run).task("cool").seal
    unseen = paint("unseen", {"violet": (220, 20, 220), **COLOURS["warm"]}, 10, seed=1)
    for named in ([], ["--task", "warm"]):
        (scores,) = printed("evaluate", "grown/pack.safetensors", unseen, "--json", *named)
        assert scores["top1"] == 1
        assert scores["known"] >= 0.8
    assert cli("inspect", "grown/pack.safetensors") == 0


def test_wrong_input_is_refused_and_nothing_is_written(images, pack, capsys):
    Path("only/val").mkdir(parents=True)
    shutil.copytree(images / "warm/val/red", "only/val/red")
    broken = paint("broken", {"new": (1, 2, 3)}, 2)
    Path("broken/new/0.png").write_text("text")
    for command, path, cause in [
        ("calibrate", images / "warm/train/red", "none of 'other'"),
        ("calibrate", images / "cool", "no such class"),
        ("calibrate", "only", "no train split"),
        ("add-class", images / "warm", "already has 'other', 'red'"),
        ("add-class", broken, "cannot read"),
        ("add-class", "gone", "no folder or table"),
    ]:
        assert cause in refusal(
            capsys, command, pack, "--task", "warm", path, "--out", "out", "--allow-import"
        )
    assert not Path("out").exists()
    for rate in (0, 1, 95, "nan"):
        assert "between 0 and 1" in refusal(capsys, "predict", pack, "x.png", "--known-rate", rate)

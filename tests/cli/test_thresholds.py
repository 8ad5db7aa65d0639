"""A class's threshold: `evaluate` shows what each would give, and `predict` and `serve` then give that."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from running_server import post, serving
from sklearn.metrics import roc_curve
from support import cli, fit, pack_of, refusal


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """Three kinds of part whose brightness overlaps. Gives the pack and the validation folder."""
    root, noise = tmp_path_factory.mktemp("parts"), np.random.default_rng(0)
    for split in ("train", "val"):
        for name, level in {"good": 100, "a=<b>": 125, "broken": 150}.items():
            (root / "images" / split / name).mkdir(parents=True)
            for n in range(30):
                pixels = (noise.normal(level, 18) + noise.normal(0, 1, (8, 8))).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(root / "images" / split / name / f"{n}.png")
    run = fit(
        root / "run", {"data.tasks": [{"name": "parts", "root": str(root / "images")}], "model.epochs": 6}
    )
    return run / "pack.safetensors", root / "images/val"


def lines(capsys, *args):
    capsys.readouterr()
    assert cli(*args) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def score_of(name, line):
    return next(one["score"] for one in line["top_k"] if one["label"] == name)


def test_each_operating_point_is_on_the_roc_curve_and_predict_gives_it(parts, capsys):
    (found,), plain = lines(capsys, "evaluate", *parts, "--json"), lines(capsys, "predict", *parts)
    own = np.array([Path(line["path"]).parent.name == "a=<b>" for line in plain])
    alarms, recalls, _ = roc_curve(own, [score_of("a=<b>", line) for line in plain], drop_intermediate=False)
    points = found["operating_points"]["a=<b>"]
    assert (points[0]["recall"] >= 0.5, points[-1]["recall"]) == (True, 1)
    for point in points:
        assert (point["false_alarms"], point["recall"]) in zip(alarms, recalls, strict=True)
    for point in (points[0], points[-1]):
        decided = lines(capsys, "predict", *parts, "--threshold", f"a=<b>={point['threshold']}")
        given = np.array([line["label"] == "a=<b>" for line in decided])
        assert (given[own].mean(), given[~own].mean()) == (point["recall"], point["false_alarms"])
        assert [line["top_k"] for line in decided] == [line["top_k"] for line in plain]
        assert all(line["score"] == score_of(line["label"], line) for line in decided)


def test_a_class_below_its_threshold_leaves_the_label_to_the_next_best(parts):
    pack, paths = pack_of(parts[0].parent), sorted(parts[1].glob("good/*"))
    decided = pack.predict(paths, top_k=3, thresholds={"good": 1.0})
    assert any(line["top_k"][0]["label"] == "good" for line in decided)
    for line in decided:
        assert line["label"] == next(one["label"] for one in line["top_k"] if one["label"] != "good")
    assert pack.evaluate(parts[1], thresholds={"good": 1.0})["per_class"]["good"]["recall"] == 0


def test_the_text_and_the_page_show_them(parts, capsys):
    assert cli("evaluate", *parts, "--html", "page.html") == 0
    assert "threshold  recall  false alarms" in capsys.readouterr().out
    page = Path("page.html").read_text()
    assert ("<summary>a=&lt;b&gt;</summary>" in page, "<th>false alarms</th>" in page) == (True, True)


def test_the_server_takes_one(parts, tmp_path):
    image = (parts[1] / "good/0.png").read_bytes()
    with serving(parts[0], tmp_path, "--threshold", "broken=1e-30") as server, server.client() as client:
        line = post(client, image).json()
    assert (line["label"], line["top_k"][0]["label"] != "broken") == ("broken", True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["brokn=0.2"], "'broken'"),
        (["good=20"], "up to 1"),
        (["good=nan"], "up to 1"),
        (["good=.1", "good=.2"], "twice"),
    ],
)
def test_a_wrong_threshold_is_refused(parts, flags, cause, capsys):
    assert cause in refusal(capsys, "predict", *parts, *(f"--threshold={one}" for one in flags))

"""`predict` with several tasks, and as a table."""

import csv
import io
import json
from pathlib import Path

import pytest
from colours import paint_tasks, train
from support import cli, refusal

from packlight import load_pack
from packlight.inference import answers


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    images = paint_tasks(tmp_path_factory.mktemp("tables"), 1)
    train(images / "run", images)
    return images


@pytest.fixture
def predict(images, capsys):
    def printed(*args, pack=images / "run/pack.safetensors"):
        capsys.readouterr()
        assert cli("predict", pack, images / "warm/val", "--allow-import", *args) == 0
        text = capsys.readouterr().out
        return [
            *(csv.DictReader(io.StringIO(text)) if "--csv" in args else map(json.loads, text.splitlines()))
        ]

    return printed


def test_each_image_is_decoded_once_and_answered_by_every_named_task(predict, monkeypatch):
    alone = [
        line for own in zip(*(predict("--task", t) for t in ("twin", "warm")), strict=True) for line in own
    ]
    decoded, decode = [], answers.open_image
    monkeypatch.setattr(answers, "open_image", lambda *args: decoded.append(args[0]) or decode(*args))
    both = predict("--task", "twin", "--task", "warm", "--heat-maps", "maps")
    assert len(decoded) == 2
    assert len({line["heat_map"] for line in both}) == len([*Path("maps").iterdir()]) == 4
    for ours, theirs in zip(both, alone, strict=True):
        assert all(ours[key] == theirs[key] for key in ("path", "task", "label"))
        assert all(ours[key] == pytest.approx(theirs[key], rel=1e-2) for key in ("score", "distance"))


def test_the_table_has_the_lines_values_and_no_formula(predict, images):
    load_pack(images / "run/pack.safetensors").only("warm").renamed("warm", '=1+1,"a"').save("odd")
    flags = "--threshold", "other=1e-9"
    rows, lines = predict("--csv", *flags, pack="odd"), predict(*flags, pack="odd")
    assert [*rows[0]][-4:] == ["seal", "task_2", "label_2", "score_2"]
    for row, line in zip(rows, lines, strict=True):
        assert (row["path"], row["task"], row["known"]) == (line["path"], '\'=1+1,"a"', str(line["known"]))
        assert (row["label"], row["label_2"], float(row["score"])) == ("other", "red", line["score"])
        assert float(row["score_2"]) == pytest.approx(1 - line["score"])


def test_commands_of_one_task_refuse_a_second(images, capsys):
    given = images / "run/pack.safetensors", images / "warm/val", "--task", "warm", "--task", "cool"
    assert "for one task" in refusal(capsys, "predict", *given, "--pick", 1)
    with pytest.raises(SystemExit):
        cli("evaluate", *given)
    assert "takes one --task" in capsys.readouterr().err

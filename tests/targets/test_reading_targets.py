"""Which target a table or a folder gets, and what each makes of its labels."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from kinds import write_table
from support import ROOT, cli, refusal, write_images

from packlight import PacklightError, TaskData

SETS = [("a",), ("a", "b"), (), ("b", "c"), ("c",), ("a", "b", "c"), ("b",)] * 4


@pytest.fixture(autouse=True)
def files():
    write_images("set", ["images"], 60)


def table(column, cells, **more):
    rows = zip((f"images/{n}.png" for n in range(len(cells))), cells, *more.values(), strict=True)
    write_table("set/labels.csv", ["path", column, *more], rows)


def selected(root="set", **entry):
    return TaskData([{"name": "task", "root": root, **entry}]).select()[0]


def truth(task):
    samples = task.found.splits["train"]
    return samples.truth[np.argsort([int(Path(item).stem) for item in samples.items])].tolist()


@pytest.mark.parametrize(
    "written",
    [
        *(separator.join for separator in (";", "; ", "|", ",", ", ", "+", " ")),
        lambda own: str([*own]),
        lambda own: str(np.array(own)),
        lambda own: json.dumps(own),
        lambda own: own[0] if len(own) == 1 else json.dumps({"choices": own}),
    ],
)
def test_every_way_to_list_labels_gives_the_same_task(written):
    table("tags", [*map(written, SETS)])
    for root in ("set", "set/labels.csv"):
        task = selected(root)
        assert (task.found.target, task.classes) == ("labels", ["a", "b", "c"])
        assert truth(task) == [[name in own for name in "abc"] for own in SETS]


def test_columns_of_zero_and_one_and_a_row_for_each_label_do_too():
    table("a", [int("a" in own) for own in SETS], **{n: [int(n in own) for own in SETS] for n in "bc"})
    expected = [[name in own for name in "abc"] for own in SETS]
    assert truth(selected()) == expected
    assert truth(selected(classes=["c", "a"])) == [[c, a] for a, _, c in expected]
    assert truth(selected(target="labels", label_column="b")) == [[b] for _, b, _ in expected]
    rows = [[f"images/{n}.png", name] for n, own in enumerate(SETS) for name in own or [""]]
    write_table("set/labels.csv", ["path", "label"], rows)
    with pytest.raises(PacklightError, match="target: labels"):
        selected()
    assert truth(selected(target="labels")) == expected


@pytest.mark.parametrize("form", ["{:.2f}", "{:.0E}", "{:.18e}", "{},00"])
def test_a_column_of_zero_and_one_may_have_any_number_format(form):
    first = [form.format(int("a" in own)) for own in SETS]
    table("a", first, **{n: [int(n in own) for own in SETS] for n in "bc"})
    assert truth(selected()) == [[name in own for name in "abc"] for own in SETS]


def test_a_number_is_not_taken_from_the_column_that_repeats():
    grams = [n + 0.5 for n in range(30)]
    table("grams", grams, remarks=["checked"] * 30)
    assert truth(selected(target="number")) == [[value] for value in grams]
    table("length", grams, shelf=[1, 2, 3] * 10)
    with pytest.raises(PacklightError, match="'length', 'shelf' could each be the label"):
        selected(target="number")


def test_a_missing_value_is_not_an_image_without_labels():
    table("tags", [*map(";".join, SETS), "NA"])
    assert len(selected().found.splits["train"]) == len(SETS)


def test_combinations_are_classes_where_the_user_says_so():
    table("tags", [";".join(own or "d") for own in SETS])
    assert "a;b" in selected(target="class").classes
    assert "a;b" in selected(label_column="tags").classes


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("damage", [0.0, 0.333, 0.667, 1.0] * 9),
        ("label", np.linspace(0, 1, 40).round(3)),
        ("cells", [*range(3, 30), *range(8, 20)]),
        ("count", [0, 1, 2, 3] * 9),
        ("target", range(1000, 9000, 200)),
        ("thickness", ["3,5", "4", "2,25", "7"] * 9),
    ],
)
def test_numbers_that_may_be_values_are_refused_with_each_target(column, cells):
    table(column, cells)
    with pytest.raises(PacklightError, match=r"(?s)target: number .*target: (class|labels) "):
        selected()
    found = truth(selected(target="number"))
    np.testing.assert_allclose(found, [[float(str(one).replace(",", "."))] for one in cells], rtol=1e-6)


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("label", [*range(20)] * 3),
        ("label", [0.0, 1.0, 2.0] * 9),
        ("class_id", [7, 19, 300, 4011] * 9),
        ("digit", [*range(10)] * 4),
        ("sign", [*range(1, 16)] * 4),
    ],
)
def test_class_ids_stay_classes(column, cells):
    table(column, cells)
    assert (selected().found.target, len(selected().classes)) == ("class", len(set(cells)))


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["3 kg", "4 kg"] * 9, "'3 kg'.* is none"),
        (["1,200", "950"] * 9, "thousands"),
        (["inf", "1"] * 9, "is none"),
    ],
)
def test_what_is_no_plain_number_is_refused(cells, cause):
    table("weight", cells)
    with pytest.raises(PacklightError, match=cause):
        selected(target="number")


def test_a_patient_stays_on_one_side_though_each_has_a_number_of_their_own():
    table("label", [n // 3 + 0.5 for n in range(60)], patient=[f"p{n // 3}" for n in range(60)])
    splits = selected(target="number").splits
    train, held, val = ({*splits[split].truth[:, 0]} for split in ("train", "calibration", "val"))
    assert train and held and val
    assert len(train | held | val) == len(train) + len(held) + len(val) == 20


@pytest.mark.parametrize("root", ["set", "one"])
def test_a_single_class_is_refused_with_the_target_that_takes_it(root, capsys):
    write_images("one/train", ["fine"], 20)
    write_images("one/test", ["fine", "cracked"], seed=1)
    assert "target: normal" in refusal(capsys, "check", root)
    assert cli("check", root, "--target", "normal") == 0
    assert "target: normal" in capsys.readouterr().out


def test_defective_images_among_the_good_are_scored_and_never_trained_on():
    write_images("both", ["OK", "scratch", "dent"], 20)
    splits = selected("both", target="normal").splits
    assert not splits["train"].truth.any()
    assert splits["val"].truth.sum() == 40 < len(splits["val"])
    write_images("unclear", ["x", "y"], 20)
    with pytest.raises(PacklightError, match="which of 'x', 'y' are the good"):
        selected("unclear", target="normal")
    assert all(
        "/y/" in item for item in selected("unclear", target="normal", classes=["y"]).splits["train"].items
    )


def test_labels_from_python():
    images, hot = (
        np.random.default_rng(0).random((len(SETS), 3, 8, 8)),
        [[n in own for n in "abc"] for own in SETS],
    )
    for entry, expected in (
        ({"train": (images, np.array(hot, float)), "target": "labels", "classes": [*"abc"]}, hot),
        ({"train": (images, SETS), "target": "labels"}, hot),
        ({"train": (images, np.arange(28) / 4 - 1), "target": "number"}, [[n / 4 - 1] for n in range(28)]),
    ):
        assert (
            TaskData([{"name": "task", **entry}]).select()[0].found.splits["train"].truth.tolist() == expected
        )


def test_no_file_outside_the_package_names_a_kind():
    asking = re.compile(
        r"""(target|name)\)? (==|!=|in) \(?["'](labels|number|normal|class)["']"""
        r"""|\b(Labels|Number|Normal|Classes)(\(|\.\w)"""
    )
    files = [one for one in (ROOT / "src").rglob("*.py") if one.parent.name not in ("targets", "distill")]
    assert [one.name for one in files if asking.search(one.read_text())] == []

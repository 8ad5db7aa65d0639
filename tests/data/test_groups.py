"""Images of one group, named or found as near copies, stay on one side of every split."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import Ridge as Oracle
from support import ON_A_BASE, cli, fit, pack_of, refusal, results, write_images

from packlight.data.splitting import HELD_SPLIT
from packlight.data.tasks import TaskSpec, select_tasks
from packlight.images import near_copies
from packlight.inference import class_statistics
from packlight.networks.leaving_out import missed_when_left_out

PATTERN = r"/(\w+)-"


def scene(seed, side=160):
    pixels = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    return Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC)


def write_parts(root="parts", parts=10, views=4):
    """Two classes of parts, each photographed a few times. Returns the rows of a table."""
    rows = []
    for file in sorted(write_images(root, count=parts * views).glob("*/*.png")):
        part = f"{file.parent.name}{int(file.stem) // views}"
        moved = file.rename(file.with_name(f"{part}-{file.name}"))
        rows.append([moved.relative_to(root).as_posix(), file.parent.name, part])
    return rows


def write_table(file, header, rows):
    Path(file).write_text("\n".join(map(",".join, [header, *rows])))


def sides(splits, *names):
    return [{Path(item).name.partition("-")[0] for item in splits[name].items} for name in names]


def selected(root="parts", **settings):
    (task,) = select_tasks([TaskSpec("task", root=root, **settings)], None)
    return task


def notes(capsys, *args):
    assert cli("check", *args, "--json") == 0
    (task,) = json.loads(capsys.readouterr().out)["tasks"].values()
    return " ".join(task["notes"])


@pytest.mark.parametrize(
    ("header", "settings"),
    [
        (None, {"group_pattern": PATTERN}),
        (["path", "label", "Patient ID"], {}),
        (["path", "label", "part"], {"group_column": "part"}),
        (["path", "label", "part"], {"group_column": "part", "layout": "classes"}),
        (["path", "label", "video"], {"root": "parts/labels.csv"}),
        (["path", "part"], {"group_column": "part"}),
    ],
)
def test_no_group_is_on_two_sides(header, settings):
    rows = write_parts()
    assert set.intersection(*sides(selected().splits, "train", "val"))
    if header:
        write_table("parts/labels.csv", header, rows if len(header) == 3 else [row[::2] for row in rows])
    train, val = sides(selected(**settings).splits, "train", "val")
    assert (train & val, len(train | val)) == (set(), 20)


def test_patience_holds_out_groups_too():
    write_parts("parts/train"), write_images("parts/val", seed=1)
    task = selected(group_pattern=r"/(\w+)(-|\.png)")
    train, held = sides(task.splits.with_held_split(task.classes), "train", HELD_SPLIT)
    assert held
    assert not train & held


def test_check_names_the_column_and_a_group_in_two_splits(capsys):
    rows = [[*row, "test" if row[2] == "dog2" or "cat0-0" in row[0] else "train"] for row in write_parts()]
    write_table("parts/labels.csv", ["path", "label", "patient", "split"], rows)
    said = notes(capsys, "parts")
    assert "20 group(s) by the column 'patient'" in said
    assert "1 group(s) have images in both train and test, which flatters the score: 'cat0'." in said


def test_a_column_called_group_may_be_the_label_or_a_kind_of_class(capsys):
    rows = write_parts()
    write_table("parts/one.csv", ["path", "group"], [row[:2] for row in rows])
    write_table("parts/two.csv", ["path", "label", "group"], [[*row[:2], "mammal"] for row in rows])
    assert selected("parts/one.csv").classes == ["cat", "dog"]
    assert "not taken for groups" in notes(capsys, "parts/two.csv")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--group-pattern", "("], "no regular expression"),
        (["--group-pattern", "cat"], "needs brackets"),
        (["--group-pattern", r"(cat\d)"], "finds no group for 40 image(s)"),
        (["--group-pattern", r"(\w+)/"], "one group a class leaves none"),
        (["--group-column", "part"], "no table in"),
        (["--group-column", "part", "--group-pattern", PATTERN], "not both"),
    ],
)
def test_what_names_no_groups_is_refused(flags, cause, capsys):
    write_parts()
    assert cause in refusal(capsys, "check", "parts", *flags)


def test_evaluate_scores_the_groups_that_fit_held_out_with_the_same_interval(capsys):
    write_parts()
    task = {"name": "parts", "root": "parts", "group_pattern": PATTERN}
    recorded = results(fit("run", {**ON_A_BASE, "data.tasks": [task]}))["tasks"]["parts"]
    found = pack_of("run").evaluate("parts")
    assert (found["samples"], found["interval"]) == (recorded["samples"], recorded["interval"])
    assert (recorded["metric"], recorded["score"]) == ("top1", 1)
    assert recorded["interval"][0] == pytest.approx(0.025 ** (4 / recorded["samples"]))  # Of groups of four.
    assert pack_of("run").evaluate("parts/cat")["samples"] == found["per_class"]["cat"]["samples"]


def test_evaluate_remembers_the_pattern_for_a_given_split():
    write_parts("parts/train"), write_images("parts/val", count=8, seed=1)
    for file in Path("parts/val").glob("*/*"):
        file.rename(file.with_name(f"new{file.parent.name}{int(file.stem) // 4}-{file.name}"))
    fit("run", {**ON_A_BASE, "data.tasks": [{"name": "parts", "root": "parts", "group_pattern": PATTERN}]})
    assert pack_of("run").evaluate("parts")["interval"] == pytest.approx([0.025 ** (1 / 4), 1])


def test_copies_at_another_quality_and_size_never_cross_the_hold_out(capsys):
    for number in range(40):
        (folder := Path("photos", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        scene(number).save(folder / f"{number}-first.png")
        scene(number).resize((90, 90)).save(folder / f"{number}-small.jpg", quality=50)
        scene(number).crop((1, 0, 160, 160)).save(folder / f"{number}-next.jpg")
    splits = selected("photos").splits
    train, val = sides(splits, "train", "val")
    assert (train & val, len(set(splits["train"].groups) | set(splits["val"].groups))) == (set(), 40)
    assert "80 image(s) are near copies" in notes(capsys, "photos")


def test_a_class_from_a_fixed_camera_is_not_one_group():
    for number in range(60):
        (folder := Path("line", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        (image := scene(0)).paste((0, 0, 0), (2 * number, 20, 2 * number + 3, 23))
        image.save(folder / f"{number}.png")
    splits = selected("line").splits
    assert len(set(splits["train"].groups) | set(splits["val"].groups)) == 60


def test_the_trees_find_the_copies_among_many_images(monkeypatch):
    def saved(image):
        image.save(content := io.BytesIO(), "JPEG", quality=70)
        return content.getvalue()

    monkeypatch.setattr(near_copies, "_LEAF", 32)
    images = [scene(number, 96) for number in range(300)]
    pixels = b"".join(map(near_copies.thumbnail, [*images, *map(saved, images)]))
    sets = near_copies.near_copies(np.frombuffer(pixels, np.uint8).reshape(600, -1))
    assert (sets[:300] == sets[300:]).all()
    assert len(set(sets)) == 300


def test_leaving_out_a_group_is_fitting_without_it():
    random = np.random.default_rng(0)
    points, targets, groups = (
        random.normal(size=(20, 6)),
        random.normal(size=(20, 2)),
        random.integers(0, 9, 20),
    )
    factor = points @ np.linalg.cholesky(np.linalg.inv(points.T @ points + np.eye(6)))
    missed = targets - factor @ factor.T @ targets
    found = missed_when_left_out(*map(torch.tensor, (missed, factor, groups))).numpy()
    for own in (groups == number for number in set(groups)):
        fitted = Oracle(1, fit_intercept=False).fit(points[~own], targets[~own])
        np.testing.assert_allclose(found[own], targets[own] - fitted.predict(points[own]), atol=1e-8)


def test_the_limit_of_known_comes_from_unseen_groups():
    random = torch.Generator().manual_seed(0)

    def views(parts):
        centres = torch.randn(parts, 64, generator=random).repeat_interleave(30, 0)
        return 3 + centres + 0.3 * torch.randn(len(centres), 64, generator=random)

    features, groups, unseen = views(20), torch.arange(600) // 30, class_statistics.directions(views(100))

    def passing(groups):
        found = class_statistics.ClassStatistics.measure(
            features, features, torch.arange(600) // 300, 1, groups
        )
        return float((found.nearest(unseen) <= found.limit(0.95)).double().mean())

    assert passing(None) < 0.5 < 0.85 < passing(groups)

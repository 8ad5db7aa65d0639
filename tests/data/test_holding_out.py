"""No score counts an image that the task was trained on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import ON_A_BASE, cli, fit, refusal, results, write_images

from packlight.data.splitting import HoldOut
from packlight.data.tasks import TaskSpec, select_tasks

ONE = {"model": "Classifier", "data.tasks": [{"name": "t", "root": "images"}], "model.epochs": 1}


def sides(root="images", rule=HoldOut(), **spec):  # noqa: B008
    (task,) = select_tasks([TaskSpec("t", root=root, **spec)], None, rule)
    return {
        split: {Path(item).read_bytes() for item in task.splits[split].items} for split in ("train", "val")
    }


def evaluated(capsys, path, *flags):
    capsys.readouterr()
    assert cli("evaluate", "run/pack.safetensors", path, "--json", *flags) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("seed", range(8))
def test_copies_stay_on_one_side_whatever_their_names_and_labels(seed):
    chance = np.random.default_rng(seed)
    for number in range(int(chance.integers(8, 30))):
        image = Image.fromarray(chance.integers(0, 256, (4, 4, 3), np.uint8))
        for copy in range(int(chance.integers(1, 5))):
            folder = Path("images", "ab"[(number + (copy == 3)) % 2])
            folder.mkdir(parents=True, exist_ok=True)
            image.save(folder / f"{chance.integers(10**9)}.png")
    found = sides(rule=HoldOut(None, seed))
    assert found["train"] and found["val"] and not found["train"] & found["val"]


def test_an_image_keeps_its_side_when_others_are_added_or_it_is_renamed():
    write_images("images", count=60)
    before = sides()
    for file in list(Path("images").glob("*/*")):
        file.rename(file.with_name(f"old-{file.name}"))
    write_images("images", count=30, seed=1)
    after = sides()
    assert before["train"] < after["train"] and before["val"] < after["val"]
    assert len(after["val"]) / 180 == pytest.approx(0.2, abs=0.08)


def test_each_class_is_on_both_sides_however_small():
    write_images("images", "abcdefgh", count=2)
    (task,) = select_tasks([TaskSpec("t", root="images")], None)
    assert [task.splits[split].labels.tolist() for split in ("train", "val")] == [list(range(8))] * 2


def test_copies_of_training_images_are_not_scored(capsys):
    write_images("images/train")
    write_images("images/val", count=4, seed=1)
    for number in range(3):
        shutil.copy(f"images/train/cat/{number}.png", f"images/val/cat/copy{number}.png")
    run = fit("run", ONE)
    assert "3 val image(s) are copies" in capsys.readouterr().out
    assert results(run)["tasks"]["t"]["samples"] == 8
    assert [evaluated(capsys, path)["samples"] for path in ("images", "images/val", "images/val/cat")] == [
        8,
        8,
        4,
    ]
    assert evaluated(capsys, "images/train")["split"] == "train"


def test_a_val_split_that_only_repeats_the_training_images_gives_way_to_a_hold_out():
    shutil.copytree(write_images("images/train"), "images/val")
    found = sides()
    assert len(found["train"]) + len(found["val"]) == 12


def test_scored_images_are_left_out_of_the_unlabelled_ones():
    shutil.copytree(write_images("images"), "more")
    (task,) = select_tasks([TaskSpec("t", root="images", unlabelled="more")], None)
    assert {Path(item).read_bytes() for item in task.splits["unlabelled"].items} == sides()["train"]


def test_evaluate_divides_the_training_folder_again(capsys):
    write_images("images", count=50)
    recorded = results(fit("run", ONE))["tasks"]["t"]
    shutil.copytree("images", "moved")
    found = evaluated(capsys, "moved")
    assert (found["split"], found["samples"], found["top1"]) == ("val", recorded["samples"], recorded["top1"])
    assert evaluated(capsys, "moved", "--split", "train")["samples"] == 100 - recorded["samples"]
    assert (
        sum(evaluated(capsys, f"moved/{name}")["samples"] for name in ("cat", "dog")) == recorded["samples"]
    )
    for file in write_images("new", count=5, seed=1).glob("*/*"):
        shutil.copy(file, f"moved/{file.parent.name}/new-{file.name}")
    assert evaluated(capsys, "moved")["samples"] == len(sides("moved")["val"])
    assert (evaluated(capsys, "new")["split"], evaluated(capsys, "new")["samples"]) == (None, 10)
    assert "has no test split" in refusal(
        capsys, "evaluate", "run/pack.safetensors", "moved", "--split", "test"
    )


def test_before_update_is_given_only_on_images_that_the_old_task_never_saw():
    write_images("images", count=20)
    settings = {**ON_A_BASE, "data.tasks": ONE["data.tasks"], "model.epochs": 1, "model.statistics": False}
    old = results(fit("old", settings))["tasks"]["t"]
    update = {**settings, "model.pack": "old/pack.safetensors", "model.update": ["t"]}
    assert results(fit("same", update))["tasks"]["t"]["before_update"] == old["top1"]
    assert "before_update" not in results(fit("other", {**update, "data.split_seed": 1}))["tasks"]["t"]

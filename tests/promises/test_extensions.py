"""A method that was written against the extension points of release 0.1 still runs."""

import shutil

import pandas as pd
import pytest
from support import TASKS, cli, fit, logits, pack_bytes, results

BOUNDARIES = """\
0 start a
0 enter a head
1 leave a head
1 enter a train
3 leave a train
3 end a
3 start b
3 enter b head
4 leave b head
4 enter b train
6 leave b train
6 end b
"""


def test_each_hook_of_a_users_method_has_its_effect():
    method = {"model": "released_programs.HeadFirst", "model.penalty": 0.25, "data.tasks": TASKS[:2]}
    run = fit("run", {**method, "model.schedule": "constant", "trainer.max_epochs": 1})
    assert results(run)["moved_blocks"] == []

    assert cli("fit", "--ckpt_path", run / "last.ckpt") == 0
    assert results(run)["method"] == "HeadFirst"
    assert results(run)["moved_blocks"] == ["block2", "block3"]
    assert (run / "boundaries.txt").read_text() == BOUNDARIES
    assert logits(run, "b").shape == (6, 2)

    curves = pd.read_csv(run / "metrics.csv")
    assert list(curves["task"]) == list("aaabbb")
    assert list(curves["phase"]) == ["head", "train", "train"] * 2
    assert list(curves["lr"]) == pytest.approx([0.05] * 6)
    total = curves["train_labels"] + 0.25 * curves["train_size"]
    assert list(curves["train_loss"]) == pytest.approx(list(total), rel=1e-5)


def test_a_student_built_on_the_released_base_class_for_teachers(digits_run):
    shutil.copy(digits_run / "pack.safetensors", "teacher.safetensors")
    own = fit("own", {"model": "released_programs.OwnStudent", "data.tasks": TASKS[:1]})
    teacher = {"model.teacher": "teacher.safetensors", "model.teacher_task": "a"}
    recipe = {"optimizer": "SGD", "schedule": "cosine", "losses": {"vid": 10, "kd": 4}, "mix": "none"}
    released = {f"model.{key}": value for key, value in recipe.items()}
    ours = fit("ours", {"model": "VIDStudent", **teacher, **released, "data.tasks": TASKS[:1]})
    assert pack_bytes(own) == pack_bytes(ours)

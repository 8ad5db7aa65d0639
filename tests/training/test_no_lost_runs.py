import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from lightning.pytorch import Callback, Trainer
from support import (
    TASKS,
    TRUSTED_CKPT,
    WIDTHS,
    cli,
    fit,
    fit_args,
    pack_bytes,
    python_fit,
    refusal,
    results,
    start,
    write_images,
)

import packlight
from packlight.data import fingerprint
from packlight.files import write_atomically

WAITING = """
import pathlib, time, lightning
class Wait(lightning.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1 and not pathlib.Path("waiting").exists():
            pathlib.Path("waiting").touch()
            time.sleep(120)
"""


def test_a_folder_takes_one_fit_at_a_time_and_a_killed_one_lets_go(digits_run, capsys):
    Path("waits.py").write_text(WAITING)
    first = start(*fit_args("run", {"trainer.callbacks": [{"class_path": "waits.Wait"}]}), output="log")
    while not Path("waiting").exists():
        assert first.is_alive()
        time.sleep(0.05)
    before = {file: file.read_bytes() for file in Path("run").iterdir()}
    assert "another fit is running" in refusal(capsys, "fit", *TRUSTED_CKPT, "run/last.ckpt")
    with pytest.raises(packlight.PacklightError, match="another fit is running"):
        trainer = Trainer(default_root_dir="run", max_epochs=1, logger=False, enable_checkpointing=False)
        trainer.fit(packlight.PackNetTask(), packlight.TaskData(TASKS, image_size=8))
    assert {file: file.read_bytes() for file in Path("run").iterdir()} == before
    os.kill(first.pid, signal.SIGKILL)
    first.join()
    assert cli("fit", *TRUSTED_CKPT, "run/last.ckpt") == 0
    assert pack_bytes("run") == pack_bytes(digits_run)


def test_of_two_fits_started_together_one_is_refused():
    fits = [start(*fit_args("run", {"seed_everything": seed}), output=f"log{seed}") for seed in (0, 1)]
    for process in fits:
        process.join(100)
    assert sorted(process.exitcode for process in fits) == [0, 1]
    assert results("run")["seed"] == [process.exitcode for process in fits].index(0)
    assert results("run")["finished"]


def test_writers_of_one_file_never_mix():
    contents = [bytes([number]) * 200_000 for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda content: write_atomically(Path("out/file"), content), contents * 5))
    assert Path("out/file").read_bytes() in contents
    assert [file.name for file in Path("out").iterdir()] == ["file"]


CHANGES = {
    "content": lambda: shutil.copy("data/b/dog/1.png", "data/b/dog/0.png"),
    "label": lambda: Path("data/b/dog/5.png").rename("data/b/cat/6.png"),
    "added": lambda: shutil.copy("data/b/dog/1.png", "data/b/dog/6.png"),
    "removed": lambda: Path("data/b/cat/0.png").unlink(),
}
FOLDERS = {"data.root": "data", "data.tasks": [{"name": name, "root": name} for name in "ab"]}


@pytest.mark.parametrize("many", [1, 5000], ids=["cached", "few"])
def test_changed_images_are_refused_by_task_and_moved_ones_resume(many, capsys, monkeypatch):
    monkeypatch.setattr(fingerprint, "MANY", many)
    for seed, name in enumerate("ab"):
        write_images(f"data/{name}", seed=seed)
    whole = fit("whole", FOLDERS)
    fit("run", {**FOLDERS, "trainer.max_epochs": 4})
    shutil.copytree("data", "copied", copy_function=shutil.copy)
    for change in CHANGES.values():
        change()
        assert "of task 'b' have changed" in refusal(capsys, "fit", *TRUSTED_CKPT, "run/last.ckpt")
        shutil.rmtree("data")
        shutil.copytree("copied", "data")
    assert "have changed" in refusal(capsys, "fit", *TRUSTED_CKPT, "run/last.ckpt", "--data.split_seed", 1)
    assert cli("fit", *TRUSTED_CKPT, "run/last.ckpt", "--data.root", "copied") == 0
    assert pack_bytes("run") == pack_bytes(whole)
    assert results("run")["fingerprints"] == results(whole)["fingerprints"]


def test_from_python_a_second_fit_leaves_a_finished_run_alone():
    python_fit("run")
    before = {file: file.read_bytes() for file in Path("run").iterdir() if file.is_file()}
    shutil.copy("run/last.ckpt", "other.ckpt")
    for checkpoint in (None, "other.ckpt"):
        with pytest.raises(packlight.PacklightError, match="already holds a run"):
            python_fit("run", checkpoint)
    assert {file: file.read_bytes() for file in before} == before


class RemovesAnImage(Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 4:
            Path("data/a/val/cat/0.png").unlink(missing_ok=True)


@pytest.mark.parametrize(
    "memory", [{}, {"memory_gb": 0, "disk_gb": 0, "workers": 0}], ids=["memory", "files"]
)
def test_an_earlier_tasks_lost_image_costs_the_run_nothing(memory):
    def run(folder, checkpoint=None, **trainer):
        module = packlight.PackNetTask(backbone_args={"widths": WIDTHS}, epochs=2, retrain_epochs=1)
        data = packlight.TaskData(FOLDERS["data.tasks"], root="data", image_size=8, **memory)
        Trainer(default_root_dir=folder, logger=False, accelerator="cpu", **trainer).fit(
            module, data, ckpt_path=checkpoint
        )
        return pack_bytes(folder)

    for seed, place in enumerate(("a/train", "a/val", "b/train", "b/val")):
        write_images(f"data/{place}", seed=seed)
    whole = run("whole")
    run("resumed", max_epochs=4)
    assert run("disturbed", callbacks=[RemovesAnImage()]) == whole
    Path("data/a/train/dog/0.png").unlink()
    assert run("resumed", "resumed/last.ckpt") == whole

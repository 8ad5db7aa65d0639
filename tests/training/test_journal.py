"""A long run on a base writes each task once, and ends as any other run does."""

import shutil
from pathlib import Path

import pytest
import torch
from support import (
    ON_A_BASE,
    TASKS,
    TRUSTED_CKPT,
    TWO_RANKS,
    cli,
    fit,
    fit_args,
    logits,
    pack_bytes,
    pack_of,
    probe,
    refusal,
    results,
)

import packlight
from packlight import PackNetTask
from packlight.report.runs import load_run
from packlight.training import journal
from packlight.training.callbacks import checkpoints

FIVE = {
    **ON_A_BASE,
    "model.allow_import": True,
    "data.tasks": [*TASKS, {**TASKS[0], "name": "d"}, {**TASKS[1], "name": "e"}],
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("plain") / "run", FIVE)


@pytest.fixture
def kills(monkeypatch):
    """Every run is long. Its folder is copied as a kill before or after each checkpoint would leave it."""
    copies, write = [], checkpoints.write_atomically

    def keep(path, content):
        for step in (lambda: None, lambda: write(path, content)):
            step()
            if path.parent.name == "run" and path.exists():
                copies.append(shutil.copytree(path.parent, Path(f"killed{len(copies)}")))

    monkeypatch.setattr(journal, "LONG", 1)
    monkeypatch.setattr(checkpoints, "write_atomically", keep)
    return copies


def outcome(folder):
    found = {**results(folder), "seconds": None}
    found["tasks"] = {name: {**task, "seconds": None} for name, task in found["tasks"].items()}
    return pack_bytes(folder), found, load_run(folder).curves().drop(columns="seconds").to_csv()


@pytest.mark.long
def test_a_long_run_killed_at_any_checkpoint_ends_like_a_plain_one(plain, kills):
    assert outcome(fit("run", FIVE)) == outcome(plain)
    assert not Path("run/journal").exists()
    for folder in [*kills[::3], kills[-2]]:
        assert cli("fit", *TRUSTED_CKPT, folder / "last.ckpt") == 0
        assert outcome(folder) == outcome(plain), folder


def test_a_users_own_files_in_a_folder_called_journal_stay(kills):
    notes = Path("mine/journal/2026/notes.txt")
    notes.parent.mkdir(parents=True)
    notes.write_text("mine")
    fit("mine", {**FIVE, "data.order": [*"ab"]})
    assert sorted(Path("mine/journal").rglob("*")) == [notes.parent, notes]


@pytest.mark.long
def test_a_checkpoint_with_a_journal_is_small_loads_and_needs_it(plain, kills, capsys):
    fit("run", FIVE)
    early, late = kills[6], kills[-5]
    assert (late / "last.ckpt").stat().st_size < 1.02 * (early / "last.ckpt").stat().st_size
    assert torch.equal(
        PackNetTask.load_from_checkpoint(late / "last.ckpt", allow_import=True)(probe(), "d"),
        logits(plain, "d"),
    )
    assert cli("test", *TRUSTED_CKPT, late / "last.ckpt") == 0
    assert results(late, "results-test.json")["tasks"]["d"]["top1"] == results(plain)["tasks"]["d"]["top1"]
    files = [late / "pack.safetensors", *sorted(late.glob("journal/*/*.safetensors"))]
    assert cli("merge", *files, "--replace", "--out", "saved/pack.safetensors") == 0
    assert pack_of("saved").tasks == [*"abcd"]
    assert cli("fit", *TRUSTED_CKPT, late / "last.ckpt", "--trainer.default_root_dir", "elsewhere") == 0
    assert outcome("elsewhere") == outcome(plain)
    shutil.rmtree(late / "journal")
    assert "folder as a whole" in refusal(capsys, "fit", *TRUSTED_CKPT, late / "last.ckpt")


@pytest.mark.long
def test_a_long_pack_is_added_to_and_updated_after_the_old_one_is_gone(plain, kills):
    fit("old", {**FIVE, "data.order": [*"abc"]})
    fit("run", {**FIVE, "data.order": [*"bde"], "model.pack": "old/pack.safetensors", "model.update": ["b"]})
    shutil.rmtree("old")
    assert cli("fit", *TRUSTED_CKPT, kills[6] / "last.ckpt") == 0
    assert pack_bytes(kills[6]) == pack_bytes("run") == pack_bytes(plain)


def many(count):
    tasks = [
        {"name": f"t{n}", "source": "digits", "classes": ["0", "1"], "per_class": 2} for n in range(count)
    ]
    return {
        **ON_A_BASE,
        "data.tasks": tasks,
        "data.holdout": 0.01,
        "model.epochs": 1,
        "model.fit_heads": False,
    }


@pytest.mark.long
def test_two_ranks_stop_and_resume_a_long_run():
    settings = {**many(18), **TWO_RANKS}
    fit("run", {**settings, "trainer.max_epochs": 9})
    assert len(pack_of("run").tasks) == 9
    assert len(pack_of(fit("run", {**settings, "ckpt_path": "run/last.ckpt"})).tasks) == 18


@pytest.mark.long
def test_more_than_255_tasks_fit_on_a_base_and_nowhere_else(capsys):
    fit("one", many(1))
    copies = [pack_of("one").renamed("t0", f"copy{n}").without_base() for n in range(300)]
    packlight.merge([pack_of("one"), *copies]).save("big.safetensors")
    run = fit("run", {**many(2), "data.order": ["t1"], "model.pack": "big.safetensors"})
    assert len(pack_of(run).tasks) == len(results(run)["tasks"]) == 302
    assert torch.equal(logits(run, "copy299"), logits("one", "t0"))
    assert torch.equal(logits(run, "t1"), logits(fit("two", many(2)), "t1"))
    assert cli("test", *TRUSTED_CKPT, "run/last.ckpt") == cli("inspect", "run/pack.safetensors") == 0
    settings = {**many(2), "model.pack": "big.safetensors"}
    assert "already holds" in refusal(capsys, *fit_args("again", settings))
    assert "at most 255" in refusal(capsys, *fit_args("again", {**many(256), "model.base": False}))

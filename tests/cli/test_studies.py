import json
import signal
from itertools import pairwise
from pathlib import Path

import pytest
from support import SMALL, TASKS, cli, fit, flags, pack_bytes, refusal, results

import packlight
from packlight.report import tables
from packlight.report.runs import load_runs
from packlight.runs import studies

SHARED = flags({**SMALL, "model.epochs": 1})


@pytest.fixture
def launched(monkeypatch):
    """The folders of the fits that run in this process."""
    folders, fit_here = [], studies.fit_here
    monkeypatch.setattr(studies, "fit_here", lambda one: folders.append(one.folder) or fit_here(one))
    monkeypatch.setattr(studies, "launch", lambda _: pytest.fail("a process was started"))
    return folders


def test_ranks_and_loggers_get_processes(monkeypatch, capsys):
    commands = []
    monkeypatch.setattr(studies, "launch", lambda command: commands.append(command) or 1)
    for more in (["--trainer.devices", 2], ["--config", "wandb"]):
        assert "stops here" in refusal(capsys, "study", "ratio", *SHARED, *more)
    assert len(commands) == 2


@pytest.mark.slow
def test_a_study_runs_its_fits_as_processes(capsys):
    assert cli("study", "ratio", "--ratios", 0.25, "--seeds", 3, *SHARED, "--trainer.strategy", "ddp") == 0
    found = results("runs/ratio/ratio-0.25/seed3")
    assert (found["seed"], found["tasks"]["a"]["weights_owned"]) == (3, 0.75 * found["weights"]["total"])
    assert f"{found['mean_top1']:.1%}" in capsys.readouterr().out


@pytest.mark.long
def test_each_task_takes_each_place(launched):
    split = ["--data.tasks", "[{name: 7, source: digits, split: 3, per_class: 5}]"]
    assert cli("study", "order", "--seeds", 0, *SHARED, *split) == 0
    table = tables.order_table(load_runs("runs/order"))
    assert table["runs"].to_dict() == {(f"7-{task}", place): 1 for task in (1, 2, 3) for place in (1, 2, 3)}
    assert table.loc[("7-1", 3), "top1"] == results("runs/order/order-2/seed0")["tasks"]["7-1"]["top1"]
    assert "Task order" in Path("runs/order/report.html").read_text()
    assert cli("study", "order", "--keep-first", "--seeds", 0, "--out", "kept", *SHARED) == 0
    assert [list(run.tasks) for run in load_runs("kept")] == [["a", "b", "c"], ["a", "c", "b"]]


@pytest.mark.long
def test_a_stopped_study_goes_on_and_repeats_nothing(launched, capsys):
    study = ["study", "ratio", "--ratios", 0.5, 0.9, "--seeds", 0, 1, *SHARED]
    assert "did not finish" in refusal(capsys, *study, "--trainer.max_epochs", 3)
    assert cli(*study) == cli(*study) == 0
    assert len(launched) == 8
    alone = fit("alone", {"model.epochs": 1, "model.prune_ratio": 0.9, "seed_everything": 1})
    assert pack_bytes("runs/ratio/ratio-0.9/seed1") == pack_bytes(alone)
    dips = [results(f"runs/ratio/ratio-0.9/seed{seed}")["tasks"]["a"]["after_pruning"] for seed in (0, 1)]
    assert tables.ratio_table(load_runs("runs/ratio")).loc[("a", 0.9), "after_pruning"] == pytest.approx(
        sum(dips) / 2
    )
    assert "Pruning ratio" in Path("runs/ratio/report.html").read_text()
    assert "other settings" in refusal(capsys, *study, "--model.lr", 0.5)


@pytest.mark.long
def test_every_method_gets_a_row_and_the_same_epochs(launched):
    assert cli("study", "methods", "--seeds", 0, *SHARED, *flags({"data.tasks": TASKS[:2]})) == 0
    runs = load_runs("runs/methods")
    assert tables.methods_table(runs)["runs"].tolist() == [1] * 9
    assert sorted(run.results["epochs"]["done"] for run in runs) == [2] + [4] * 8  # Joint's cover both tasks.


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["ratio", "--ratios", 1], "below 1"),
        (["methods", "--methods", "ewc"], "unknown method 'ewc'"),
        (["order", "--ratios", 0.5], "is for `study ratio`"),
        (["order", "--seed_everything", 1], "Use --seeds"),
    ],
)
def test_wrong_settings_are_refused_before_any_fit(args, cause, launched, capsys):
    assert cause in refusal(capsys, "study", *args)
    assert not launched


def test_a_faulty_config_stops_the_study_at_once(launched):
    assert cli("study", "methods", "--model.backbone", "nothing") == 1
    assert len(launched) == 1
    assert cli("study", "methods", "--methods", "joint", "--seeds", 0, *SHARED) == 0


def test_a_study_of_the_last_release_goes_on(launched, capsys):
    """Its record has the flags, with each config file and each list as JSON text."""
    Path("x.yaml").write_text("data: {batch_size: 16}")
    shared = flags({"config": "x.yaml", **SMALL, "data.tasks": TASKS[:1], "model.pack": None})
    study = ["study", "ratio", "--ratios", 0.5, "--seeds", 0, *shared]
    refusal(capsys, *study, "--trainer.max_epochs", 1)
    old = [
        ["--config", '{"data": {"batch_size": 16}}'],
        *([flag, text] for flag, text in pairwise(shared[2:-2]) if flag.startswith(("--model", "--data"))),
        ["--model", '{"init_args": {"pack": null}}'],
    ]
    Path("runs/ratio/study.json").write_text(json.dumps({"format_version": 1, "settings": old}))
    assert "other settings" in refusal(capsys, *study, "--data.batch_size", 8)
    assert cli(*study) == 0


def test_a_study_works_from_python_and_takes_classes(launched):
    small = {**SMALL, "model.epochs": 1, "data.tasks": TASKS[:1]}
    runs = packlight.study("methods", out="own", seeds=[3], methods=["joint", packlight.FineTune], **small)
    assert [(run.name, run.results["method"]) for run in runs] == [
        ("FineTune/seed3", "FineTune"),
        ("joint/seed3", "JointTraining"),
    ]


def test_ctrl_c_says_how_a_study_goes_on(monkeypatch, capsys):
    monkeypatch.setattr(studies, "fit_here", lambda _: signal.raise_signal(signal.SIGINT))
    assert cli("study", "ratio", *SHARED) == 130
    assert "The same command continues the study." in capsys.readouterr().err

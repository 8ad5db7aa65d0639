import copy
import json
import os
from pathlib import Path

import pytest
import yaml
from support import CONFIGS, cli, pack_of, refusal, results, write_images

CONFIG = """\
model:
  class_path: packlight.PackNetTask
  init_args:
    backbone_args: {widths: [4]}
    epochs: "1"
    lr: 1e-3
    optimizer_args: {weight_decay: 5e-4}
    overrides: [{task: 2024, phase: retrain, epochs: 2}]
    retrain_epochs: 0
data:
  image_size: 8
  tasks:
    - {name: 2024, root: ~/images/pets, classes: [007, no]}
    - {name: 1.10, root: ~\\images\\pets}  # Café
trainer:
  default_root_dir: ~/run
"""


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_configs_as_people_save_them(encoding, newline):
    os.environ["HOME"] = str(Path("home").absolute())
    write_images("home/images/pets", ["007", "7", "no"], 3)
    Path("config.yaml").write_text(CONFIG, encoding, newline=newline)
    assert cli("fit", "--config=config.yaml") == 0
    assert pack_of("home/run").tasks == ["2024", "1.10"]
    assert pack_of("home/run").classes("2024") == ["007", "no"]
    assert results("home/run")["epochs"]["planned"] == 4
    assert cli("test", "--ckpt_path", "~/run/last.ckpt") == 0
    assert cli("fit", "--config", "~/run/config.yaml", "--trainer.default_root_dir", "again") == 0
    assert pack_of("again").task("1.10").seal == pack_of("home/run").task("1.10").seal


@pytest.mark.parametrize("as_file", [False, True])
def test_a_later_list_replaces_an_earlier_one_of_the_same_length(as_file, capsys):
    first = {"overrides": "[{task: a, lr: 0.5}]", "tasks": "[{name: a, source: digits, per_class: 2}]"}
    later = {"overrides": "[{epochs: 3}]", "tasks": "[{name: b, root: images}]"}
    text = "model: {{init_args: {{overrides: {overrides}}}}}\ndata: {{tasks: {tasks}}}"
    Path("first.yaml").write_text(text.format(**first))
    Path("later.yaml").write_text(text.format(**later))
    flags = ["--model.overrides", later["overrides"], "--data.tasks", later["tasks"]]
    with pytest.raises(SystemExit):
        cli(
            "fit",
            "--config",
            "first.yaml",
            *(["--config", "later.yaml"] if as_file else flags),
            "--print_config",
        )
    config = yaml.safe_load(capsys.readouterr().out)
    (task,), (override,) = config["data"]["tasks"], config["model"]["init_args"]["overrides"]
    assert {k: v for k, v in task.items() if v} == {"name": "b", "source": "folder", "root": "images"}
    assert {k: v for k, v in override.items() if v} == {"epochs": 3}


@pytest.mark.parametrize("name", ["2024", "007", "1e3", "yes", "a: b", "[x]", "$(ls)"])
def test_names_in_flags_stay_text(name):
    tasks = [
        "--data.tasks",
        f"[{{name: {name if name.isalnum() else repr(name)}, source: digits, per_class: 2}}]",
    ]
    small = [*tasks, "--data.image_size", 8, "--model.epochs", 1]
    assert cli("fit", "--model", "Classifier", *small, "--trainer.default_root_dir", "2025") == 0
    assert pack_of("2025").tasks == [name]
    teacher = ["--model.teacher", "2025/pack.safetensors", "--model.teacher_task", name]
    assert cli("fit", "--model", "VIDStudent", *teacher, *small) == 0


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "holds no settings"),
        (b"data:\n\ttasks: []\n", "line 2"),
        (b"data: {}\ndata: {}\n", "'data' is set twice"),
        ("# Café\n".encode("cp1252"), "Save it as UTF-8"),
        (b"modle: {epochs: 1}\n", "modle"),
        (b"data: {root: photos}\n", "data.tasks is not"),
        (b"data: {tasks: [{root: x}]}\n", "name"),
        (
            b"model:\n  init_args:\n    clip_norm:\n",
            "model.clip_norm is empty. Give it a value, or leave it out",
        ),
        (b"model: {init_args: {prune_steps: null}}\n", "model.prune_steps is empty"),
        (b"model: {class_path: Classifier, init_args: {step_epochs: null}}\n", "leave it out for 30."),
        (
            b"model: {init_args: {teachers: [{teacher: self, dkd_beta: null}]}}\n",
            "teachers.dkd_beta is empty",
        ),
        (b"data: {memory_gb: null}\n", "data.memory_gb is empty"),
        (b"data: {tasks: [{name: a, source: null}]}\n", "data.tasks.source is empty"),
    ],
)
def test_a_faulty_config_is_answered_with_its_cause(content, cause, capsys):
    Path("x.yaml").write_bytes(content)
    assert cause in refusal(capsys, "fit", "--config", "x.yaml")


def test_sections_and_switches_may_be_empty():
    Path("x.yaml").write_text("model:\n  init_args:\n    # lr: 1\ndata:\n  # batch_size: 8\n")
    small = ["--data.tasks", "[{name: a, source: digits, per_class: 2}]", "--data.image_size", 8]
    small += ["--model.epochs", 1, "--model.retrain_epochs", 0]
    Path("y.yaml").write_text("model: {init_args: {pretrained: null}}\ndata: {split_seed: null}\n")
    empty = ["--config", "x.yaml", "--config", "y.yaml"]
    assert cli("fit", *small, *empty, "--trainer.default_root_dir", "empty") == 0
    assert results("empty")["epochs"]["planned"] == 1
    assert pack_of("empty").tasks == ["a"]


def test_shipped_configs_are_found_by_name_from_any_folder(capsys):
    assert cli("configs", "digits") == 0
    assert capsys.readouterr().out == (CONFIGS / "digits.yaml").read_text()
    assert "'digits'" in refusal(capsys, "configs", "digit")
    short = ["--data.image_size", 8, "--model.epochs", 1, "--model.retrain_epochs", 0]
    assert cli("fit", "--config", "configs/digits.yaml", *short, "--trainer.default_root_dir", "run") == 0
    assert len(pack_of("run").tasks) == 3


def test_parsing_copies_in_proportion_to_the_number_of_tasks(monkeypatch, capsys):
    real, copied = copy._reconstruct, []
    monkeypatch.setattr(copy, "_reconstruct", lambda *args, **more: copied.append(1) or real(*args, **more))

    def copies(count):
        copied.clear()
        tasks = [{"name": f"t{n}", "root": f"r{n}"} for n in range(count)]
        with pytest.raises(SystemExit):
            cli("fit", "--data.tasks", json.dumps(tasks), "--print_config")
        parsed = yaml.safe_load(capsys.readouterr().out)["data"]["tasks"]
        assert [{key: task[key] for key in ("name", "root")} for task in parsed] == tasks
        return len(copied)

    assert 0 < copies(60) <= 3 * copies(20)

import json
import os
import re
import sys
from pathlib import Path

import pytest
import yaml
from support import CONFIGS, cli, fit_args, pack_of, refusal, results, write_images

from packlight.runs.config import Config
from packlight.yaml_text import parse_yaml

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
    assert (
        cli(
            "fit",
            "--config",
            "first.yaml",
            *(["--config", "later.yaml"] if as_file else flags),
            "--print_config",
        )
        == 0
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
    teacher += ["--model.losses", "{vid: 1}"]  # Its logits are near chance.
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


def printed_config(capsys, *args):
    assert cli("fit", *args, "--print_config") == 0
    return yaml.safe_load(capsys.readouterr().out)


@pytest.mark.filterwarnings("error:LightningCLI")
def test_printing_the_config_gives_no_warning(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["packlight", "fit", "--print_config"])
    assert printed_config(capsys)["seed_everything"] == 0


def test_parsing_takes_calls_in_proportion_to_the_number_of_tasks_and_classes(capsys):
    def calls(count):
        names, made = [f"t{n}" for n in range(count)], []
        tasks = [{"name": name, "root": name, "per_class": 3} for name in names]
        tasks[0]["classes"] = names
        given = {"data.tasks": tasks, "data.order": names, "model.lr": [1] * count}
        sys.setprofile(lambda *_: made.append(None))
        try:
            config = Config((name, json.dumps(value)) for name, value in given.items()).as_dict()
        finally:
            sys.setprofile(None)
        assert [task["name"] for task in config["data"]["tasks"]] == config["data"]["order"] == names
        return len(made)

    calls(1)
    none, some, many = calls(1), calls(40), calls(160)
    assert many - none <= 4.3 * (some - none)


def test_flags_add_to_lists_and_reach_into_mappings(capsys):
    Path("data.yaml").write_text("tasks: [{name: a, root: a}]")
    config = printed_config(
        capsys,
        *("--data", "data.yaml", "--data.tasks+", "{name: 007, root: b}", "--data.augment+=flip"),
        *("--data.tasks.per_class", 5),
        *("--model.optimizer_args.momentum", 0.8, "--model.init_args.optimizer_args.nesterov=true"),
        *("--trainer.callbacks+=Timer", "--trainer.callbacks.interval", "epoch", "--model", "LwF"),
    )
    assert [(one["name"], one["per_class"]) for one in config["data"]["tasks"]] == [("a", None), ("007", 5)]
    assert config["data"]["augment"] == ["flip"]
    assert config["model"]["init_args"]["optimizer_args"] == {"momentum": 0.8, "nesterov": True}
    assert config["trainer"]["callbacks"][0]["init_args"]["interval"] == "epoch"


def test_a_path_is_a_task_named_after_it(capsys):
    for folder in ("v1.2", "x/same", "y/same", "store"):
        Path(folder).mkdir(parents=True)
    Path("link").symlink_to("store")
    Path("x.yaml").write_text("data: {root: elsewhere, tasks: [{name: old}]}")
    paths = ["v1.2/", "a/cars.tar.gz", "007.csv", "x/same", "y/same", "link"]
    data = printed_config(capsys, *paths[:2], "--config", "x.yaml", *paths[2:])["data"]
    assert [task["name"] for task in data["tasks"]] == ["v1.2", "cars", "007", "x/same", "y/same", "link"]
    assert ([task["root"] for task in data["tasks"]], data["root"]) == (paths, None)
    assert "give the tasks once" in refusal(capsys, "fit", "link", "--data.tasks", "[{name: a}]")


def bomb(merges):
    template = "{{<<: [{}]}}" if merges else "[{}]"
    levels = (f"k{n + 1}: &a{n + 1} " + template.format(", ".join([f"*a{n}"] * 9)) for n in range(12))
    return "{k0: &a0 {x: y}, " + ", ".join(levels) + "}"


OVERSIZED = {
    "lists": "[" * 600 + "]" * 600,
    "mappings": '{"a": ' * 600 + "1" + "}" * 600,
    "itself": "&a [*a]",
    "aliases": bomb(merges=False),
    "merges": bomb(merges=True),
    "chain": "[&a0 [], " + ", ".join(f"&a{n + 1} [*a{n}]" for n in range(500)) + "]",
}


@pytest.mark.parametrize("kind", OVERSIZED)
def test_oversized_yaml_is_refused_wherever_it_is_given(kind, capsys):
    text = OVERSIZED[kind]
    Path("run").mkdir()
    Path("run/last.ckpt").touch()
    Path("run/config.yaml").write_text(f"model: {{init_args: {{backbone_args: {text}}}}}")
    flags = ["data.tasks", "model.backbone_args", "model.epochs", "trainer.devices", "slurm"]
    commands = [["fit", f"--{flag}", text] for flag in flags]
    commands += [["fit", flag, "run/config.yaml"] for flag in ("--config", "--data", "--trainer.logger")]
    for args in commands:
        assert re.search("deep|alias", error := refusal(capsys, *args)) and len(error) < 500
    assert "damaged" in refusal(capsys, "report", "run")


def test_aliases_of_a_usual_size_work():
    text = "a: &a {x: [1, 2]}\nb: {<<: *a, y: *a}"
    assert parse_yaml(text, "test") == yaml.safe_load(text)


def test_help_opens_with_the_usual_settings_and_lists_none_that_is_refused(capsys):
    with pytest.raises(SystemExit):
        cli("fit", "--help")
    printed = capsys.readouterr().out
    assert all(flag in printed[:1200] for flag in ("PATH", "--out", "--model.steps", "--data.image_size"))
    for section, flag in {
        "data": "--data.holdout",
        "model": "label_smoothing",
        "trainer": "--trainer.precision",
    }.items():
        assert f"--{section}.help" in printed
        with pytest.raises(SystemExit):
            cli("fit", f"--{section}.help")
        assert flag in (listed := capsys.readouterr().out)
    for name in ("max_steps", "min_steps", "val_check_interval", "overfit_batches"):
        assert name not in listed
        assert f"{name} is not supported" in refusal(capsys, *fit_args("run", {f"trainer.{name}": 1}))

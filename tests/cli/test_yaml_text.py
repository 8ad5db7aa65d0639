import json
import os
import random
from pathlib import Path

import pytest
import yaml
from support import ON_A_BASE, cli, fit, fit_args, pack_of, refusal, results, write_images

from packlight.images.listing import composed
from packlight.yaml_text import dump_yaml, parse_yaml

PIECES = [
    *"🐦𐀀\x85\u2028\u2029\ufeff\uffff\u0301\u200d\u202e\x01\x1b\x7f\x9f\xa0\t\n\r \"'#:,&*!|>%@`-?[]{}=é鳥",
    *("\udce9", "\\u0041", "${x}", "null", "1e3", "007", "no", "---"),
]
WORDS = [
    "~",
    "Null",
    "#1",
    "1e3",
    "1_0e3",
    "${x}",
    "007",
    "[a]",
    "a: b",
    "a:",
    "<<",
    "=",
    "0x_",
    "2020-01-01",
]


def texts(seed, count):
    chance = random.Random(seed)
    drawn = ("".join(chance.choices(PIECES, k=chance.randint(1, 6))) for _ in range(count))
    return [text for text in dict.fromkeys(drawn) if text.strip() not in ("", "null")]


def written(value, form):
    """As programs write configs: JSON with and without escapes, and YAML."""
    return dump_yaml(value) if form == "yaml" else json.dumps(value, ensure_ascii=form == "ascii")


@pytest.mark.parametrize("form", ["ascii", "raw", "yaml"])
def test_any_text_is_read_as_it_was_written(form):
    value = {"names": [*texts(0, 1000), *WORDS, "null", "\0", " ".join(PIECES) * 3]}
    assert parse_yaml(written(value, form), "test") == value
    assert form != "yaml" or yaml.safe_load(written(value, form)) == value


def test_any_name_gets_through_the_parser_in_every_place(capsys):
    names = [*texts(1, 10), *WORDS]
    given = {
        "data.tasks": [{"name": name, "root": name, "classes": [name, "null"]} for name in names],
        "data.order": names,
        "model.update": names,
        "model.overrides": [{"task": name} for name in names],
        "model.teachers": [{"teacher": name, "task": name, "teacher_task": name} for name in names],
    }
    assert (
        cli("fit", *(f"--{flag}={written(value, 'raw')}" for flag, value in given.items()), "--print_config")
        == 0
    )
    config = yaml.safe_load(capsys.readouterr().out)
    for flag, entries in given.items():
        section, key = flag.split(".")
        found = config[section].get("init_args", config[section])[key]
        for entry, parsed in zip(entries, found, strict=True):
            assert entry == (parsed if isinstance(entry, str) else {key: parsed[key] for key in entry})


def test_names_and_paths_survive_a_stopped_run_and_its_config():
    everything = "".join(piece for piece in PIECES if "\\" not in piece)
    names, classes = ["birds 🐦", "null", everything], [composed(f"x{everything}"), "null", "~", "1e3"]
    root, run = write_images(f"images {everything}", classes, 2), f"run {everything}".replace("\udce9", "")
    tasks = [{"name": name, "root": str(root), "classes": classes} for name in names]
    overrides = [{"task": everything, "phase": "train", "epochs": 2}]
    config = {"model": {"init_args": {"overrides": overrides}}, "data": {"tasks": tasks}}
    Path("x.yaml").write_text(json.dumps(config))
    fit(run, {**ON_A_BASE, "config": "x.yaml", "data.tasks": ..., "model.epochs": 1, "trainer.max_epochs": 1})
    assert cli("fit", "--ckpt_path", f"{run}/last.ckpt", "--model.allow_import", "true") == 0
    assert cli("test", "--ckpt_path", f"{run}/last.ckpt", "--model.allow_import", "true") == 0
    assert cli("fit", "--config", f"{run}/config.yaml", "--trainer.default_root_dir", "#again") == 0
    for folder in (run, "#again"):
        assert results(folder)["classes"] == dict.fromkeys(names, classes)
        assert results(folder)["epochs"]["done"] == 4
        assert {task: pack_of(folder).classes(task) for task in pack_of(folder).tasks} == results(folder)[
            "classes"
        ]
    assert cli("report", run) == 0


@pytest.mark.parametrize(
    "update", [["--model.update", "[007]"], ["--model.update", "007"], ["--config", "x.yaml"]]
)
def test_the_names_to_update_stay_text(update, capsys):
    Path("x.yaml").write_text("model: {init_args: {update: 007}}")
    assert cli("fit", *update, "--print_config") == 0
    assert yaml.safe_load(capsys.readouterr().out)["model"]["init_args"]["update"] == ["007"]


def test_a_folder_may_be_called_null_or_be_the_home():
    os.environ["HOME"] = str(Path("home").absolute())
    write_images("home/null")
    fit("run", {"data.tasks": [{"name": "a", "root": "null"}], "data.root": "~"})
    assert pack_of("run").classes("a") == ["cat", "dog"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"data.tasks": "[{name: a\x85b, source: digits}]"}, "Write it as \\u0085"),
        ({"data.tasks": "[{name: 'a \u2028 b', source: digits}]"}, "Write it as \\u2028"),
        ({"data.tasks": "[{name: a, root: caf\udce9}]"}, "Write it as \\udce9"),
        ({"trainer.default_root_dir": "caf\udce9"}, "not UTF-8"),
        ({"data.tasks": [{"name": "a", "root": "a\0"}]}, "no file can be called"),
    ],
)
def test_text_that_cannot_survive_is_refused(settings, cause, capsys):
    assert cause in refusal(capsys, *fit_args("run", settings))

"""The real client runs offline, and its record files are read back."""

import json
import os
import struct
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import yaml
from support import (
    CONFIGS,
    TRUSTED_CKPT,
    fit_args,
    fork,
    forked,
    logged_in_two_fits,
    pack_bytes,
    results,
    start,
    wait_for,
    write_images,
)
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
from wandb_server import wandb_server

BLOCK, HEADER = 32768, 7


def records(file):
    """A .wandb file is a LevelDB log: blocks of fragments, each with a checksum, a length and a kind."""
    content, offset, parts = file.read_bytes(), HEADER, b""
    while offset + HEADER <= len(content):
        if BLOCK - offset % BLOCK < HEADER:
            offset += BLOCK - offset % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", content, offset)
        parts += content[offset + HEADER : offset + HEADER + length]
        offset += HEADER + length
        if kind in (1, 4):  # A whole record, or its last fragment.
            yield Record.FromString(parts)
            parts = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.fixture(autouse=True)
def offline(isolated):
    os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    os.environ |= {f"WANDB_{kind}_DIR": str(Path(kind).absolute()) for kind in ("DATA", "CACHE", "CONFIG")}


def test_a_resumed_sequence_is_one_run_with_config_curves_table_and_pack():
    first = forked(*fit_args("run", {"config": CONFIGS / "wandb.yaml", "trainer.max_epochs": 4}))
    assert first.returncode == 0, first.stderr
    second = forked("fit", *TRUSTED_CKPT, "run/last.ckpt")
    assert second.returncode == 0, second.stderr

    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    logged = [record for file in files for record in records(file)]
    assert len(files) == 2
    assert len({record.run.run_id for record in logged if record.HasField("run")}) == 1

    config = {k: v for record in logged for k, v in values(record.config.update).items()}
    assert config["model"]["init_args"]["epochs"] == 2

    history = [values(record.history.item) for record in logged if record.HasField("history")]
    steps = [row["trainer/global_step"] for row in history]
    assert steps == sorted(steps)
    for name, task in results("run")["tasks"].items():
        assert sum(f"{name}/train_loss" in row for row in history) == 3
        assert [row[f"{name}/top1"] for row in history if f"{name}/top1" in row][-1] == task["top1"]

    table = json.loads(next(files[1].parent.rglob("accuracy*.table.json")).read_text())
    assert table["columns"] == ["after", "a", "b", "c"]
    assert table["data"][-1] == ["c", *results("run")["accuracy_matrix"]["c"].values()]

    cells, per_class = (
        json.loads(next(files[1].parent.rglob(f"{name}*.table.json")).read_text())
        for name in ("confusion", "per_class")
    )
    assert per_class["columns"] == ["task", "class", "precision", "recall", "samples", "predictions"]
    for name, task in results("run")["tasks"].items():
        hits = sum(count for own, label, guess, count in cells["data"] if own == name and label == guess)
        recalled = sum(row[3] * row[4] for row in per_class["data"] if row[0] == name)
        assert hits / task["samples"] == task["top1"] == pytest.approx(recalled / task["samples"])

    pack = [record.artifact for record in logged if record.artifact.type == "model"][-1]
    assert Path(pack.manifest.contents[0].local_path).read_bytes() == pack_bytes("run")


@pytest.mark.parametrize("mode", ["online", "offline"])
@pytest.mark.long
def test_the_server_gets_every_step_of_a_killed_and_resumed_run(mode):
    with wandb_server() as (address, histories):
        os.environ |= {"WANDB_MODE": mode, "WANDB_BASE_URL": address, "WANDB_API_KEY": "0" * 40}
        settings = {"config": CONFIGS / "wandb.yaml", "trainer.callbacks": ["support.Dawdle"]}
        process = start(*fit_args("run", settings), output="log")
        wait_for("waiting", process)
        process.terminate()
        process.join(60)
        second = forked("fit", *TRUSTED_CKPT, "run/last.ckpt")
        assert second.returncode == 0, second.stderr
        if mode == "offline":
            sync = [sys.executable, "-m", "wandb", "sync", *Path("run/wandb").glob("offline-run-*")]
            subprocess.run(sync, env=os.environ | {"WANDB_MODE": "online"}, timeout=100)
    (lines,) = histories.values()
    history = [json.loads(lines[number]) for number in range(len(lines))]
    assert [row["_step"] for row in history] == list(range(len(history)))
    epochs = [row["epoch"] for row in history if any(key.endswith("/train_loss") for key in row)]
    assert epochs == list(range(9))


def test_from_python_a_new_logger_goes_on_in_the_checkpoints_run():
    process = fork(logged_in_two_fits, str(Path.cwd()), dict(os.environ))
    process.join(100)
    assert process.exitcode == 0
    epochs = defaultdict(list)
    for file in sorted(Path("wandb").glob("offline-run-*/*.wandb")):
        rows = (values(record.history.item) for record in records(file))
        for row in (row for row in rows if "a/train_loss" in row):
            epochs[file.stem].append(row["epoch"])
    assert [sorted(own) for own in epochs.values()] == [[0, 1]]


def test_the_sweep_files_command_reports_its_metric():
    sweep = yaml.safe_load((CONFIGS / "sweeps/ratio.yaml").read_text())
    point = {name: {"value": p.get("value") or p["values"][-1]} for name, p in sweep["parameters"].items()}
    macros = {"${program}": [], "${args}": create_sweep_command_args({"args": point})["args"]}
    write_images("data/train", [f"c{n:02}" for n in range(30)], 2)
    short = ["--model.epochs=1", "--model.retrain_epochs=0", "--trainer.default_root_dir=run"]
    done = forked(*[arg for part in sweep["command"] for arg in macros.get(part, [part])], *short)
    assert done.returncode == 0, done.stderr
    assert (results("run")["seed"], results("run")["tasks"]["apple-bottle"]["prune_ratio"]) == (2, 0.9)
    logged = records(next(Path("run/wandb").glob("offline-run-*/*.wandb")))
    summary = {k: v for record in logged for k, v in values(record.summary.update).items()}
    assert summary[sweep["metric"]["name"]] == results("run")["mean_top1"]

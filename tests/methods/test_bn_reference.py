import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    CONFIGS,
    TASKS,
    cli,
    fit,
    fit_args,
    images_of,
    logits,
    pack_bytes,
    pack_of,
    refusal,
    results,
)

from packlight.data.tasks import TaskSpec, select_tasks
from packlight.norm import ReferenceBatchNorm
from packlight.norm.monitor import Monitor

SETTINGS = {"model": "BNReference", "data.tasks": TASKS[:1]}


def last_row(run):
    return list(csv.DictReader(Path(run, "metrics.csv").read_text().splitlines()))[-1]


def test_the_reference_layer_trains_the_network_that_torchs_does(monkeypatch):
    calls, forward = [], ReferenceBatchNorm.forward
    monkeypatch.setattr(ReferenceBatchNorm, "forward", lambda self, x: calls.append(1) or forward(self, x))
    theirs = fit("torch", {**SETTINGS, "model.layer": "torch"})
    assert not calls
    ours = fit("reference", SETTINGS)
    assert calls
    torch.testing.assert_close(logits(ours, "a"), logits(theirs, "a"), atol=1e-4, rtol=0)
    assert 0 < float(last_row(ours)["bn_difference"]) < 1e-4
    fit("resumed", {**SETTINGS, "trainer.max_epochs": 1})
    assert cli("fit", "--ckpt_path", "resumed/last.ckpt") == 0
    assert pack_bytes("resumed") == pack_bytes(ours)


def test_without_normalisation_the_pack_loads_and_percentiles_are_its_own():
    run = fit(
        "run", {**SETTINGS, "model.layer": "none", "model.watch": ["block2.conv"], "model.watch_channel": 3}
    )
    pack, seen = pack_of(run), []
    network = pack.network("a")
    assert not any("running" in key for key in network.state_dict())
    network.backbone.block2.conv.register_forward_hook(
        lambda _, __, output: seen.append(output[:, 3].clone())
    )
    with torch.no_grad():
        network(images_of(select_tasks([TaskSpec(**TASKS[0])], None)[0].splits["val"], pack, "a"))
    logged = [float(last_row(run)[f"p{p}_block2.conv"]) for p in (15, 50, 85)]
    assert logged == pytest.approx(np.percentile(seen[0], [15, 50, 85]), abs=1e-5)


def test_drift_is_in_running_deviations_and_log_variance():
    layer, monitor = ReferenceBatchNorm(1, eps=1e-12), Monitor()
    layer.running_var.fill_(4)
    with monitor.watching(layer):
        layer(torch.tensor([[5.0], [7.0]]))
    assert monitor.summary() == pytest.approx(
        {"difference": 0, "mean_drift": 3, "variance_drift": np.log(4)}, abs=1e-6
    )


def test_the_papers_experiment_is_faster_with_batchnorm():
    for layer in ("reference", "none"):
        small = [
            "--data.tasks",
            "[{name: digits, source: digits}]",
            "--model.epochs",
            2,
            "--model.layer",
            layer,
        ]
        assert (
            cli(
                "fit",
                "--config",
                CONFIGS / "batchnorm-mnist.yaml",
                *small,
                "--trainer.default_root_dir",
                layer,
            )
            == 0
        )
        assert float(last_row(layer)["p15_block3.norm"]) < float(last_row(layer)["p85_block3.norm"])
    assert results("reference")["mean_top1"] > results("none")["mean_top1"] + 0.3


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model.watch": ["block3.nrom"]}, "nearest are 'block3.norm'"),
        ({"model.watch_channel": 16}, "has 16 channels"),
        ({"model.percentiles": [150]}, "from 0 to 100"),
        (
            {"model.backbone": "test_vit", "model.backbone_args": ..., "data.image_size": 32},
            "has no BatchNorm",
        ),
    ],
)
def test_wrong_settings(settings, cause, capsys):
    assert cause in refusal(capsys, *fit_args("run", {**SETTINGS, **settings}))

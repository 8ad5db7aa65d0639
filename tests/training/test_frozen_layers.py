"""What a user's factory froze stays as it was, under every method."""

import pytest
import torch
from support import TASKS, TRUSTED_CKPT, TWO_RANKS, cli, fit, pack_bytes, pack_of, published_net, results

from packlight import load_pack


def partly_frozen(pretrained=False, whole=False):
    network = published_net(pretrained=True)
    (network if whole else network.block1).requires_grad_(False)
    network.block2.norm.eval()
    return network


FROZEN = {"model.backbone": "frozen.partly_frozen", "model.backbone_args": ...}


@pytest.fixture(autouse=True)
def importable(isolated, tmp_path):
    (tmp_path / "frozen.py").write_text(f"from training.{__name__.rpartition('.')[2]} import partly_frozen")


def changed(run, task):
    start = partly_frozen().state_dict()
    state = load_pack(run / results(run)["tasks"][task]["pack"]).state(task)
    return {key for key, tensor in state.items() if not torch.equal(tensor, start[key])}


@pytest.mark.parametrize(
    "settings",
    [
        {"model.norm": "per_task", "model.masks": True, "model.mask_lr": 0.5},
        {"model.pretrained": True, "model.mask_lr": 0.5, "model.frozen_statistics": False},
        {"model.norm": "per_task", **TWO_RANKS},
        {"model": "Classifier", "data.tasks": TASKS[2:], "model.optimizer": "Muon"},
        {"model": "BNReference", "data.tasks": TASKS[2:]},
        {"model": "IndividualNetworks"},
        {"model": "LwF"},
    ],
    ids=["masks", "base", "ddp", "classifier", "batchnorm", "individual", "lwf"],
)
def test_frozen_layers_are_not_trained_pruned_masked_or_recalibrated(settings):
    moved = changed(fit("run", {**FROZEN, **settings}), "c")
    assert not [key for key in moved if key.startswith(("block1.", "block2.norm.running"))]
    assert {"block2.conv.weight", "block2.norm.weight", "block3.norm.running_mean"} <= moved


@pytest.mark.parametrize("whole", [False, True])
def test_such_a_run_resumes_and_takes_a_task_later(whole):
    settings = {**FROZEN, "model.backbone_args": {"whole": whole}, "model.prune_ratio": 0.5}
    fit("old", {**settings, "data.tasks": TASKS[:2], "trainer.max_epochs": 4})
    assert cli("fit", *TRUSTED_CKPT, "old/last.ckpt") == 0
    new = fit("new", {**settings, "data.tasks": TASKS[2:], "model.pack": "old/pack.safetensors"})
    assert pack_bytes(new) == pack_bytes(fit("whole", settings))
    assert len(pack_of(new).contents.weights) == (0 if whole else 2)
    assert bool(changed(new, "c")) != whole
    assert cli("inspect", new / "pack.safetensors") == cli("report", new) == 0

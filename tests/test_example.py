"""A method from outside the package gets the command line, resuming, DDP and reports."""

import shutil
from pathlib import Path

import pytest
import torch
from support import DROPOUT_NET, ROOT, TRUSTED_CKPT, TWO_RANKS, WITNESS, cli, fit, pack_bytes, pack_of

from packlight.report.runs import load_run

EWC = {"model": "examples.ewc.EWC", "model.lr": 0.03}


@pytest.fixture(autouse=True)
def in_the_working_folder(isolated):
    shutil.copytree(ROOT / "examples", "examples")


def test_it_is_short():
    assert len((ROOT / "examples/ewc.py").read_text().splitlines()) <= 50


def test_it_holds_weights_resumes_exactly_and_is_reported():
    def moved(strength):
        run = fit(f"{strength}", {**EWC, **WITNESS, "model.strength": strength})
        first, last = (
            torch.load(run / f"{task}-rank0.pt")["backbone"]["block2.conv.weight"] for task in "ac"
        )
        return (last - first).norm()

    assert moved(5000) < moved(0) / 2
    assert load_run("5000").curves()["train_penalty"].notna().tolist() == [False] * 2 + [True] * 4
    fit("stopped", {**EWC, "model.strength": 5000, "trainer.max_epochs": 3})
    assert cli("fit", *TRUSTED_CKPT, "stopped/last.ckpt") == 0
    assert pack_bytes("stopped") == pack_bytes("5000")
    assert cli("report", "0", "5000") == 0
    assert "EWC, strength 5000" in Path("report.html").read_text()


def test_two_ranks_agree():
    run = fit("run", {**EWC, **DROPOUT_NET, **WITNESS, **TWO_RANKS})
    torch.testing.assert_close(*(torch.load(run / f"c-rank{rank}.pt") for rank in (0, 1)), rtol=0, atol=0)
    assert pack_of(run).tasks == ["a", "b", "c"]
    assert load_run(run).curves()["train_penalty"].max() > 0

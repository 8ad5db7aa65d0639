"""`16-mixed`, with a real scaler on the CPU: steps in parts, skipped steps and clipping."""

import pytest
import torch
from support import (
    ON_A_BASE,
    TASKS,
    TRUSTED_CKPT,
    WITNESS,
    cli,
    fit,
    fit_args,
    logits,
    pack_bytes,
    refusal,
    unchanged,
)
from torch import nn

from packlight.training.optimizers import clip_gradients, optimizer_with_adam, unscale_gradients
from packlight.training.schedule import Phase

# So high that the first steps of a task overflow.
SCALER = {"class_path": "torch.amp.GradScaler", "init_args": {"device": "cpu", "init_scale": 2.0**22}}
HALF = {"precision": "16-mixed", "device": "cpu", "scaler": SCALER}
SCALED = {"trainer.precision": ..., "trainer.plugins": [{"class_path": "MixedPrecision", "init_args": HALF}]}


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "Muon"])
@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("overflowing", [0, 1])
def test_an_overflow_in_one_part_skips_both_and_other_steps_are_the_unscaled_ones(name, clips, overflowing):
    def trained(scaler, steps):
        torch.manual_seed(0)
        weights = [nn.Parameter(torch.randn(4, 4)) for _ in range(2)]
        phase = Phase("t", "train", 1, 0.1, optimizer=name)
        optimizer = optimizer_with_adam(phase, weights, [], [{"params": weights[1:], "own_lr": 0.1}])
        for overflows in steps:
            optimizer.zero_grad()
            scaler.scale(sum(weight.sin().sum() for weight in weights)).backward()
            weights[overflowing].grad[0, 0] *= torch.inf if overflows else 1
            if clips:  # As Lightning and then the module do.
                if not optimizer._step_supports_amp_scaling:
                    scaler.unscale_(optimizer)
                unscale_gradients(optimizer, scaler)
                clip_gradients(optimizer, 1.0)
            scaler.step(optimizer)
            scaler.update()
        return weights

    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    found = trained(scaler, [True, False, True, False])
    torch.testing.assert_close(found, trained(torch.amp.GradScaler("cpu", enabled=False), [False, False]))
    assert scaler.get_scale() == 256


def test_a_task_on_a_base_inherits_no_scale_and_resumes_with_its_own():
    settings = {**ON_A_BASE, **SCALED, **WITNESS, "data.tasks": TASKS[:2], "model.epochs": 4}
    both, alone = fit("both", settings), fit("alone", {**settings, "data.order": ["b"]})
    assert torch.load(both / "last.ckpt")["MixedPrecision"]["scale"] < 2**22
    assert torch.equal(logits(both, "b"), logits(alone, "b"))
    assert unchanged(both) == [True] * 2
    fit("resumed", {**settings, "trainer.max_epochs": 2})
    assert cli("fit", *TRUSTED_CKPT, "resumed/last.ckpt") == 0
    assert pack_bytes("resumed") == pack_bytes(both)


@pytest.mark.parametrize("precision", [SCALED, {"trainer.precision": "bf16-mixed"}])
def test_the_trainers_own_clipping_works_with_a_fused_optimiser(precision):
    settings = {**precision, "data.tasks": TASKS[:1], "model.epochs": 4}
    ours = fit("ours", {**settings, "model.clip_norm": 0.3})
    assert pack_bytes(fit("theirs", {**settings, "trainer.gradient_clip_val": 0.3})) == pack_bytes(ours)


def test_lbfgs_is_refused_before_training(capsys):
    assert "LBFGS cannot train" in refusal(capsys, *fit_args("run", {**SCALED, "model.optimizer": "LBFGS"}))

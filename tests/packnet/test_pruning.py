import pytest
import torch

from packlight.packnet.masks import WeightMasks
from packlight.packnet.pruning import smallest, task_ratios
from packlight.training.schedule import Phase, Schedule


@pytest.mark.parametrize("seed", range(20))
def test_pruning_takes_an_exact_count_in_stable_order(seed, monkeypatch):
    monkeypatch.setattr("packlight.packnet.pruning._BLOCK", [1, 24, 36, 100][seed // 5])
    torch.manual_seed(seed)
    weight = torch.randint(-3, 4, (4, 3, 2, 2)).to([torch.float32, torch.bfloat16][seed % 2])  # Many ties.
    candidates = torch.rand(weight.shape) < 0.7
    count = int(torch.randint(int(candidates.sum()) + 1, ()))
    flat = weight.flatten().tolist()
    expected = sorted(candidates.flatten().nonzero().flatten().tolist(), key=lambda i: abs(flat[i]))[:count]
    chosen = smallest(weight.contiguous(memory_format=torch.channels_last), candidates, count)
    assert chosen.flatten().nonzero().flatten().tolist() == sorted(expected)


def test_equal_shares():
    assert task_ratios(None, 3, reserve=1) == [3 / 4, 2 / 3, 1 / 2]
    assert task_ratios(None, 2, reserve=0) == [1 / 2, 0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_masks_hold_against_nan_in_channels_last(dtype):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(4, 3, 2, 2, dtype=dtype).to(memory_format=torch.channels_last))
    before, trainable = weight.detach().clone(), torch.rand(weight.shape) < 0.5
    mask = WeightMasks([(weight, trainable)])
    weight.grad = torch.full_like(weight, torch.nan)
    weight.data.fill_(torch.inf)
    mask.mask_gradients()
    mask.restore()
    assert torch.equal(weight.grad.nan_to_num(1), trainable.to(dtype))
    assert torch.equal(weight, torch.where(trainable, torch.inf, before))


def test_the_schedule_passes_over_phases_without_epochs():
    lengths = {("a", "train"): 2, ("a", "retrain"): 0, ("b", "train"): 0, ("b", "retrain"): 1}
    schedule = Schedule([Phase(*key, epochs, lr=1) for key, epochs in lengths.items()])
    located = [(phase.task, phase.name, epoch) for phase, epoch in map(schedule.locate, range(3))]
    assert located == [("a", "train", 0), ("a", "train", 1), ("b", "retrain", 0)]


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("cosine", lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)),
        ("linear", lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 12)),
        ("step", lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 5)),
    ],
)
def test_learning_rates_follow_torchs_schedulers(name, oracle):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    scheduler, phase = oracle(optimizer), Phase("a", "train", 12, 0.3, name, step_epochs=5)
    for epoch in range(12):
        assert phase.lr * phase.decay_at(epoch) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()

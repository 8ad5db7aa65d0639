"""Pruning by exact count, and the ratios that share a network out."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from packlight.errors import require

_BLOCK = 1 << 20


def pruned_count(candidates: int, ratio: float) -> int:
    """How many of a layer's candidates go. One always stays, or the layer would pass no signal."""
    return max(0, min(round(candidates * ratio), candidates - 1))


def smallest(weight: Tensor, candidates: Tensor, count: int, signed: bool = False) -> Tensor:
    """A CPU mask of exactly `count` candidates: those of least magnitude, or if `signed` the lowest.

    Ties go by position in the logical order, so every rank, device and memory format agrees.
    """
    chosen = torch.zeros_like(candidates)
    if count == 0:
        return chosen
    # By blocks of rows, so that the candidates' magnitudes are the only copy of a large layer.
    rows = max(1, _BLOCK // weight[0].numel())
    blocks = list(zip(weight.split(rows), candidates.split(rows), chosen.split(rows), strict=True))
    ranked = np.empty(int(candidates.count_nonzero()), _values(weight[:1], signed).dtype)
    filled = 0
    for values, eligible, _ in blocks:
        part = np.compress(eligible.numpy().reshape(-1), _values(values, signed))
        ranked[filled : filled + len(part)] = part
        filled += len(part)
    ranked.partition(count - 1)
    threshold = ranked[count - 1]
    ties = count - np.count_nonzero(ranked[:count] < threshold)
    for values, eligible, marks in blocks:
        magnitude, allowed, flat = (
            _values(values, signed),
            eligible.numpy().reshape(-1),
            marks.view(-1).numpy(),
        )
        flat[:] = allowed & (magnitude < threshold)
        tied = np.flatnonzero(allowed & (magnitude == threshold))[:ties]
        flat[tied] = True
        ties -= len(tied)
    return chosen


def _values(values: Tensor, signed: bool) -> np.ndarray:
    wide = torch.promote_types(values.dtype, torch.float32)
    values = values.detach().to("cpu", wide)
    return (values if signed else values.abs()).contiguous().numpy().reshape(-1)


def task_ratios(setting: float | Sequence[float] | None, tasks: int, reserve: int) -> list[float]:
    """One ratio a task, from one for all, a list, or None for equal shares with `reserve` left over."""
    if setting is None:
        return [left / (left + 1) for left in range(tasks + reserve - 1, reserve - 1, -1)]
    ratios = list(setting) if isinstance(setting, Sequence) else [setting] * tasks
    require(len(ratios) == tasks, f"prune_ratio lists {len(ratios)} ratios for {tasks} tasks.")
    for ratio in ratios:
        require(0 <= ratio < 1, f"prune_ratio must be at least 0 and below 1, not {ratio}.")
    return ratios


def first_starved(free: Sequence[int], ratios: Sequence[float]) -> int | None:
    """The index of the first task that would find no free weight, given each layer's free count."""
    for index, ratio in enumerate(ratios):
        if not any(free):
            return index
        free = [pruned_count(count, ratio) for count in free]
    return None


def steps_due(steps: int, batch: int, batches: int) -> int:
    """How many pruning steps come before this batch of retraining: one at once, and all by half way."""
    half = batches // 2
    return steps if batch >= half else 1 + (steps - 1) * batch // half


def ratio_at_step(ratio: float, step: int, steps: int) -> float:
    """The fraction pruned after `step` of `steps`, each of which takes the same share of what is left."""
    return ratio if step == steps else 1 - (1 - ratio) ** (step / steps)


def furthest_ratio(low: float, high: float, is_affordable: Callable[[float], bool]) -> float:
    """`high`, or else the furthest affordable ratio that six bisections find, or else `low`."""
    if is_affordable(high):
        return high
    for _ in range(6):
        middle = (low + high) / 2
        low, high = (middle, high) if is_affordable(middle) else (low, middle)
    return low

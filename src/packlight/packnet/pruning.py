"""Magnitude pruning by exact count, and the ratios that share a network out."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from packlight.errors import require


def pruned_count(candidates: int, ratio: float) -> int:
    """How many of a layer's candidates go. One always stays, or the layer would pass no signal."""
    return max(0, min(round(candidates * ratio), candidates - 1))


def smallest(weight: Tensor, candidates: Tensor, count: int) -> Tensor:
    """A CPU mask of exactly `count` candidates, those of least magnitude.

    Ties go by position in the logical order, so every rank, device and memory format agrees.
    """
    if count == 0:
        return torch.zeros_like(candidates)
    wide = torch.promote_types(weight.dtype, torch.float32)
    magnitude = weight.detach().to("cpu", wide).abs().contiguous().numpy().reshape(-1)
    eligible = candidates.numpy().reshape(-1)
    ranked = magnitude[eligible]
    ranked.partition(count - 1)
    threshold = ranked[count - 1]
    chosen = eligible & (magnitude < threshold)
    ties = np.flatnonzero(eligible & (magnitude == threshold))
    chosen[ties[: count - np.count_nonzero(chosen)]] = True
    return torch.from_numpy(chosen).view(weight.shape)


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

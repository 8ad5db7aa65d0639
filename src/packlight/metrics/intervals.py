"""How far a score may be from the truth, and whether two scores differ. Images of a group count together."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from packlight.metrics.names import METRICS, TOP1

_TAIL = 0.025  # On each side of a 95% interval.
_DRAWS = 400
Weighted = Callable[[np.ndarray], float]  # A score, given a weight for each image. NaN is undefined.


def interval(hits: np.ndarray, groups: np.ndarray) -> list[float]:
    """The 95% interval of the share of hits, given each image's group number.

    It is Clopper and Pearson's, for as many independent images as these are worth (Korn and Graubard, 1998).
    """
    from scipy.special import betaincinv, stdtrit

    sums, sizes = _by_group(hits, groups)
    images, count, share = len(hits), len(sizes), float(np.mean(hits))
    worth = images**2 / np.square(sizes).sum()  # If the images of a group all went alike.
    if 1 < count < images and 0 < share < 1:
        # With one more group that may go either way, or a good model's few mistakes would seem independent.
        spread = np.square(sums - share * sizes).sum() + np.square(sizes).mean() / 4
        freedom = (stdtrit(images - 1, _TAIL) / stdtrit(count - 1, _TAIL)) ** 2
        worth = np.clip(share * (1 - share) * images**2 / spread * freedom, worth, images)
    right, wrong = share * worth, (1 - share) * worth
    low = betaincinv(right, wrong + 1, _TAIL) if right else 0
    return [float(low), float(betaincinv(right + 1, wrong, 1 - _TAIL) if wrong else 1)]


def mean_interval(scores: Sequence[float], intervals: Sequence[Sequence[float]]) -> list[float]:
    """That of the mean of independent scores, whose margins add as variances do (Zou and Donner, 2008)."""
    below, above = np.linalg.norm(np.array(intervals) - np.array(scores)[:, None], axis=0) / len(scores)
    return [float(np.mean(scores) - below), float(np.mean(scores) + above)]


class Comparison(NamedTuple):
    """One model's score less another's, on the same images."""

    difference: float
    difference_interval: list[float]
    p_value: float

    def in_words(self, one: str, other: str, key: str = TOP1) -> str:
        metric = METRICS[key]
        change, low, high = map(metric.change, (self.difference, *self.difference_interval))
        unit = "points" if metric.is_share else f"in {metric.title}"
        found = f"{change} {unit} (95%: {low} to {high}, p = {self.p_value:.2g})"
        if self.p_value >= 2 * _TAIL:
            return f"{one} may be no different from {other}: {found}."
        is_better = (self.difference > 0) == metric.is_share
        return f"{one} is {'better' if is_better else 'worse'} than {other}: {found}."


def compare(hits: np.ndarray, others: np.ndarray, groups: np.ndarray) -> Comparison:
    """An exact test that swaps the two models within each group. For single images it is McNemar's.

    The interval adds a group that each model wins by chance, as Bonett and Price (2012) add an image.
    """
    from scipy.signal import fftconvolve
    from scipy.special import stdtrit
    from scipy.stats import binom

    leads, sizes = _by_group(np.asarray(hits, int) - np.asarray(others, int), groups)
    chances = np.ones(1)  # Of each sum of the leads that go to the first model.
    for lead, count in Counter(np.abs(leads[leads != 0]).astype(int).tolist()).items():
        own = np.zeros(lead * count + 1)
        own[::lead] = binom.pmf(np.arange(count + 1), count, 0.5)
        chances = fftconvolve(chances, own).clip(min=0)
    fewer = int(min(leads[leads > 0].sum(), -leads[leads < 0].sum()))
    usual = sizes.mean()
    leads, sizes = np.append(leads, [usual**0.5, -(usual**0.5)]), np.append(sizes, [usual, usual])
    centre = leads.sum() / sizes.sum()
    margin = stdtrit(len(sizes) - 1, _TAIL) * np.linalg.norm(leads - centre * sizes) / sizes.sum()
    ends = np.clip([centre + margin, centre - margin], -1, 1).tolist()
    return Comparison(
        float(leads.sum().round() / len(hits)), ends, float(min(2 * chances[: fewer + 1].sum(), 1))
    )


def resampled_interval(score: Weighted, groups: np.ndarray) -> list[float] | None:
    """The 95% interval of any score, by a bootstrap over groups. One group gives none."""
    found = [own for own in map(score, _draws(groups)) if not np.isnan(own)]
    return np.quantile(found, [_TAIL, 1 - _TAIL]).tolist() if found and groups.min() < groups.max() else None


def resampled_comparison(ours: Weighted, theirs: Weighted, groups: np.ndarray) -> Comparison | None:
    """By the same bootstrap, with both models on each draw."""

    def lead(weights: np.ndarray) -> float:
        return ours(weights) - theirs(weights)

    if (within := resampled_interval(lead, groups)) is None:
        return None
    leads = np.array([own for own in map(lead, _draws(groups)) if not np.isnan(own)])
    fewer = min((leads <= 0).sum(), (leads >= 0).sum())
    return Comparison(
        float(lead(np.ones(len(groups)))), within, float(min(2 * (fewer + 1) / (len(leads) + 1), 1))
    )


def upper_limit(ascending: Tensor, rate: float) -> float:
    """The value within which this share of further ones lie."""
    # Of m sorted values, a new one is below the k-th with probability k / (m + 1).
    values, count = ascending.double(), len(ascending)
    if (place := rate * (count + 1)) <= count:
        return float(values.quantile(max(place - 1, 0) / max(count - 1, 1)))
    tail = values[count // 2 :]  # Beyond the largest, the upper half goes on exponentially.
    return float(tail[-1] - (tail - tail[0]).mean() * math.log((count + 1) * (1 - rate)))


def _draws(groups: np.ndarray) -> Iterator[np.ndarray]:
    """How often each image is drawn, in each of the same few draws of as many groups."""
    chance, (names, numbers) = np.random.default_rng(0), np.unique(groups, return_inverse=True)
    for _ in range(_DRAWS):
        yield np.bincount(chance.integers(len(names), size=len(names)), minlength=len(names))[numbers]


def _by_group(values: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each group's sum and size."""
    numbers = np.unique(groups, return_inverse=True)[1]
    return np.bincount(numbers, values), np.bincount(numbers)

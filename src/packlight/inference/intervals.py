"""How far a score may be from the truth, and whether two scores differ. Images of a group count together."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_TAIL = 0.025  # On each side of a 95% interval.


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
    """One model's top-1 less another's, on the same images."""

    difference: float
    difference_interval: list[float]
    p_value: float

    def in_words(self, one: str, other: str) -> str:
        low, high = (f"{100 * end:+.1f}" for end in self.difference_interval)
        found = f"{100 * self.difference:+.1f} points (95%: {low} to {high}, p = {self.p_value:.2g})"
        if self.p_value >= 2 * _TAIL:
            return f"{one} may be no different from {other}: {found}."
        return f"{one} is {'better' if self.difference > 0 else 'worse'} than {other}: {found}."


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


def _by_group(values: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each group's sum and size."""
    numbers = np.unique(groups, return_inverse=True)[1]
    return np.bincount(numbers, values), np.bincount(numbers)

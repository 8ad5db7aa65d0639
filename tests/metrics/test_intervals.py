"""Intervals and the paired test, against SciPy and in simulations."""

import numpy as np
import pytest
from scipy import stats

from packlight.metrics.intervals import compare, interval, mean_interval

TRIALS = 1000


def simulated(random, share, count, size, alike):
    """Hits in groups of 1 to `size` images, whose hits have the correlation `alike`."""
    groups = np.repeat(np.arange(count), random.integers(1, size + 1, count))
    own = (
        random.beta(*np.array([share, 1 - share]) * (1 / alike - 1), count)
        if alike
        else np.full(count, share)
    )
    return random.random(len(groups)) < own[groups], groups


@pytest.mark.parametrize(("right", "count"), [(0, 7), (1, 1), (96, 100), (50, 50), (400, 1000)])
def test_without_groups_it_is_scipys_exact_interval(right, count):
    expected = stats.binomtest(right, count).proportion_ci()
    assert interval(np.arange(count) < right, np.arange(count)) == pytest.approx(expected)


@pytest.mark.parametrize("share", [0.6, 0.9, 0.97])
@pytest.mark.parametrize(
    ("count", "size", "alike"), [(100, 1, 0), (16, 40, 0.3), (8, 40, 0.6), (60, 8, 0.5), (40, 10, 0)]
)
def test_it_covers_the_truth(share, count, size, alike):
    random = np.random.default_rng(0)
    ends = np.array([interval(*simulated(random, share, count, size, alike)) for _ in range(TRIALS)])
    covered = np.mean((ends[:, 0] <= share) & (share <= ends[:, 1]))
    print(f"covered {covered:.1%}")
    assert covered >= 0.93
    assert covered < 0.99 or share > 0.6 or count < 10  # It is not merely wide.


def test_ignoring_groups_would_not():
    random = np.random.default_rng(0)
    each = (simulated(random, 0.9, 16, 40, 0.3)[0] for _ in range(200))
    ends = np.array([interval(hits, np.arange(len(hits))) for hits in each])
    assert np.mean((ends[:, 0] <= 0.9) & (ends[:, 1] >= 0.9)) < 0.7


def test_the_mean_of_four_like_scores_has_half_their_margins():
    assert mean_interval([0.8] * 4, [[0.6, 0.9]] * 4) == pytest.approx([0.7, 0.85])


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (4, 2), (0, 6), (30, 12), (500, 560)])
def test_single_images_get_mcnemars_test(wins, losses):
    hits, others = np.repeat([[1, 0, 1], [0, 1, 1]], [wins, losses, 90], axis=1)
    found = compare(hits, others, np.arange(len(hits)))
    assert found.difference == pytest.approx((wins - losses) / len(hits))
    assert found.p_value == pytest.approx(stats.binomtest(wins, wins + losses).pvalue if losses else 1)


@pytest.mark.parametrize("seed", range(4))
def test_groups_get_scipys_permutation_test(seed):
    random = np.random.default_rng(seed)
    hits, groups = simulated(random, 0.85, 10, 12, 0.2)
    others = random.random(len(hits)) < 0.7
    sums = [np.bincount(groups, own) for own in (hits, others)]
    expected = stats.permutation_test(sums, lambda a, b: a.sum() - b.sum(), permutation_type="samples")
    assert compare(hits, others, groups).p_value == pytest.approx(expected.pvalue)


@pytest.mark.parametrize(("count", "size", "alike"), [(100, 1, 0), (16, 40, 0.3)])
def test_the_interval_of_a_difference_covers_the_truth(count, size, alike):
    random, covered = np.random.default_rng(0), []
    for _ in range(TRIALS // 2):
        hits, groups = simulated(random, 0.9, count, size, alike)
        low, high = compare(hits, random.random(len(hits)) < 0.8, groups).difference_interval
        covered.append(low <= 0.1 <= high)
    assert 0.93 <= np.mean(covered) < 1

"""Scores of a ranking, for images with weights. A bootstrap changes only the weights, so they sort once."""

from collections.abc import Callable

import numpy as np


def _by_score(scores: np.ndarray, truth: np.ndarray) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """From weights to those of the positives and of the negatives at each score, the highest first."""
    levels = np.unique(-scores, return_inverse=True)[1]
    return lambda weights: (np.bincount(levels, weights * truth), np.bincount(levels, weights * (1 - truth)))


def average_precision(scores: np.ndarray, truth: np.ndarray) -> Callable[[np.ndarray], float]:
    """It is NaN without a positive."""
    counted = _by_score(scores, truth)

    def weighted(weights: np.ndarray) -> float:
        hits, misses = counted(weights)
        precisions = hits.cumsum() / (hits + misses).cumsum().clip(min=1e-12)
        return hits @ precisions / hits.sum() if hits.any() else np.nan

    return weighted


def area_under_roc(scores: np.ndarray, truth: np.ndarray) -> Callable[[np.ndarray], float]:
    """It is NaN without both a positive and a negative."""
    counted = _by_score(scores, truth)

    def weighted(weights: np.ndarray) -> float:
        hits, misses = counted(weights)
        pairs = hits.sum() * misses.sum()
        return misses @ (hits.cumsum() - hits / 2) / pairs if pairs else np.nan

    return weighted

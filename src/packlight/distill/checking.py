"""Whether a teacher's logits can be trusted, from its answers for some labelled images."""

from collections import Counter

import numpy as np

_NEAR_CHANCE = 0.15  # Of the way from chance to a perfect score.
_LEAST_VOTES = 3


def misleading(labels: np.ndarray, answers: np.ndarray, classes: list[str]) -> str | None:
    """In words, the sign that its classes are in another order or its input is wrong, if there is one."""
    sizes, cells = Counter(labels.tolist()), Counter(zip(labels.tolist(), answers.tolist(), strict=True))
    taken_for = {
        label: answer
        for (label, answer), count in cells.items()
        if label != answer and count >= _LEAST_VOTES and 2 * count > sizes[label]
    }
    # A weak teacher takes one class for another. Only a wrong order then fails on that other class too.
    swapped = {label: answer for label, answer in taken_for.items() if answer in taken_for}
    wrong, right = sum(cells[pair] for pair in swapped.items()), sum(cells[label, label] for label in swapped)
    if wrong - right > 2 * np.sqrt(wrong + right):
        label, answer = min(swapped.items())
        return (
            f"and takes {classes[label]!r} for {classes[answer]!r}, as if its classes were in another order"
        )
    chance = 1 / len(classes)
    return (
        "which is near chance" if (labels == answers).mean() < chance + _NEAR_CHANCE * (1 - chance) else None
    )

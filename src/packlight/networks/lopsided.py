"""Learning classes of very different sizes, by logit adjustment (Menon et al., ICLR 2021).

A plain loss teaches a network to name a rare class hardly ever. Here the loss adds the logarithm of each
class's share to its logit, so the network's own logits come to treat all classes as equally common.
"""

from collections.abc import Sequence

import numpy as np
import torch.nn.functional as F
from torch import Tensor

LOPSIDED = 3  # The largest class has at least this many times the images of the smallest.


def lopsided_counts(labels: np.ndarray) -> list[int]:
    """The images of each class if they are lopsided, and otherwise nothing."""
    counts = np.bincount(labels)
    return counts.tolist() if counts.max() >= LOPSIDED * counts.min() else []


def class_loss(
    logits: Tensor, labels: Tensor, lopsided: Sequence[int], smoothing: float, reduction: str = "mean"
) -> Tensor:
    """Cross-entropy, which is adjusted if `lopsided` counts the images of each class."""
    if not lopsided:
        return F.cross_entropy(logits, labels, label_smoothing=smoothing, reduction=reduction)
    shares = logits.new_tensor(lopsided) / sum(lopsided)
    # Labels are smoothed towards the shares. Smoothed evenly, every image would count as a rare one.
    targets = (1 - smoothing) * F.one_hot(labels, len(shares)) + smoothing * shares
    return F.cross_entropy(logits + shares.log(), targets, reduction=reduction)

"""Which unlabelled images are most worth labelling: uncertain ones, and unlike each other."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from packlight.networks.head_fitting import spreads

_LEAST_CANDIDATES, _CANDIDATES_A_PICK = 500, 5


def picks(margins: Sequence[float], embed: Callable[[list[int]], Tensor], count: int) -> list[int]:
    """The indices of `count` images, the most useful first.

    A margin is the lead of an image's best score over its second. `embed` gives some images' features.
    Each pick lessens the doubt about the others, as far as they resemble it.
    """
    if not margins:
        return []
    most = min(max(_LEAST_CANDIDATES, _CANDIDATES_A_PICK * count), len(margins))
    doubts, candidates = (
        own[:most] for own in (1 - torch.tensor(margins)).sort(descending=True, stable=True)
    )
    features = embed(candidates.tolist()).float()
    points, chosen = F.normalize((features - features.mean(0)) / spreads(features), dim=1), list[int]()
    left = torch.ones(most, dtype=torch.bool)
    for _ in range(min(count, most)):
        chosen.append(best := int(doubts.where(left, -1).argmax()))
        doubts, left[best] = doubts * (1 - (points @ points[best]).clamp(0, 1)), False
    return candidates[chosen].tolist()

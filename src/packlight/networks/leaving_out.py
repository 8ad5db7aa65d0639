"""What a linear regression would predict for images that it had not seen, in closed form."""

import torch
from torch import Tensor


def missed_when_left_out(missed: Tensor, factor: Tensor, groups: Tensor | None) -> Tensor:
    """Each row's residual under the regression without its group, from its residual under that with all.

    `factor` times its transpose takes targets to fitted values. `groups` numbers each row's, or is None.
    """
    unseen = missed / (1 - factor.square().sum(1, keepdim=True)).clamp(min=1e-9)
    if groups is not None and len(sizes := groups.unique(return_counts=True)[1]) > 1:
        for rows in groups.argsort(stable=True).split(sizes.tolist()):
            if len(rows) > 1:
                own = factor[rows]
                unseen[rows] = torch.linalg.solve(torch.eye(len(rows)) - own @ own.T, missed[rows])
    return unseen


def groups_by_class(labels: Tensor, groups: Tensor | None, classes: int) -> Tensor:
    """How many groups have images of each class."""
    own = labels if groups is None else torch.stack([labels, groups]).unique(dim=1)[0]
    return own.bincount(minlength=classes)

"""Fits each task's head before its first step."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch

from packlight.callbacks.sequence import BoundaryCallback
from packlight.networks.head_fitting import fit_head
from packlight.networks.state import assign, evaluating

if TYPE_CHECKING:
    from packlight.modules.sequence import SequenceModule

_IMAGES, _LEAST_A_CLASS = 1000, 10


class HeadFitting(BoundaryCallback):
    """A random head would send noise into the backbone, in the very steps that have the highest rate."""

    def on_task_start(self, module: SequenceModule, task: str) -> None:
        for name in module.phase.tasks:
            if module.fit_heads and not module.comes_trained(name):
                _fit(module, name)


def _fit(module: SequenceModule, task: str) -> None:
    store, classes = module.data.tasks[task].stores["train"], len(module.data.tasks[task].classes)
    labels, each = store.samples.labels, max(_LEAST_A_CLASS, _IMAGES // classes)
    members = [np.flatnonzero(labels == label) for label in range(classes)]
    chosen = np.concatenate([m[np.linspace(0, len(m) - 1, min(each, len(m)), dtype=int)] for m in members])
    with evaluating(module):
        batches = module.images_at(store, torch.from_numpy(chosen))
        features = torch.cat([module.pool(module.backbone(module.standardise(batch))) for batch in batches])
    head = fit_head(features, torch.as_tensor(labels[chosen], device=module.device).long(), classes)
    if module.trainer.world_size > 1:  # Devices may round differently, and DDP never compares parameters.
        for tensor in head.values():
            torch.distributed.broadcast(tensor, src=0)
    assign(module.head(task), head)

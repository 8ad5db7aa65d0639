"""Readies a task on a trained backbone before its first step: a fitted head, and rates that suit it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from packlight.data.store import Store
from packlight.networks.head_fitting import fit_head
from packlight.networks.sensitivity import step_factor
from packlight.networks.state import assign, evaluating
from packlight.packnet.ownership import other_parameters
from packlight.training.callbacks.boundaries import BoundaryCallback

if TYPE_CHECKING:
    from packlight.methods.sequence import SequenceModule

NORM_LR, MASK_LR = 0.01, 0.02  # Chosen on held-out training images: see docs/pretrained.md.
_IMAGES, _LEAST_A_CLASS, _PROBE_IMAGES = 1000, 10, 50


class HeadFitting(BoundaryCallback):
    """A random head would send noise into the backbone, in the very steps that have the highest rate."""

    def on_task_start(self, module: SequenceModule, task: str) -> None:
        # A random backbone has no running statistics yet, so training would see features of another scale.
        if not module.fit_heads or module.starts_at_random():
            return
        for name in module.phase.tasks:
            if not module.comes_trained(name):
                _fit(module, name)


class RateProbe(BoundaryCallback):
    """Scales the default rates down for a base that is more sensitive than those that they were tuned on."""

    def on_task_start(self, module: SequenceModule, task: str) -> None:
        if not module.base:
            return
        name = module.phase.tasks[-1]
        store = module.data.tasks[name].stores["train"]
        spread = torch.linspace(0, len(store) - 1, min(len(store), _PROBE_IMAGES)).long()
        factor = step_factor(
            lambda: _features(module, store, spread), other_parameters(module.backbone), NORM_LR
        )
        module.record.note(name, rate_factor=module.trainer.strategy.broadcast(factor))


def _features(module: SequenceModule, store: Store, indices: Tensor) -> Tensor:
    with evaluating(module):
        batches = module.images_at(store, indices)
        return torch.cat([module.pool(module.backbone(module.standardise(batch))) for batch in batches])


def _fit(module: SequenceModule, task: str) -> None:
    store, classes = module.data.tasks[task].stores["train"], len(module.data.tasks[task].classes)
    labels, each = store.samples.labels, max(_LEAST_A_CLASS, _IMAGES // classes)
    members = [np.flatnonzero(labels == label) for label in range(classes)]
    chosen = np.concatenate([m[np.linspace(0, len(m) - 1, min(each, len(m)), dtype=int)] for m in members])
    features = _features(module, store, torch.from_numpy(chosen))
    head = fit_head(features, torch.as_tensor(labels[chosen], device=module.device).long(), classes)
    if module.trainer.world_size > 1:  # Devices may round differently, and DDP never compares parameters.
        for tensor in head.values():
            torch.distributed.broadcast(tensor, src=0)
    assign(module.head(task), head)

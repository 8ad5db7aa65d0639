"""One network a task: the accuracy to reach, at the size to avoid."""

import copy
from typing import Any

from lightning.pytorch import Callback
from torch import nn

from packlight.methods.fine_tune import FineTune
from packlight.networks.classifier import classifier
from packlight.networks.state import State, assign, snapshot, state_of
from packlight.pack.ledger import whole_pack
from packlight.pack.records import Contents
from packlight.report import run_files
from packlight.training.callbacks.boundaries import BoundaryCallback
from packlight.training.scoring import Network


class IndividualNetworks(FineTune):
    """Trains each task from the same start in a network of its own, and writes a pack for each."""

    seals_tasks = True

    def prepare_method(self, training: bool) -> None:
        super().prepare_method(training)
        self.start = snapshot(state_of(self.backbone))
        self.finished: dict[str, State] = {}

    def method_callbacks(self) -> list[Callback]:
        return [_FreshNetworks(), *super().method_callbacks()]

    def starts_at_random(self) -> bool:
        return self.is_from_scratch()

    def network(self, task: str) -> Network:
        return classifier(self.standardise, self._backbone_of(task), self.head(task))

    def contents(self, task: str) -> Contents:
        return whole_pack(self.spec, self._backbone_of(task), [self.packed_task(task)])

    def pack_file(self, task: str) -> str:
        return run_files.task_pack(list(self.data.tasks).index(task) + 1, task)

    def _backbone_of(self, task: str) -> nn.Module:
        if task not in self.finished:
            return self.backbone
        backbone = copy.deepcopy(self.backbone).eval()
        assign(backbone, self.finished[task])
        return backbone

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["packlight"] |= {"start": self.start, "finished": self.finished}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.start, self.finished = checkpoint["packlight"]["start"], checkpoint["packlight"]["finished"]


class _FreshNetworks(BoundaryCallback):
    def on_task_start(self, module: IndividualNetworks, task: str) -> None:
        assign(module.backbone, module.start)

    def on_task_end(self, module: IndividualNetworks, task: str) -> None:
        module.finished[task] = snapshot(state_of(module.backbone))

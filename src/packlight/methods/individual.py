"""One network a task: the accuracy to reach, at the size to avoid."""

import copy
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback
from torch import nn

from packlight.methods.fine_tune import FineTune
from packlight.networks.classifier import classifier
from packlight.networks.state import State, assign, snapshot, state_of
from packlight.pack.ledger import whole_pack
from packlight.pack.records import Contents
from packlight.results import run_files
from packlight.training.part import Part
from packlight.training.plan import Plan
from packlight.training.scoring import Network


class IndividualNetworks(FineTune):
    """Trains each task from the same start in a network of its own, and writes a pack for each."""

    seals_tasks = True

    def method_callbacks(self) -> list[Callback]:
        self._separate = SeparateBackbones(self.backbone)
        return [self._separate, *super().method_callbacks()]

    def start_at_random(self, plan: Plan) -> Sequence[str]:
        return list(plan.tasks)

    def network(self, task: str) -> Network:
        return classifier(self.standardise, self._separate.of(task), self.head(task))

    def contents(self, task: str) -> Contents:
        return whole_pack(self.spec, self._separate.of(task), [self.packed_task(task)], self.multihead.frozen)

    def pack_file(self, task: str) -> str:
        return run_files.task_pack(self.settings.tasks.index(task) + 1, task)


class SeparateBackbones(Part):
    """Puts the backbone back to its start for each task, and keeps it as each task left it."""

    def __init__(self, backbone: nn.Module) -> None:
        self._backbone, self._start = backbone, snapshot(state_of(backbone))
        self._finished: dict[str, State] = {}

    def of(self, task: str) -> nn.Module:
        if task not in self._finished:
            return self._backbone
        backbone = copy.deepcopy(self._backbone).eval()
        assign(backbone, self._finished[task])
        return backbone

    def on_task_start(self, _: Any, task: str) -> None:
        assign(self._backbone, self._start)

    def on_task_end(self, _: Any, task: str) -> None:
        self._finished[task] = snapshot(state_of(self._backbone))

    def save(self) -> dict[str, Any]:
        return {"start": self._start, "finished": self._finished}

    def load(self, saved: dict[str, Any]) -> None:
        self._start, self._finished = saved["start"], saved["finished"]

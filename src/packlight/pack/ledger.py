"""A pack in the making: a live backbone, the owner of each weight, and the tasks sealed so far."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from packlight.errors import BrokenSealError, listing
from packlight.networks.backbones import BackboneSpec
from packlight.networks.state import State, assign, snapshot, state_of
from packlight.pack.contents import Contents, PackedTask
from packlight.pack.seal import compute_seals, verify_seals
from packlight.packnet.masks import WeightMask
from packlight.packnet.ownership import FREE, prunable_weights, uniform_owners
from packlight.packnet.pruning import pruned_count, smallest


class Ledger:
    """Does PackNet's bookkeeping from outside the backbone: no layer is replaced, no buffer added."""

    def __init__(self, spec: BackboneSpec, backbone: nn.Module) -> None:
        self.spec, self.backbone = spec, backbone
        self.owners = uniform_owners(prunable_weights(backbone), FREE)
        self.shared: State = {}
        self.tasks: list[PackedTask] = []

    @property
    def current(self) -> int:
        """The owner number of the task in training."""
        return len(self.tasks) + 1

    def continue_from(self, contents: Contents) -> None:
        """Take over a pack's tasks. Its weights must be in the backbone already."""
        self.owners, self.shared, self.tasks = contents.owners, contents.shared, list(contents.tasks)

    def open_task(self, inherit_state: bool) -> None:
        """Give the next task every free weight, and the last task's other tensors or the shared ones."""
        for owners in self.owners.values():
            owners.masked_fill_(owners == FREE, self.current)
        if self.tasks:
            assign(self.backbone, self.shared | (self.tasks[-1].state if inherit_state else {}))

    @torch.no_grad()
    def prune(self, ratio: float) -> None:
        """In each layer, zero and free that fraction of the current task's weights which is smallest."""
        for key, weight in prunable_weights(self.backbone).items():
            mine = self.owners[key] == self.current
            freed = smallest(weight, mine, pruned_count(int(mine.count_nonzero()), ratio))
            self.owners[key].masked_fill_(freed, FREE)
            weight.masked_fill_(freed.to(weight.device), 0)

    def masks(self) -> list[WeightMask]:
        """A mask for each layer that holds anything but the current task's weights."""
        trainable = {key: owners == self.current for key, owners in self.owners.items()}
        weights = prunable_weights(self.backbone)
        return [WeightMask(weights[key], mine) for key, mine in trainable.items() if not mine.all()]

    def seal_task(self, task: PackedTask) -> None:
        """Finish the current task. It keeps its own copy of whatever differs from the shared tensors."""
        if not self.tasks:
            self.shared = self._unprunable()
        self.tasks.append(replace(task, state=self._departures()))
        self.tasks[-1].seal = compute_seals(self.contents())[-1]

    def verify(self, state_is_shared: bool) -> None:
        """Raise `BrokenSealError` if training has changed anything that a finished task runs on."""
        if not self.tasks:
            return
        verify_seals(self.contents())
        if state_is_shared and (moved := self._departures()):
            raise BrokenSealError(
                f"the seal of task {self.tasks[0].name!r} is broken: {listing(moved, 3)} changed under "
                "norm: frozen. If the backbone updates these itself, use norm: per_task."
            )

    def contents(self) -> Contents:
        """The pack as it stands. On the CPU its weights are the live ones, not copies."""
        weights = {key: weight.detach().cpu() for key, weight in prunable_weights(self.backbone).items()}
        return Contents(self.spec, weights, self.owners, self.shared, self.tasks)

    def state_dict(self) -> dict[str, Any]:
        return {
            "owners": self.owners,
            "shared": self.shared,
            "tasks": [task.to_dict() for task in self.tasks],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.owners, self.shared = snapshot(state["owners"]), snapshot(state["shared"])
        self.tasks = [PackedTask.from_dict(task) for task in state["tasks"]]

    def _unprunable(self) -> State:
        return snapshot({key: t for key, t in state_of(self.backbone).items() if key not in self.owners})

    def _departures(self) -> State:
        return {key: t for key, t in self._unprunable().items() if not torch.equal(t, self.shared[key])}

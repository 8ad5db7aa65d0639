"""A pack in the making: a live backbone, the owner of each weight, and the tasks sealed so far."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from packlight.errors import BrokenSealError, listing
from packlight.networks.backbones import BackboneSpec
from packlight.networks.state import State, assign, snapshot, state_of
from packlight.pack.records import Contents, PackedTask
from packlight.pack.seal import compute_seals, verify_seals
from packlight.packnet.masks import WeightMasks
from packlight.packnet.ownership import FREE, prunable_weights, uniform_owners
from packlight.packnet.pruning import pruned_count, smallest


class Ledger:
    """Does PackNet's bookkeeping from outside the backbone: no layer is replaced, no buffer added."""

    def __init__(self, spec: BackboneSpec, backbone: nn.Module) -> None:
        self.spec, self.backbone = spec, backbone
        self.owners = uniform_owners(prunable_weights(backbone), FREE)
        self.shared: State = {}
        self.tasks: list[PackedTask] = []
        self.prunings, self.base = 0, False

    @property
    def current(self) -> int:
        """The owner number of the task in training."""
        return len(self.tasks) + 1

    def keep_as_base(self) -> None:
        """Make the backbone, as it is now, a base that every task runs on and none may change."""
        self.base, self.shared = True, self._unprunable()

    def continue_from(self, contents: Contents) -> None:
        """Take over a pack's tasks, and put all its weights into the backbone, masked or not."""
        assign(self.backbone, contents.weights)
        self.base = contents.base
        self.owners, self.shared, self.tasks = contents.owners, contents.shared, list(contents.tasks)

    def open_task(self, inherit_state: bool) -> None:
        """Give the next task every free weight, and the last task's other tensors or the shared ones."""
        if self.base:  # No task inherits from another, so their order does not matter.
            assign(self.backbone, self.shared)
            return
        for owners in self.owners.values():
            owners.masked_fill_(owners == FREE, self.current)
        if self.tasks:
            assign(self.backbone, self.shared | (self.tasks[-1].state if inherit_state else {}))

    def maskable(self) -> State:
        """Boolean maps of the weights that the current task runs on but may not train."""
        return {key: owners != self.current for key, owners in self.owners.items()}

    def set_owners(self, owners: State) -> None:
        self.owners = snapshot(owners)

    @torch.no_grad()
    def prune(self, ratio: float) -> None:
        """Zero and free the current task's smallest weights, until `ratio` of each layer's share is free."""
        for key, weight in prunable_weights(self.backbone).items():
            mine, free = self.owners[key] == self.current, int((self.owners[key] == FREE).count_nonzero())
            count = pruned_count(int(mine.count_nonzero()) + free, ratio) - free
            freed = smallest(weight, mine, max(count, 0))
            self.owners[key].masked_fill_(freed, FREE)
            weight.masked_fill_(freed.to(weight.device), 0)
        self.prunings += 1

    def masks(self) -> WeightMasks:
        """Masks for the layers that hold anything but the current task's weights."""
        weights = prunable_weights(self.backbone)
        layers = ((weights[key], owners == self.current) for key, owners in self.owners.items())
        return WeightMasks((weight, mine) for weight, mine in layers if not mine.all())

    def closed_layers(self) -> list[Tensor]:
        """The prunable tensors in which the current task has no weight."""
        weights = prunable_weights(self.backbone)
        return [weights[key] for key, owners in self.owners.items() if not (owners == self.current).any()]

    def seal_task(self, task: PackedTask) -> None:
        """Finish the current task. It keeps its own copy of whatever differs from the shared tensors."""
        if not (self.tasks or self.base):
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
        return Contents(self.spec, weights, self.owners, self.shared, self.tasks, self.base)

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


def whole_pack(spec: BackboneSpec, backbone: nn.Module, tasks: list[PackedTask]) -> Contents:
    """A pack whose tasks all run on the whole backbone as it is now. The first owns every weight."""
    ledger = Ledger(spec, backbone)
    ledger.open_task(inherit_state=False)
    ledger.seal_task(tasks[0])
    contents = replace(ledger.contents(), tasks=tasks)
    seals = compute_seals(contents)
    return replace(contents, tasks=[replace(t, seal=seal) for t, seal in zip(tasks, seals, strict=True)])

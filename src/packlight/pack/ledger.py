"""A pack in the making: a live backbone, the owner of each weight, and the tasks sealed so far."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from packlight.adapters import Adapter, Gains
from packlight.errors import BrokenSealError, listing
from packlight.networks.backbones import BackboneSpec
from packlight.networks.state import State, assign, snapshot, state_of
from packlight.pack.migration import with_base_seal
from packlight.pack.records import Contents, TaskRecord
from packlight.pack.seal import backbone_seal, chained, compute_seals, seal_on_base, verify_base, verify_seals
from packlight.packnet.masks import WeightMasks
from packlight.packnet.ownership import FREE, prunable_weights, uniform_owners
from packlight.packnet.pruning import pruned_count, smallest


class Ledger:
    """Does PackNet's bookkeeping from outside the backbone: no layer is replaced, no buffer added.

    The tensors under the `frozen` keys have no owner. They are shared, like biases.
    """

    _mode = 0o666  # That of the pack which is added to.

    def __init__(
        self,
        spec: BackboneSpec,
        backbone: nn.Module,
        adapters: Sequence[Adapter] | None = None,
        frozen: Collection[str] = (),
    ) -> None:
        self.spec, self.backbone, self._frozen = spec, backbone, frozen
        self.adapters = [Gains({})] if adapters is None else adapters
        self.owners = uniform_owners(self.weights(), FREE)
        self.shared: State = {}
        self.tasks: list[TaskRecord] = []
        self.prunings, self.base, self._base_seal = 0, False, ""

    @property
    def current(self) -> int:
        """The owner number of the task in training. On a base it owns nothing, and any number serves."""
        return 1 if self.base else len(self.tasks) + 1

    def weights(self) -> State:
        """The live weights that have owner maps."""
        return prunable_weights(self.backbone, self._frozen)

    def keep_as_base(self) -> None:
        """Make the backbone, as it is now, a base that every task runs on and none may change."""
        self.base, self.shared = True, self._unprunable()
        self._base_seal = backbone_seal(self.contents())

    def continue_from(self, contents: Contents) -> None:
        """Take over a pack's tasks, and put all its weights into the backbone, whoever sees them."""
        assign(self.backbone, contents.weights)
        self.base, self._base_seal, self._mode = contents.base, contents.base_seal, contents.mode
        self.owners, self.shared, self.tasks = contents.owners, contents.shared, list(contents.tasks)

    def open_task(self, inherit_state: bool) -> None:
        """Give the next task every free weight, and the last task's other tensors or the shared ones."""
        for owners in () if self.base else self.owners.values():
            owners.masked_fill_(owners == FREE, self.current)
        # On a base no task inherits from another, so their order does not matter.
        if inherit_state and self.tasks and not self.base:
            assign(self.backbone, self.contents().seen_by(self.tasks[-1].name, self.shared))
        else:
            assign(self.backbone, self.shared)
        for adapter in self.adapters:
            adapter.start(self.weights(), self.maskable)

    def maskable(self) -> State:
        """Boolean maps of the weights that the current task runs on but may not train."""
        return {key: owners != self.current for key, owners in self.owners.items()}

    @torch.no_grad()
    def prune(self, ratio: float, scores: Callable[[str, Tensor], Tensor] | None = None) -> None:
        """Zero and free the current task's weights, until `ratio` of each layer's share is free.

        The smallest go first, or those with the lowest `scores`, given a layer's key and weight.
        """
        for key, weight in self.weights().items():
            mine, free = self.owners[key] == self.current, int((self.owners[key] == FREE).count_nonzero())
            count = pruned_count(int(mine.count_nonzero()) + free, ratio) - free
            if count <= 0:
                continue
            freed = smallest(scores(key, weight) if scores else weight, mine, count, signed=bool(scores))
            self.owners[key].masked_fill_(freed, FREE)
            weight.masked_fill_(freed.to(weight.device), 0)
        self.prunings += 1

    def masks(self) -> WeightMasks:
        """Gradient masks for the layers that hold anything but the current task's weights."""
        weights = self.weights()
        layers = ((weights[key], owners == self.current) for key, owners in self.owners.items())
        return WeightMasks((weight, mine) for weight, mine in layers if not mine.all())

    def closed_layers(self) -> list[Tensor]:
        """The prunable tensors in which the current task has no weight."""
        weights = self.weights()
        return [weights[key] for key, owners in self.owners.items() if not (owners == self.current).any()]

    def recorded(self, task: TaskRecord) -> Contents:
        """The pack if the current task ended now. It is not sealed, and shares the live weights."""
        shared = self.shared if self.tasks or self.base else self._unprunable()
        parts = {adapter.part: adapter.stored(self.backbone, shared) for adapter in self.adapters}
        tasks = [*self.tasks, replace(task, parts=task.parts | parts)]
        return replace(self.contents(), shared=shared, tasks=tasks)

    def seal_task(self, task: TaskRecord) -> None:
        """Finish the current task, with what its adapters have learnt."""
        contents = self.recorded(task)
        last = contents.tasks[-1]
        last.seal = seal_on_base(last, self._base_seal) if self.base else compute_seals(contents)[-1]
        self.shared, self.tasks = contents.shared, contents.tasks

    def verify(self, state_is_shared: bool) -> None:
        """Raise `BrokenSealError` if training has changed anything that a finished task runs on."""
        if self.base:  # Training cannot reach the tasks' own tensors, which are copies.
            verify_base(self.contents())
        elif self.tasks:
            verify_seals(self.contents())
        if state_is_shared and self.tasks and (moved := Gains({}).stored(self.backbone, self.shared)):
            raise BrokenSealError(
                f"the seal of task {self.tasks[0].name!r} is broken: {listing(moved, 3)} changed under "
                "norm: frozen. If the backbone updates these itself, use norm: per_task."
            )

    def verify_all(self) -> None:
        """Check every task, as after loading a checkpoint."""
        if self.base or self.tasks:
            contents = with_base_seal(self.contents())
            verify_seals(contents)
            self.tasks, self._base_seal = contents.tasks, contents.base_seal

    def contents(self) -> Contents:
        """The pack as it stands. On the CPU its weights are the live ones, not copies."""
        weights = {key: weight.detach().cpu() for key, weight in self.weights().items()}
        base = self.base, self._base_seal
        return Contents(self.spec, weights, self.owners, self.shared, self.tasks, *base, self._mode)

    def state_dict(self, with_tasks: bool = True) -> dict[str, Any]:
        return {
            "owners": self.owners,
            "shared": self.shared,
            "base_seal": self._base_seal,
            "tasks": [task.to_dict() for task in self.tasks] if with_tasks else [],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.owners, self.shared = snapshot(state["owners"]), snapshot(state["shared"])
        self.tasks = [
            TaskRecord.from_dict(task) if isinstance(task, dict) else task for task in state["tasks"]
        ]
        self._base_seal = state.get("base_seal", "")

    def _unprunable(self) -> State:
        return snapshot({key: t for key, t in state_of(self.backbone).items() if key not in self.owners})


def whole_pack(
    spec: BackboneSpec, backbone: nn.Module, tasks: list[TaskRecord], frozen: Collection[str] = ()
) -> Contents:
    """A pack whose tasks all run on the whole backbone as it is now. The first owns every weight."""
    ledger = Ledger(spec, backbone, [], frozen)
    ledger.open_task(inherit_state=False)
    return chained(replace(ledger.recorded(tasks[0]), tasks=tasks))

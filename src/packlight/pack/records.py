"""What a pack holds, as plain data: one record for each task, and the backbone that they share."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from packlight.adapters import ADAPTERS, Adapter
from packlight.errors import PacklightError, listing
from packlight.networks.backbones import BackboneSpec
from packlight.networks.classifier import Preprocess
from packlight.networks.state import State
from packlight.packnet.ownership import FREE


@dataclass
class TaskRecord:
    """All that is one task's alone, except the prunable weights that it owns."""

    name: str
    classes: list[str]
    preprocess: Preprocess
    head: State
    parts: dict[str, State] = field(default_factory=dict)  # What its adapters stored, by `Adapter.part`.
    seal: str = ""
    results: dict[str, Any] = field(default_factory=dict)

    def adapters(self) -> Iterator[tuple[type[Adapter], State]]:
        """Each kind of adapter that has stored anything for this task, with those tensors."""
        return ((kind, self.parts[part]) for part, kind in ADAPTERS.items() if self.parts.get(part))

    def masked_weights(self) -> dict[str, int]:
        """How many weights the task switches off, in each layer in which it does."""
        return {key: n for kind, stored in self.adapters() for key, n in kind.masked_weights(stored).items()}

    def description(self) -> dict[str, Any]:
        """What gives the logits their meaning, and so is sealed with the weights."""
        return {"name": self.name, "classes": self.classes, "preprocess": asdict(self.preprocess)}

    def to_dict(self) -> dict[str, Any]:
        """The record as a checkpoint holds it."""
        parts = {kind.sealed_as: stored for kind, stored in self.adapters()}
        return {**self.description(), "head": self.head, "seal": self.seal, "results": self.results, **parts}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "TaskRecord":
        parts = {part: fields[kind.sealed_as] for part, kind in ADAPTERS.items() if kind.sealed_as in fields}
        preprocess = Preprocess.from_dict(fields["preprocess"])
        name, classes, head, seal, results = (
            fields[k] for k in ("name", "classes", "head", "seal", "results")
        )
        return cls(name, classes, preprocess, head, parts, seal, results)

    def __getattr__(self, name: str) -> State:
        """An adapter's tensors, under the name that they are sealed as."""
        for part, kind in ADAPTERS.items():
            if name == kind.sealed_as:
                return self.parts.get(part, {})
        raise AttributeError(name)


@dataclass
class Contents:
    """A backbone, the owner of each prunable weight, and the tasks in the order they were added."""

    spec: BackboneSpec
    weights: State  # The prunable tensors, with every task's entries.
    owners: State
    shared: State  # All other tensors, as the base had them or the first task left them.
    tasks: list[TaskRecord]
    base: bool = False  # Whether the weights are a pretrained base. All tasks run on it, and none owns any.

    def number(self, name: str) -> int:
        """The task's number in the owner maps, from 1."""
        for number, task in enumerate(self.tasks, start=1):
            if task.name == name:
                return number
        names = listing((task.name for task in self.tasks), 50)
        raise PacklightError(f"the pack has no task {name!r}. It has {names}.")

    def seen_by(self, name: str, keys: Iterable[str] | None = None) -> State:
        """The backbone's tensors, or these of them, as a task sees them. Everything that runs one asks here.

        A tensor that the task sees unchanged is the pack's own, and not a copy.
        """
        number = self.number(name)
        state = {
            key: self._visible(key, number) if key in self.weights else self.shared[key]
            for key in ([*self.weights, *self.shared] if keys is None else keys)
        }
        for kind, stored in self.tasks[number - 1].adapters():
            state = kind.adapted(state, stored)
        return state

    def _visible(self, key: str, number: int) -> Tensor:
        weight, owners = self.weights[key], self.owners[key]
        return weight if self.base else weight.masked_fill((owners > number) | (owners == FREE), 0)

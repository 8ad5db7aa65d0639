"""What a pack holds, as plain data: one record for each task, and the backbone that they share."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from packlight.adapters import ADAPTERS, Adapter, Gains
from packlight.errors import PacklightError, listing, require
from packlight.networks.backbones import BackboneSpec
from packlight.networks.classifier import Preprocess
from packlight.networks.state import State
from packlight.packnet.ownership import FREE
from packlight.targets import TARGETS, USUAL, Target

STATISTICS = "statistics"  # The part that finds a task and calibrates its scores. No logit depends on it.
FAMILIAR = "familiar"  # The same in the task's own features, so that its own pass tells unknown images.
FITTED = "fitted"  # The part that its target stores.
PARTS = {part: kind.sealed_as for part, kind in ADAPTERS.items()}
PARTS |= {part: part for part in (STATISTICS, FAMILIAR, FITTED)}


@dataclass
class TaskRecord:
    """All that is one task's alone, except the prunable weights that it owns."""

    name: str
    classes: list[str]
    preprocess: Preprocess
    head: State
    parts: dict[str, State] = field(default_factory=dict)  # By their names in `PARTS`.
    seal: str = ""
    results: dict[str, Any] = field(default_factory=dict)
    resealed: str = ""  # For a task on a base from format 2: what checks it now. Its `seal` stays its name.
    target: str = USUAL

    def as_target(self) -> Target:
        return TARGETS[self.target](self.classes, {} if self.target == USUAL else self.parts.get(FITTED, {}))

    def loaded(self) -> "TaskRecord":
        """The record with its tensors in memory."""
        return self

    def holds(self, part: str) -> bool:
        return bool(self.parts.get(part))

    def renamed(self, name: str) -> "TaskRecord":
        return replace(self, name=name, results=copy.deepcopy(self.results))

    def adapters(self) -> Iterator[tuple[type[Adapter], State]]:
        """Each kind of adapter that has stored anything for this task, with those tensors."""
        parts = self.parts
        return ((kind, parts[part]) for part, kind in ADAPTERS.items() if parts.get(part))

    def stored_parts(self, sealed_names: bool = False) -> dict[str, State]:
        """The parts that hold anything. A checkpoint and a chain of seals know them by `sealed_names`."""
        parts = self.parts
        return {
            name if sealed_names else part: parts[part] for part, name in PARTS.items() if parts.get(part)
        }

    @property
    def adapter(self) -> str:
        """As `model.adapter` names it: gains, unless another has stored anything beside them."""
        return next((kind.part for kind, _ in self.adapters() if kind is not Gains), "gains")

    def masked_weights(self) -> dict[str, int]:
        """How many weights the task switches off, in each layer in which it does."""
        return {key: n for kind, stored in self.adapters() for key, n in kind.masked_weights(stored).items()}

    def description(self) -> dict[str, Any]:
        """What gives the logits their meaning."""
        target = {} if self.target == USUAL else {"target": self.target}
        return {"name": self.name, "classes": self.classes, "preprocess": self.preprocess.to_dict(), **target}

    def entry(self) -> dict[str, Any]:
        """All but its tensors."""
        resealed = {"resealed": self.resealed} if self.resealed else {}
        return {**self.description(), "seal": self.seal, **resealed, "results": self.results}

    def to_dict(self) -> dict[str, Any]:
        """The record as a checkpoint holds it."""
        task = self.loaded()
        return {**task.entry(), "head": task.head, **task.stored_parts(sealed_names=True)}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "TaskRecord":
        parts = {part: fields[name] for part, name in PARTS.items() if name in fields}
        preprocess = Preprocess.from_dict(fields["preprocess"])
        plain = {key: fields[key] for key in ("name", "classes", "head", "seal", "results")}
        plain |= {key: fields[key] for key in ("resealed", "target") if key in fields}
        return cls(**plain, preprocess=preprocess, parts=parts)


@dataclass
class Contents:
    """A backbone, the owner of each prunable weight, and the tasks in the order they were added."""

    spec: BackboneSpec
    weights: State  # The prunable tensors, with every task's entries.
    owners: State
    shared: State  # All other tensors, as the base had them or the first task left them.
    tasks: list[TaskRecord]
    base: bool = False  # Whether the weights are a pretrained base. All tasks run on it, and none owns any.
    base_seal: str = ""
    mode: int = 0o666  # A new file with these contents is no more open than those that they came from.

    @property
    def lacks_base(self) -> bool:
        """Whether it holds only tasks, to be merged into a pack that has their base."""
        return self.base and not (self.weights or self.shared)

    def loaded(self) -> "Contents":
        """The same, with every task in memory."""
        return replace(self, tasks=[task.loaded() for task in self.tasks])

    def number(self, name: str) -> int:
        """The task's number in the owner maps, from 1."""
        for number, task in enumerate(self.tasks, start=1):
            if task.name == name:
                return number
        names = listing((task.name for task in self.tasks), 50)
        raise PacklightError(f"the pack has no task {name!r}. It has {names}.")

    def task(self, name: str) -> TaskRecord:
        return self.tasks[self.number(name) - 1]

    def seen_by(self, name: str, keys: Iterable[str] | None = None) -> State:
        """The backbone's tensors, or these of them, as a task sees them. Everything that runs one asks here.

        A tensor that the task sees unchanged is the pack's own, and not a copy.
        """
        number = self.number(name)
        self.require_base()
        state = {
            key: self._visible(key, number) if key in self.weights else self.shared[key]
            for key in ([*self.weights, *self.shared] if keys is None else keys)
        }
        for kind, stored in self.tasks[number - 1].adapters():
            state = kind.adapted(state, stored)
        return state

    def reference(self) -> State:
        """The network whose features all tasks describe their classes in: the base, or the first task's."""
        self.require_base()
        return {key: self._visible(key, 1) for key in self.weights} | self.shared

    def require_base(self) -> None:
        require(
            not self.lacks_base,
            f"this file holds tasks without their base, {self.spec.name!r}. Join it to a pack on that base "
            "with `packlight merge`.",
        )

    def _visible(self, key: str, number: int) -> Tensor:
        weight, owners = self.weights[key], self.owners[key]
        return weight if self.base else weight.masked_fill((owners > number) | (owners == FREE), 0)

"""What a pack holds, as plain data."""

from dataclasses import asdict, dataclass, field
from typing import Any

from packlight.networks.backbones import BackboneSpec
from packlight.networks.classifier import Preprocess
from packlight.networks.state import State


@dataclass
class PackedTask:
    """All that is one task's alone, except the prunable weights that it owns."""

    name: str
    classes: list[str]
    preprocess: Preprocess
    head: State
    state: State = field(default_factory=dict)  # Its own values of tensors that are not prunable.
    seal: str = ""
    results: dict[str, Any] = field(default_factory=dict)

    def description(self) -> dict[str, Any]:
        """What gives the logits their meaning, and so is sealed with the weights."""
        return {"name": self.name, "classes": self.classes, "preprocess": asdict(self.preprocess)}

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), **self.description()}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "PackedTask":
        return cls(**{**fields, "preprocess": Preprocess.from_dict(fields["preprocess"])})


@dataclass
class Contents:
    """A backbone, the owner of each prunable weight, and the tasks in the order they were added."""

    spec: BackboneSpec
    weights: State  # The prunable tensors, with every task's entries.
    owners: State
    shared: State  # All other tensors, as the first task left them.
    tasks: list[PackedTask]

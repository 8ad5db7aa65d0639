"""What a pack holds, as plain data."""

from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from packlight.networks.backbones import BackboneSpec
from packlight.networks.classifier import Preprocess
from packlight.networks.state import State
from packlight.packnet.bits import count_bits, from_bits
from packlight.packnet.ownership import FREE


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
    masks: State = field(default_factory=dict)  # By layer, a bit a weight: 1 if the task switches it off.

    def masked_weights(self) -> dict[str, int]:
        """How many weights the task switches off, in each layer that has a mask."""
        return {key: count_bits(bits) for key, bits in self.masks.items()}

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
    shared: State  # All other tensors, as the base had them or the first task left them.
    tasks: list[PackedTask]
    base: bool = False  # Whether the weights are a pretrained base. All tasks run on it, and none owns any.

    def hidden_from(self, number: int, key: str) -> Tensor:
        """Where task `number` sees zeros in a layer: free weights, later tasks', and those that it masks."""
        owners, masks = self.owners[key], self.tasks[number - 1].masks
        hidden = owners > number if self.base else (owners > number) | (owners == FREE)
        return hidden | from_bits(masks[key], owners.shape) if key in masks else hidden

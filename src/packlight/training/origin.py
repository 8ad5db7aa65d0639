"""The pack that a run adds to: all that planning the run needs of it, small enough for a checkpoint."""

from dataclasses import asdict, dataclass, field
from typing import Any

from packlight.errors import listing, require
from packlight.inference.pack import Pack
from packlight.networks.backbones import BackboneSpec
from packlight.networks.classifier import Preprocess
from packlight.packnet.ownership import FREE, MAX_TASKS


@dataclass(frozen=True)
class Origin:
    """With this in its checkpoint, a run is resumed and scored after the old pack is gone."""

    path: str
    seal: str
    spec: BackboneSpec
    preprocess: Preprocess
    dtype: str
    classes: dict[str, list[str]]  # By task, in the pack's order.
    free: list[int]  # By layer.
    norm: str | None
    pretrained: bool
    base: bool = False
    masks: bool = False
    layers: list[str] = field(default_factory=list)  # The keys of the prunable weights.

    @classmethod
    def of(cls, pack: Pack, path: str) -> "Origin":
        last, base = pack.contents.tasks[-1], pack.contents.base
        return cls(
            path,
            last.seal,
            pack.contents.spec,
            last.preprocess,
            str(last.head["weight"].dtype),
            {name: pack.classes(name) for name in pack.tasks},
            [
                0 if base else int((owners == FREE).count_nonzero())
                for owners in pack.contents.owners.values()
            ],
            last.results.get("norm"),
            last.results.get("pretrained", False),
            base,
            last.results.get("masks", False),
            list(pack.contents.weights),
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Origin":
        nested = {
            "spec": BackboneSpec(**fields["spec"]),
            "preprocess": Preprocess.from_dict(fields["preprocess"]),
        }
        return cls(**{**fields, **nested})

    def _is_full(self) -> bool:
        """Whether it shares out weights, and has none left."""
        return bool(self.free) and not self.base and not any(self.free)

    def hands_over(self, task: str, classes: list[str]) -> bool:
        """Whether this is the one task of a full pack, listed again so that it can be pruned."""
        if not self._is_full() or list(self.classes) != [task]:
            return False
        require(
            classes == self.classes[task],
            f"task {task!r} has the classes {listing(self.classes[task])} in the pack, and "
            f"{listing(classes)} in data.tasks. They must be the same, in the same order.",
        )
        return True

    def check_room(self, tasks: list[str], masks: bool) -> None:
        """Refuse tasks that cannot be added to the pack. With a base or masks, they need no free weight."""
        old = list(self.classes)
        cure = (
            f"List its task {old[0]!r} first in data.tasks, with its images, to prune and retrain it."
            if len(old) == 1
            else "Sealed tasks cannot give any up, so pack all tasks again with a larger model.reserve."
        )
        require(
            masks or not self._is_full(),
            f"the pack {self.path} is full: it has no free weights. {cure} Or set --model.masks true, and "
            "new tasks learn masks over the weights that are there.",
        )
        again = [name for name in tasks if name in old]
        require(
            not again, f"the pack already holds {listing(again)}. List only the new tasks, under new names."
        )
        require(len(old) + len(tasks) <= MAX_TASKS, f"a pack holds at most {MAX_TASKS} tasks.")

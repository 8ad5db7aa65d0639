"""The pack that a run adds to: all that planning the run needs of it, small enough for a checkpoint."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from packlight.errors import listing, require
from packlight.inference.pack import Pack
from packlight.networks.backbones import BackboneSpec
from packlight.networks.classifier import Preprocess
from packlight.pack.editing import without
from packlight.packnet.ownership import FREE, MAX_TASKS


def _adapter(results: dict[str, Any]) -> tuple[str, int | None]:
    return results.get("adapter") or ("mask" if results.get("masks") else "gains"), results.get("rank")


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
    adapters_updated: list[tuple[str, int | None]] = field(default_factory=list)  # Each name and rank, once.

    @classmethod
    def of(cls, pack: Pack, path: str, updated: Sequence[str] = ()) -> "Origin":
        """New tasks follow the settings of the pack's last task, or of the first that is `updated`."""
        pack.contents.require_base()
        base, last = pack.contents.base, pack.task(updated[0] if updated else pack.tasks[-1]).loaded()
        kept = without(pack.contents, updated) if updated else pack.contents
        return cls(
            path,
            last.seal,
            pack.contents.spec,
            last.preprocess,
            str(last.head["weight"].dtype),
            {task.name: list(task.classes) for task in pack.contents.tasks},
            [0 if base else int((owners == FREE).count_nonzero()) for owners in kept.owners.values()],
            last.results.get("norm"),
            last.results.get("pretrained", False),
            base,
            last.results.get("masks", False),
            list(pack.contents.weights),
            list(
                dict.fromkeys(
                    _adapter(own.results) for own in map(pack.task, updated) if own.as_target().learns
                )
            ),
        )

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "spec": self.spec.to_dict()}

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

    def check_room(self, tasks: list[str], masks: bool, updated: Sequence[str] = ()) -> None:
        """Refuse tasks that cannot be added to the pack. With a base or masks, they need no free weight."""
        old = [name for name in self.classes if name not in updated]
        cure = (
            f"List its task {listing(old)} first in data.tasks, with its images, to prune and retrain it."
            if len(old) == 1
            else "Sealed tasks cannot give any up, so pack all tasks again with a larger model.reserve."
        )
        require(
            masks or not self._is_full(),
            f"the pack {self.path} is full: it has no free weights. {cure} Or set --model.masks true, and "
            "new tasks learn masks over the weights that are there.",
        )
        again = [name for name in tasks if name in self.classes and name not in updated]
        require(
            not again,
            f"the pack already holds {listing(again)}. List only the new tasks, under new names, or name "
            "it in --model.update to train it again.",
        )
        require(
            self.base or len(old) + len(tasks) <= MAX_TASKS,
            f"a pack without a base holds at most {MAX_TASKS} tasks.",
        )

"""Removing, renaming and merging tasks. Every other task stays exactly as it is, or the edit is refused."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from packlight.errors import PacklightError, listing, require
from packlight.pack.records import Contents, TaskRecord
from packlight.pack.seal import chained, seal_on_base
from packlight.packnet.ownership import FREE, MAX_TASKS, total_by_owner


def without(contents: Contents, names: Collection[str]) -> Contents:
    """The pack without these tasks. Weights that they own become zero and free."""
    gone = {contents.number(name) for name in names}
    kept = [number for number in range(1, len(contents.tasks) + 1) if number not in gone]
    tasks = [contents.tasks[number - 1] for number in kept]
    if contents.base:
        return replace(contents, tasks=tasks)
    require(kept, "that would leave no task, and a pack without a base is nothing but its tasks.")
    for number in sorted(gone.intersection(_owning(contents))):
        later = [contents.tasks[other - 1].name for other in kept if other > number]
        require(
            not later,
            f"task {contents.tasks[number - 1].name!r} cannot be taken out: this pack has no base, and "
            f"{listing(later, 3)} run on the weights that it owns. Only the last tasks can go.",
        )
    renumbered = torch.zeros(MAX_TASKS + 1, dtype=torch.uint8)
    renumbered[kept] = torch.arange(1, len(kept) + 1, dtype=torch.uint8)
    owners = {key: renumbered[layer.int()] for key, layer in contents.owners.items()}
    weights = {key: weight.masked_fill(owners[key] == FREE, 0) for key, weight in contents.weights.items()}
    return chained(replace(contents, weights=weights, owners=owners, tasks=tasks))


def renamed(contents: Contents, name: str, new_name: str) -> Contents:
    number, tasks = contents.number(name), list(contents.tasks)
    require(new_name.strip(), "a task's name is empty.")
    require(
        all(task.name != new_name for task in tasks),
        f"the pack already has a task {new_name!r}. Choose another name.",
    )
    tasks[number - 1] = tasks[number - 1].renamed(new_name)
    return replace(contents, tasks=tasks) if contents.base else chained(replace(contents, tasks=tasks))


def amended(contents: Contents, task: TaskRecord) -> Contents:
    """The pack with this record, sealed anew, in the place of its namesake."""
    tasks, seal = list(contents.tasks), seal_on_base(task, contents.base_seal) if contents.base else ""
    tasks[contents.number(task.name) - 1] = replace(task, seal=seal, resealed="")
    return replace(contents, tasks=tasks) if contents.base else chained(replace(contents, tasks=tasks))


def without_base(contents: Contents) -> Contents:
    """The tasks alone. The base's seal stays, to say which base they need."""
    require(contents.base, "this pack has no base to leave out: its weights belong to its tasks.")
    return replace(contents, weights={}, owners={}, shared={})


def merged(packs: Sequence[Contents], labels: Sequence[str], replacing: bool) -> Contents:
    """The tasks of all packs, in order. With `replacing`, a later one takes the place of its namesake."""
    require(packs, "give at least one pack to merge.")
    first, tasks, homes = packs[0], dict[str, TaskRecord](), dict[str, str]()
    for pack, label in zip(packs, labels, strict=True):
        for task in first.tasks if not tasks else _to_add(first, pack, labels[0], label):
            if task.name in tasks and not replacing:
                raise PacklightError(
                    f"both {homes[task.name]} and {label} have a task {task.name!r}. Rename one, or let the "
                    "later one replace the earlier with --replace."
                )
            tasks[task.name], homes[task.name] = task, label
    whole = replace(next((pack for pack in packs if not pack.lacks_base), first), tasks=list(tasks.values()))
    for pack in packs:
        whole.mode &= pack.mode
    require(first.base or len(tasks) <= MAX_TASKS, f"a pack without a base holds at most {MAX_TASKS} tasks.")
    return whole if first.base else chained(whole)


def _to_add(first: Contents, pack: Contents, first_label: str, label: str) -> list[TaskRecord]:
    if first.base and pack.base:
        require(
            first.base_seal == pack.base_seal,
            f"{label} is on another base than {first_label}: {_base_name(pack)} against {_base_name(first)}.",
        )
        return pack.tasks
    require(
        not (first.base or pack.base),
        f"{label if first.base else first_label} has no base, so its tasks run only on its own weights.",
    )
    # Two packs that grew from one agree up to its last owner of weights. What follows is only adapters.
    trunk, other = (max(_owning(one), default=1) for one in (first, pack))
    require(
        trunk == other and first.tasks[trunk - 1].seal == pack.tasks[trunk - 1].seal,
        f"{first_label} and {label} have no base, and their tasks own different weights, which cannot share "
        "one backbone. Add the tasks of one to the other with fit --model.pack.",
    )
    added, held = pack.tasks[trunk:], {task.name for task in first.tasks[:trunk]}
    clash = [task.name for task in added if task.name in held]
    require(not clash, f"{listing(clash)} cannot be replaced: other tasks run on its weights.")
    return added


def _owning(contents: Contents) -> list[int]:
    """The numbers of the tasks that own any weight."""
    counts = total_by_owner(contents.owners, len(contents.tasks))
    return [number for number, count in enumerate(counts) if count and number != FREE]


def _base_name(contents: Contents) -> str:
    return f"{contents.spec.name!r} with the seal {contents.base_seal[:12]}"

"""What sets earlier pack formats apart. docs/pack-format.md lists them."""

from dataclasses import replace
from typing import Any

from packlight.adapters import ADAPTERS
from packlight.networks.classifier import Preprocess
from packlight.networks.state import State
from packlight.pack.records import FAMILIAR, Contents, TaskRecord
from packlight.pack.seal import backbone_seal, seal_on_base, verify_chain
from packlight.targets import USUAL


def inline_tasks(manifest: dict[str, Any], groups: dict[str, State]) -> list[TaskRecord]:
    """Return the tasks of formats 1 and 2, whose tensors lie among the backbone's. Later ones have none."""
    tasks = []
    for number, entry in enumerate(manifest["tasks"] if manifest["format_version"] < 3 else [], start=1):
        parts = {part: groups.get(f"{part}{number}", {}) for part in ADAPTERS}
        described = (entry["name"], entry["classes"], Preprocess.from_dict(entry["preprocess"]))
        tasks.append(TaskRecord(*described, groups[f"head{number}"], parts, entry["seal"], entry["results"]))
    return tasks


def with_base_seal(contents: Contents) -> Contents:
    """Format 2 chained the tasks on a base too. Check that chain, and seal each task against the base."""
    if not contents.base or contents.base_seal:
        return contents
    verify_chain(contents)
    base_seal = backbone_seal(contents)
    tasks = [replace(task, resealed=seal_on_base(task, base_seal)) for task in contents.tasks]
    return replace(contents, tasks=tasks, base_seal=base_seal)


def oldest_format(contents: Contents) -> int:
    """Return the first format that can hold these contents, so that an edit keeps a pack's readers."""
    ways = [task.preprocess for task in contents.tasks]
    if any(task.target != USUAL or task.holds(FAMILIAR) for task in contents.tasks):
        return 7
    if contents.spec.stages or any(way.shape for way in ways):
        return 6
    if any(way.follow_metadata for way in ways):
        return 5
    return 4 if any(way.interpolation != "bilinear" or way.torchvision_crop for way in ways) else 3

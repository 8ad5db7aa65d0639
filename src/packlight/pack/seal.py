"""SHA-256 seals over everything that decides a task's answers. docs/pack-format.md defines the bytes."""

import hashlib
import json
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packlight.errors import BrokenSealError
from packlight.networks.state import State
from packlight.pack.records import Contents, TaskRecord
from packlight.packnet.ownership import FREE

_CHUNK = 1 << 20


def backbone_seal(contents: Contents) -> str:
    """Covers all that no task owns. On a base, every task is sealed against it and nothing else."""
    return _digest(
        {
            "backbone": contents.spec.to_dict(),
            "layout": {key: _layout(weight) for key, weight in contents.weights.items()},
            "shared": _digests(contents.shared),
            **({"base": _digests(contents.weights)} if contents.base else {}),
        }
    )


def seal_on_base(task: TaskRecord, base_seal: str) -> str:
    """It leaves out the name, so that it survives every edit of the pack."""
    parts = {part: _digests(stored) for part, stored in task.stored_parts().items()}
    meaning = {key: value for key, value in task.description().items() if key != "name"}
    return _digest({"base": base_seal, **meaning, "parts": {"head": _digests(task.head), **parts}})


def verify_on_base(task: TaskRecord, base_seal: str) -> None:
    if seal_on_base(task, base_seal) != (task.resealed or task.seal):
        raise _broken(task)


def verify_base(contents: Contents) -> None:
    """Raise `BrokenSealError` if the base is not the one that the tasks were sealed against."""
    if not contents.lacks_base and backbone_seal(contents) != contents.base_seal:
        raise _broken(contents.tasks[0]) if contents.tasks else BrokenSealError("the base has changed.")


def compute_seals(contents: Contents) -> list[str]:
    """The chain of a shared-out pack. Each seal covers the one before, whose weights its task runs on."""
    owned = {key: _digests_by_owner(weight, contents.owners[key]) for key, weight in contents.weights.items()}
    seal = backbone_seal(contents)
    seals = []
    for number, task in enumerate(contents.tasks, start=1):
        weights = {key: by_owner[number] for key, by_owner in owned.items() if number in by_owner}
        parts = {part: _digests(stored) for part, stored in task.stored_parts(sealed_names=True).items()}
        own = {"head": _digests(task.head), "weights": weights, "state": {}, **parts}
        seal = _digest({"previous": seal, **task.description(), **own})
        seals.append(seal)
    return seals


def chained(contents: Contents) -> Contents:
    """A shared-out pack, with its chain of seals made anew."""
    sealed = zip(contents.tasks, compute_seals(contents), strict=True)
    return replace(contents, tasks=[replace(task, seal=seal) for task, seal in sealed])


def verify_chain(contents: Contents) -> None:
    for task, seal in zip(contents.tasks, compute_seals(contents), strict=True):
        if task.seal != seal:
            raise _broken(task)


def verify_seals(contents: Contents) -> None:
    """Raise `BrokenSealError` for the first task that is not as it was sealed."""
    if not contents.base:
        verify_chain(contents)
        return
    verify_base(contents)
    for task in contents.tasks:
        verify_on_base(task.loaded(), contents.base_seal)


def _broken(task: TaskRecord) -> BrokenSealError:
    return BrokenSealError(f"the seal of task {task.name!r} is broken: its network has changed.")


def raw_bytes(tensor: Tensor) -> np.ndarray:
    """A tensor's bytes in logical order, whatever its dtype, device and memory format."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def _digests_by_owner(weight: Tensor, owners: Tensor) -> dict[int, str]:
    """Hash each owner's (index, value) records. One sorted pass serves all tasks, in bounded memory."""
    values = raw_bytes(weight).view(f"<u{weight.element_size()}")
    flat = owners.numpy().reshape(-1)
    hashes: defaultdict[int, Any] = defaultdict(hashlib.sha256)
    for start in range(0, len(flat), _CHUNK):
        chunk = flat[start : start + _CHUNK]
        if not chunk.any():  # Nobody owns any of it, as in a base.
            continue
        order = np.argsort(chunk, kind="stable") + start
        records = np.empty(len(chunk), [("index", "<u4"), ("value", values.dtype)])
        records["index"], records["value"] = order, values[order]
        for owner, part in enumerate(np.split(records, np.bincount(chunk).cumsum()[:-1])):
            if owner != FREE and len(part):
                hashes[owner].update(part.tobytes())
    return {owner: digest.hexdigest() for owner, digest in hashes.items()}


def _layout(tensor: Tensor) -> list[Any]:
    return [str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]


def _digests(state: State) -> dict[str, list[Any]]:
    return {
        key: [*_layout(tensor), hashlib.sha256(raw_bytes(tensor).data).hexdigest()]
        for key, tensor in state.items()
    }


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()

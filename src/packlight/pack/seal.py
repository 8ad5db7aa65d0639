"""SHA-256 seals over everything that decides a task's logits. docs/pack-format.md defines the bytes."""

import hashlib
import json
from collections import defaultdict
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packlight.errors import BrokenSealError
from packlight.networks.state import State
from packlight.pack.records import Contents
from packlight.packnet.ownership import FREE

_CHUNK = 1 << 20


def compute_seals(contents: Contents) -> list[str]:
    """One seal a task. Each covers the one before, because a task runs on earlier tasks' weights too."""
    owned = {key: _digests_by_owner(weight, contents.owners[key]) for key, weight in contents.weights.items()}
    seal = _digest(
        {
            "backbone": asdict(contents.spec),
            "layout": {key: _layout(weight) for key, weight in contents.weights.items()},
            "shared": _digests(contents.shared),
            **({"base": _digests(contents.weights)} if contents.base else {}),
        }
    )
    seals = []
    for number, task in enumerate(contents.tasks, start=1):
        weights = {key: by_owner[number] for key, by_owner in owned.items() if number in by_owner}
        parts = {kind.sealed_as: _digests(stored) for kind, stored in task.adapters()}
        own = {"head": _digests(task.head), "weights": weights, "state": {}, **parts}
        seal = _digest({"previous": seal, **task.description(), **own})
        seals.append(seal)
    return seals


def verify_seals(contents: Contents) -> None:
    """Raise `BrokenSealError` for the first task that is not as it was sealed."""
    for task, seal in zip(contents.tasks, compute_seals(contents), strict=True):
        if task.seal != seal:
            raise BrokenSealError(f"the seal of task {task.name!r} is broken: its network has changed.")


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

"""The pack file: safetensors with a JSON manifest. docs/pack-format.md is its definition."""

import hashlib
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from packlight.adapters import ADAPTERS
from packlight.errors import BrokenSealError, PacklightError, require
from packlight.files import user_path, write_atomically
from packlight.networks.backbones import BackboneSpec
from packlight.networks.classifier import Preprocess
from packlight.networks.state import State
from packlight.pack.records import Contents, TaskRecord
from packlight.pack.seal import verify_seals
from packlight.packnet.bits import from_bit_planes, to_bit_planes
from packlight.packnet.ownership import FREE, MAX_TASKS, total_by_owner

FORMAT_VERSION = 2
MAX_HEADER_BYTES = 64 << 20


def save_pack(contents: Contents, path: Path) -> None:
    """Write sealed contents atomically. Equal contents give equal bytes."""
    count = len(contents.tasks)
    # A task still in training is left out, and its weights are free.
    owners = {key: layer.masked_fill(layer > count, FREE) for key, layer in contents.owners.items()}
    codes = [owner for owner, weights in enumerate(total_by_owner(owners, count)) if weights]
    tensors = {f"shared/{key}": tensor for key, tensor in contents.shared.items()}
    for key, weight in contents.weights.items():
        tensors[f"weights/{key}"] = weight if contents.base else weight.masked_fill(owners[key] == FREE, 0)
        tensors[f"owners/{key}"] = to_bit_planes(owners[key], codes)
    for number, task in enumerate(contents.tasks, start=1):
        tensors |= {f"head{number}/{key}": tensor for key, tensor in task.head.items()}
        for kind, stored in task.adapters():
            tensors |= {f"{kind.part}{number}/{key}": tensor for key, tensor in stored.items()}
    manifest = json.dumps(
        {
            "format_version": FORMAT_VERSION,
            "backbone": asdict(contents.spec),
            "base": contents.base,
            "layers": list(contents.weights),
            "owner_codes": codes,
            "tasks": [{**t.description(), "seal": t.seal, "results": t.results} for t in contents.tasks],
        }
    )
    tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
    content = save({**tensors, "checksum": _checksum(manifest)}, metadata={"packlight": manifest})
    require(
        int.from_bytes(content[:8], "little") <= MAX_HEADER_BYTES,
        f"cannot write {path}: its header would pass the limit of {MAX_HEADER_BYTES >> 20} MiB.",
    )
    write_atomically(path, content)


def read_pack(path: str | os.PathLike[str]) -> Contents:
    """Read a pack and check its seals. Nothing is unpickled."""
    file = user_path(path)
    try:
        contents = _read(file)
        verify_seals(contents)
    except OSError as error:
        hint = " A run's pack is the pack.safetensors inside it." if file.is_dir() else ""
        raise PacklightError(f"cannot read the pack {file}: {error.strerror or error}.{hint}") from None
    except BrokenSealError as error:
        raise BrokenSealError(f"{file} is damaged: {error}") from None
    except (SafetensorError, LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise PacklightError(f"{file} is damaged or is not a pack: {error}") from None
    return contents


def is_pack(path: Path) -> bool:
    """Whether a file has a pack's manifest, sound or not."""
    try:
        with safe_open(path, "pt") as file:
            return "packlight" in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False


def _read(path: Path) -> Contents:
    with path.open("rb") as raw:
        start = raw.read(9)
    require(
        start[8:] == b"{",
        f"{path} is not a pack: it is not a safetensors file. A run's pack is its pack.safetensors.",
    )
    require(
        int.from_bytes(start[:8], "little") <= MAX_HEADER_BYTES,
        f"{path} is damaged or is not a pack: its header passes the limit of {MAX_HEADER_BYTES >> 20} MiB.",
    )
    groups: dict[str, State] = {}
    with safe_open(path, "pt") as file:
        text = (file.metadata() or {}).get("packlight", "")
        require(text, f"{path} is a safetensors file, but not a pack: it has no packlight manifest.")
        manifest = json.loads(text)
        require(
            manifest["format_version"] <= FORMAT_VERSION,
            f"{path} has pack format {manifest['format_version']}, and this packlight reads up to "
            f"{FORMAT_VERSION}. Upgrade packlight.",
        )
        require(
            torch.equal(file.get_tensor("checksum"), _checksum(text)),
            f"{path} is damaged: its manifest does not match its checksum.",
        )
        for name in file.keys():  # noqa: SIM118  Not a dict.
            group, _, key = name.partition("/")
            # A copy, or the checked tensor would change with the memory-mapped file.
            groups.setdefault(group, {})[key] = file.get_tensor(name).clone()
    return _assemble(manifest, groups)


def _assemble(manifest: dict[str, Any], groups: dict[str, State]) -> Contents:
    count = len(manifest["tasks"])
    if not 0 < count <= MAX_TASKS or max(manifest["owner_codes"], default=0) > count:
        raise ValueError("its tasks and owners disagree")
    weights = {key: groups["weights"][key] for key in manifest["layers"]}
    owners = {
        key: from_bit_planes(groups["owners"][key], manifest["owner_codes"], weight.shape)
        for key, weight in weights.items()
    }
    tasks = [
        TaskRecord(
            task["name"],
            task["classes"],
            Preprocess.from_dict(task["preprocess"]),
            groups[f"head{n}"],
            {part: groups.get(f"{part}{n}", {}) for part in ADAPTERS},
            task["seal"],
            task["results"],
        )
        for n, task in enumerate(manifest["tasks"], start=1)
    ]
    spec, shared = BackboneSpec(**manifest["backbone"]), groups.get("shared", {})
    return Contents(spec, weights, owners, shared, tasks, manifest.get("base", False))  # Format 1 has none.


def _checksum(manifest: str) -> Tensor:
    return torch.tensor(list(hashlib.sha256(manifest.encode()).digest()), dtype=torch.uint8)

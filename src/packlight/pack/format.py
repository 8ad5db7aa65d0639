"""The pack file: safetensors with a JSON manifest. docs/pack-format.md is its definition."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from packlight.errors import BrokenSealError, PacklightError, listing, require
from packlight.files import mode_for_copies, user_path, write_atomically
from packlight.networks.backbones import BackboneSpec
from packlight.networks.state import State
from packlight.pack.migration import inline_tasks, oldest_format, with_base_seal
from packlight.pack.records import PARTS, Contents, TaskRecord
from packlight.pack.seal import verify_base, verify_chain
from packlight.pack.stored import HEAD, Source, Span, StoredTask, encoded
from packlight.packnet.bits import from_bit_planes, to_bit_planes
from packlight.packnet.ownership import FREE, MAX_TASKS, total_by_owner, uniform_owners
from packlight.targets import TARGETS, USUAL

FORMAT_VERSION = 7
MAX_HEADER_BYTES = 64 << 20
_MALFORMED = (LookupError, ValueError, TypeError, AttributeError, RuntimeError)
# The names that safetensors gives to dtypes.
_DTYPES = {"BOOL": torch.bool, "BF16": torch.bfloat16, "C64": torch.complex64}
_DTYPES |= {f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)}
_DTYPES |= {f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)}
_DTYPES |= {f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)}
_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}


def save_pack(contents: Contents, path: Path) -> None:
    """Write sealed contents atomically, one task at a time. Equal contents give equal bytes."""
    tensors, codes = _backbone_tensors(contents)
    tasks = [encoded(task) for task in contents.tasks]
    manifest = json.dumps(
        {
            "format_version": oldest_format(contents),
            "backbone": contents.spec.to_dict(),
            "base": contents.base,
            "base_seal": contents.base_seal,
            "layers": list(contents.weights),
            "owner_codes": codes,
            "tasks": [
                {**task.entry(), "parts": list(sizes)}
                for task, (sizes, _) in zip(contents.tasks, tasks, strict=True)
            ],
        }
    )
    # The library writes a file only from tensors that are all in memory, so the tasks are appended to one.
    start = memoryview(save({**tensors, "checksum": _checksum(manifest)}, metadata={"packlight": manifest}))
    data = start[8 + int.from_bytes(start[:8], "little") :]
    header, end = json.loads(bytes(start[8 : len(start) - len(data)])), len(data)
    for number, (sizes, _) in enumerate(tasks, start=1):
        for part, size in sizes.items():
            header[f"task{number}/{part}"] = {
                "dtype": "U8",
                "shape": [size],
                "data_offsets": [end, end + size],
            }
            end += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    require(
        len(text) <= MAX_HEADER_BYTES,
        f"cannot write {path}: its header would pass the limit of {MAX_HEADER_BYTES >> 20} MiB.",
    )

    def chunks() -> Iterator[bytes | memoryview]:
        yield from (len(text).to_bytes(8, "little"), text, data)
        for _, content in tasks:
            yield from content().values()

    write_atomically(path, chunks(), contents.mode)


def _backbone_tensors(contents: Contents) -> tuple[State, list[int]]:
    tensors, count = {f"shared/{key}": tensor for key, tensor in contents.shared.items()}, len(contents.tasks)
    # A task still in training is left out, and its weights are free.
    owners = {} if contents.base else {k: o.masked_fill(o > count, FREE) for k, o in contents.owners.items()}
    codes = [owner for owner, weights in enumerate(total_by_owner(owners, count)) if weights]
    for key, weight in contents.weights.items():
        tensors[f"weights/{key}"] = weight.masked_fill(owners[key] == FREE, 0) if owners else weight
    tensors |= {f"owners/{key}": to_bit_planes(layer, codes) for key, layer in owners.items()}
    return {key: tensor.contiguous() for key, tensor in tensors.items()}, codes


def read_pack(path: str | os.PathLike[str], keep_open: bool = True) -> Contents:
    """Read a pack and check its seals. Nothing is unpickled.

    On a base, each of several tasks is read and checked only when it is used. Without `keep_open` that
    goes for a single one too, and the file must then stay where it is.
    """
    file = user_path(path)
    try:
        contents = with_base_seal(_read(file, keep_open))
        contents.mode = mode_for_copies(file)
        if contents.base:
            verify_base(contents)
        else:
            verify_chain(contents)
    except OSError as error:
        hint = " A run's pack is the pack.safetensors inside it." if file.is_dir() else ""
        raise PacklightError(f"cannot read the pack {file}: {error.strerror or error}.{hint}") from None
    except BrokenSealError as error:
        raise BrokenSealError(
            str(error) if str(file) in str(error) else f"{file} is damaged: {error}"
        ) from None
    except _MALFORMED as error:
        raise PacklightError(f"{file} is damaged or is not a pack: {error}") from None
    return contents


def is_pack(path: Path) -> bool:
    """Whether a file has a pack's manifest, sound or not."""
    try:
        return "packlight" in _header(Source(path, keep_open=False))[0]["__metadata__"]
    except (OSError, PacklightError, *_MALFORMED):
        return False


def _header(source: Source) -> tuple[dict[str, Any], int]:
    """Return the header of a safetensors file, and the position at which its tensors start."""
    path, start = source.path, source.read((0, 9))
    length = int.from_bytes(start[:8], "little")
    require(
        start[8:] == b"{",
        f"{path} is not a pack: it is not a safetensors file. A run's pack is its pack.safetensors.",
    )
    require(
        length <= MAX_HEADER_BYTES,
        f"{path} is damaged or is not a pack: its header passes the limit of {MAX_HEADER_BYTES >> 20} MiB.",
    )
    return json.loads(source.read((8, length))), 8 + length


def _spans(header: dict[str, Any], start: int, size: int) -> dict[str, Span]:
    """Return where each tensor lies. Together they must fill the file, as a half-written one does not."""
    spans, position = {}, start
    offsets = sorted(
        (entry["data_offsets"], name) for name, entry in header.items() if name != "__metadata__"
    )
    for (first, end), name in offsets:
        if start + first != position or end < first:
            raise ValueError("its tensors overlap or leave a gap")
        spans[name], position = (position, end - first), start + end
    if position != size:
        raise ValueError(f"it has {size:,} bytes, and its header describes {position:,}")
    return spans


def _read(path: Path, keep_open: bool) -> Contents:
    source = Source(path, keep_open)
    header, start = _header(source)
    spans = _spans(header, start, source.size())
    manifest, groups = _manifest_and_tensors(source, header, spans)
    base, entries = manifest.get("base", False), manifest["tasks"]
    if (
        not entries
        or (len(entries) > MAX_TASKS and not base)
        or max(manifest["owner_codes"], default=0) > len(entries)
    ):
        raise ValueError("its tasks and owners disagree")
    weights = {key: groups["weights"][key] for key in manifest["layers"]}
    base_seal = manifest.get("base_seal", "")
    owners = uniform_owners(weights, FREE)
    for key, weight in () if base else weights.items():
        owners[key] = from_bit_planes(groups["owners"][key], manifest["owner_codes"], weight.shape)
    tasks = inline_tasks(manifest, groups) or _stored_tasks(entries, source, spans, base_seal)
    if not base or (keep_open and len(tasks) == 1):
        tasks = [task.loaded() for task in tasks]
    spec, shared = BackboneSpec(**manifest["backbone"]), groups.get("shared", {})
    return Contents(spec, weights, owners, shared, tasks, base, base_seal)


def _manifest_and_tensors(
    source: Source, header: dict[str, Any], spans: dict[str, Span]
) -> tuple[dict[str, Any], dict[str, State]]:
    """The manifest, and by their prefix all tensors but the tasks' stored parts."""
    path, text = source.path, (header.get("__metadata__") or {}).get("packlight", "")
    require(text, f"{path} is a safetensors file, but not a pack: it has no packlight manifest.")
    manifest = json.loads(text)
    require(
        manifest["format_version"] <= FORMAT_VERSION,
        f"{path} has pack format {manifest['format_version']}, and this packlight reads up to "
        f"{FORMAT_VERSION}. Upgrade packlight.",
    )
    require(
        torch.equal(source.read_tensor(spans["checksum"]), _checksum(text)),
        f"{path} is damaged: its manifest does not match its checksum.",
    )
    groups: dict[str, State] = {}
    for name in sorted(name for name in spans if not name.startswith("task")):
        (group, _, key), entry = name.partition("/"), header[name]
        tensor = source.read_tensor(spans[name]).view(_DTYPES[entry["dtype"]])
        groups.setdefault(group, {})[key] = tensor.view(entry["shape"])
    return manifest, groups


def _stored_tasks(
    entries: list[dict[str, Any]], source: Source, spans: dict[str, Span], base_seal: str
) -> list[TaskRecord]:
    tasks = list[TaskRecord]()
    for number, entry in enumerate(entries, start=1):
        unknown = [part for part in entry["parts"] if part != HEAD and part not in PARTS]
        unknown += {entry.get("target", USUAL)} - TARGETS.keys()
        require(
            not unknown,
            f"task {entry['name']!r} in {source.path} has the part or target {listing(unknown)}, which this "
            "packlight does not know. Upgrade packlight.",
        )
        own = {part: spans[f"task{number}/{part}"] for part in entry["parts"]}
        tasks.append(StoredTask(entry, source, own, base_seal))
    return tasks


def _checksum(manifest: str) -> Tensor:
    return torch.tensor(list(hashlib.sha256(manifest.encode()).digest()), dtype=torch.uint8)

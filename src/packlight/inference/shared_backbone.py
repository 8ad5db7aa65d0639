"""One backbone in memory, which gives the features of any task of a pack."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain
from threading import Lock

import torch
from torch import Tensor, nn

from packlight.adapters import ADAPTERS
from packlight.adapters.protocol import ByRow, Factors
from packlight.devices import sent
from packlight.errors import require
from packlight.inference.heat_maps import evidence
from packlight.inference.mixing import Mixing, UnmixableError
from packlight.inference.reference import Reference
from packlight.networks.classifier import Pool
from packlight.networks.stages import own_features
from packlight.networks.state import State, caching_layers, call_with, forget, places_of, state_of
from packlight.pack.records import Contents, TaskRecord
from packlight.seeds import generator

_CACHE_BYTES = 512 << 20  # For the whole weights of the tasks that ran last.
# How far a mixed pass may be from the tasks' own, relative to the features' size. A GPU rounds the inputs of
# convolutions to the ten bits of TF32.
_TOLERANCE, _GPU_TOLERANCE = 1e-4, 5e-3


class SharedBackbone:
    """`backbone` holds the pack's tensors, which never change. Passes take turns, on standardised images."""

    def __init__(self, backbone: nn.Module, contents: Contents, device: torch.device | str) -> None:
        require(
            torch.device(device).type != "mps" or contents.tasks[0].head["weight"].dtype != torch.float64,
            "this pack is in float64, which Apple's MPS does not have. Run it on the CPU.",
        )
        self.network = backbone.eval().requires_grad_(False).to(device)
        self._state, self._places = state_of(backbone), places_of(backbone)
        for tensor in self._state.values():
            tensor.data = _channels_last(tensor.data)
        self._keys = {id(tensor): key for key, tensor in self._state.items()}
        self._caching, self._device = caching_layers(backbone), torch.device(device)
        # On a CPU these are the backbone's own tensors, so the base is held once.
        self._host = {key: tensor.detach().cpu() for key, tensor in self._state.items()}
        self.contents = replace(
            contents,
            weights={key: self._host[key] for key in contents.weights},
            shared={key: self._host[key] for key in contents.shared},
            tasks=[_for_gathering(task.loaded()) for task in contents.tasks],
        )
        # A pack's only task is faster with its adapter folded into the weights.
        several, tasks = contents.base and len(contents.tasks) > 1, self.contents.tasks
        self._readers = {
            task.name: own.to(device) for task in tasks if (own := task.as_target().reader(backbone))
        }
        plain = (task for task in tasks if task.name not in self._readers)
        self._mixable = {task.name: task for task in plain if several and _goes_by_row(task)}
        self._numbers = {name: number for number, name in enumerate(self._mixable)}
        self._resident: dict[str, ByRow | None] = {}
        size = sum(tensor.nbytes for tensor in self._host.values())
        self._changed_by = lru_cache(max(_CACHE_BYTES // max(size, 1), 2))(
            partial(_changed_tensors, self.contents, self._host, device)
        )
        self._mixes: dict[torch.Size, bool] = {}
        self._reference: Reference | None = None
        self._lock = Lock()  # A task's own pass puts its tensors in the backbone's places while it runs.

    @torch.no_grad()
    def reference(self, images: Tensor) -> Tensor:
        with self._lock:
            self._reference = self._reference or Reference(self.network, self._last, images)
            return self._reference(images)

    @torch.no_grad()
    def features(self, images: Tensor, tasks: Sequence[str]) -> list[Tensor]:
        """What the head of each row's task gets."""
        with self._lock:
            mixes = not self._mixable.keys().isdisjoint(tasks) and self._can_mix(images)
            groups: dict[str | None, list[int]] = {}
            for row, task in enumerate(tasks):
                groups.setdefault(None if mixes and task in self._mixable else task, []).append(row)
            found = [
                self._mixed([self._mixable[tasks[row]] for row in rows], own)
                if task is None
                else self._alone(task, own)
                for task, rows in groups.items()
                for own in [images if len(groups) == 1 else images[sent(torch.tensor(rows), self._device)]]
            ]
        by_row = dict(zip(chain(*groups.values()), chain(*found), strict=True))
        return [by_row[row] for row in range(len(tasks))]

    @torch.no_grad()
    def unadapted(self, images: Tensor) -> Tensor:
        """Features that no task's adapter has shaped: those of the stages, or else the reference ones."""
        if not self.contents.spec.stages:
            return self.reference(images)
        with self._lock:
            return self._alone(None, images)

    def heat(self, images: Tensor, task: str, direction: Tensor) -> Tensor:
        """Where the images move the task's features in this direction."""
        with self._lock:
            if reader := self._readers.get(task):
                return reader.heat(images)
            return evidence(self.network, images, lambda own: self._alone(task, own) @ direction)

    def _last(self, images: Tensor) -> Tensor:
        return own_features(self.network, self._alone(None, images))

    def _alone(self, task: str | None, images: Tensor) -> Tensor:
        forget(self._caching)
        if task in self._readers:  # Such a task runs on the base as it is.
            return self._readers[task](images)
        return Pool()(call_with(self.network, self._places, self._changed_by(task), images))

    def _mixed(self, tasks: Sequence[TaskRecord], images: Tensor) -> Tensor:
        rows_of = self._gathering(tasks) if self._device.type == "cpu" else self._selecting(tasks)

        def gather(key: str) -> ByRow | None:
            return _mapped(rows_of(key), lambda own: own.to(self._state[key].dtype))

        forget(self._caching)
        with Mixing(self._keys, gather, len(images)):
            output = self.network(images)
        return Pool()(output)

    def _selecting(self, tasks: Sequence[TaskRecord]) -> Callable[[str], ByRow | None]:
        """A device holds the tensors of all tasks, stacked, so that a batch sends it only their numbers."""
        if not self._resident:
            of_all = self._gathering(list(self._mixable.values()))
            self._resident = {
                key: _mapped(of_all(key), lambda own: own.to(self._device)) for key in self._host
            }
        numbers = sent(torch.tensor([self._numbers[task.name] for task in tasks]), self._device)
        return lambda key: _mapped(self._resident[key], lambda own: own[numbers])

    def _gathering(self, tasks: Sequence[TaskRecord]) -> Callable[[str], ByRow | None]:
        stored = {
            kind: parts
            for part, kind in ADAPTERS.items()
            if any(parts := [t.parts.get(part, {}) for t in tasks])
        }

        def gather(key: str) -> ByRow | None:
            """One tensor at a time, so that the rows are still in the processor's cache when used."""
            found = [
                (kind.by_row({key: self._host[key]}, own) or {}).get(key) for kind, own in stored.items()
            ]
            given = [rows for rows in found if rows is not None]
            if len(given) > 1:
                raise UnmixableError
            return next(iter(given), None)

        return gather

    def _can_mix(self, like: Tensor) -> bool:
        if like.shape[1:] not in self._mixes:
            self._mixes[like.shape[1:]] = self._mixes_rightly(like)
        return self._mixes[like.shape[1:]]

    def _mixes_rightly(self, like: Tensor) -> bool:
        """Compare a mixed pass with the tasks' own, on tasks that between them change all that any does."""
        tasks, changed = list[TaskRecord](), set[tuple[str, str]]()
        for task in self._mixable.values():
            own = {(kind.part, key) for kind, stored in task.adapters() for key in stored}
            if len(tasks) < 2 or not own <= changed:
                tasks, changed = [*tasks, task], changed | own
        tasks.append(tasks[-1])
        images = torch.randn(len(tasks), *like.shape[1:], generator=generator("mixing")).to(like)
        try:
            mixed = self._mixed(tasks, images)
        except Exception:  # It is other people's code, on tensors of shapes that it may not expect.
            return False
        alone = torch.cat(
            [self._alone(task.name, image[None]) for task, image in zip(tasks, images, strict=True)]
        )
        self._changed_by.cache_clear()
        return bool((mixed - alone).norm() <= (_TOLERANCE if like.is_cpu else _GPU_TOLERANCE) * alone.norm())


def _mapped(rows: ByRow | None, change: Callable[[Tensor], Tensor]) -> ByRow | None:
    if isinstance(rows, Factors):
        return Factors(change(rows.down), change(rows.up))
    return None if rows is None else change(rows)


def _changed_tensors(contents: Contents, base: State, device: torch.device | str, task: str | None) -> State:
    """Those that a task, or with None the reference network, sees differently from the backbone's own."""
    state = contents.reference() if task is None else contents.seen_by(task)
    return {key: _channels_last(own.to(device)) for key, own in state.items() if own is not base[key]}


def _goes_by_row(task: TaskRecord) -> bool:
    return all(kind.by_row({}, []) is not None for kind, _ in task.adapters())


def _for_gathering(task: TaskRecord) -> TaskRecord:
    parts = {part: {key: _channels_last(one) for key, one in own.items()} for part, own in task.parts.items()}
    return replace(task, parts=parts)


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

"""What images add to a finished task, without training: its statistics, or further classes."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from packlight.errors import DivergedError, listing, require
from packlight.images.augment import as_batch
from packlight.images.decoding import Item, scaled_pixels
from packlight.inference.calibration import fit_temperature
from packlight.inference.class_statistics import ClassStatistics
from packlight.inference.pack import Pack
from packlight.inference.routing import statistics_of
from packlight.networks.classifier import Preprocess
from packlight.networks.head_fitting import MOST_REGRESSED, balanced, fit_further_rows
from packlight.pack.editing import amended
from packlight.pack.records import STATISTICS

_IMAGES, _LEAST_A_CLASS, _BATCH = 5000, 20, 64
Batches = Callable[[Preprocess], Iterable[Tensor]]  # Gives the same images as floats, prepared in any way.


def images_to_measure(labels: np.ndarray) -> np.ndarray:
    """The indices of those that statistics are taken from."""
    return balanced(labels, _IMAGES, _LEAST_A_CLASS)


def measure(pack: Pack, task: str, batches: Batches, labels: Tensor, device: torch.device) -> ClassStatistics:
    """A task's statistics, from its training images."""
    reference, own = _features(pack, task, batches, device)
    head, contents = pack.task(task).head, pack.contents
    is_calibrated = contents.base and contents.spec.stages and len(head["bias"]) <= MOST_REGRESSED
    temperature = 1.0 if is_calibrated else fit_temperature(reference, own, head, labels)
    return ClassStatistics.measure(reference, own, labels, temperature)


def with_statistics(pack: Pack, task: str, images: dict[str, list[str]], device: torch.device) -> Pack:
    """A new pack in which the task has statistics, from its training images by class. No logit changes."""
    record = pack.task(task).loaded()
    absent = [name for name in record.classes if not images.get(name)]
    require(not absent, f"statistics need images of every class, and there are none of {listing(absent)}.")
    items, labels = _chosen([images[name] for name in record.classes])
    found = measure(pack, task, partial(batches_of, items), labels, device)
    return Pack(amended(pack.contents, replace(record, parts=record.parts | {STATISTICS: found.stored()})))


def with_classes(pack: Pack, task: str, images: dict[str, list[str]], device: torch.device) -> Pack:
    """A new pack in which the task has these classes too, after its own. Those keep their logits."""
    record = pack.task(task).loaded()
    statistics = statistics_of(record)
    require(
        statistics,
        f"task {task!r} has no statistics to stand in for its old images. Add them with "
        "`packlight calibrate`, or train it again with `fit --model.update`.",
    )
    assert statistics
    items, labels = _chosen(list(images.values()))
    reference, own = _features(pack, task, partial(batches_of, items), device)
    grown = replace(
        record,
        classes=[*record.classes, *images],
        head=fit_further_rows(record.head, statistics.own_means, own, labels),
        parts=record.parts | {STATISTICS: statistics.with_classes(reference, own, labels).stored()},
        results=record.results | dict.fromkeys(("top1", "top5", "balanced_top1")),  # They had fewer classes.
    )
    return Pack(amended(pack.contents, grown))


def _features(pack: Pack, task: str, batches: Batches, device: torch.device) -> tuple[Tensor, Tensor]:
    """The reference features and the task's own."""
    predictor, way = pack.for_task(task).predictor(device), pack.preprocess(task)
    views: Iterable[tuple[Tensor, Tensor]] = ((batch, batch) for batch in batches(way))
    if way.shape:
        views = zip(batches(way.square), batches(way), strict=True)
    both = [(predictor.features(square).cpu(), predictor.features(own, task).cpu()) for square, own in views]
    reference, own = (torch.cat(one).float() for one in zip(*both, strict=True))
    if not (reference.isfinite().all() and own.isfinite().all()):
        raise DivergedError(task)
    return reference, own


def _chosen(by_class: Sequence[Sequence[str]]) -> tuple[list[str], Tensor]:
    items = [item for own in by_class for item in own]
    labels = np.repeat(np.arange(len(by_class)), [len(own) for own in by_class])
    chosen = images_to_measure(labels)
    return [items[index] for index in chosen], torch.from_numpy(labels[chosen])


def batches_of(items: Sequence[Item], preprocess: Preprocess) -> Iterable[Tensor]:
    """The images as float batches, prepared in this way."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in range(0, len(items), _BATCH):
            pixels = pool.map(partial(scaled_pixels, preprocess=preprocess), items[start : start + _BATCH])
            yield as_batch(list(pixels), preprocess)

"""What images add to a finished task, without training: its statistics, or further classes."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from packlight.data.labelled import Labelled
from packlight.data.samples import Samples
from packlight.errors import DivergedError, listing, require
from packlight.images.augment import as_batch
from packlight.images.decoding import Item, scaled_pixels
from packlight.inference.calibration import fit_temperature
from packlight.inference.class_statistics import ClassStatistics
from packlight.inference.pack import Pack
from packlight.inference.predictor import Predictor
from packlight.inference.routing import statistics_of
from packlight.networks.classifier import Preprocess
from packlight.networks.head_fitting import MOST_REGRESSED, balanced, fit_further_rows
from packlight.networks.state import State
from packlight.pack.editing import amended
from packlight.pack.records import FAMILIAR, STATISTICS
from packlight.targets import Target

_IMAGES, _LEAST_A_CLASS, _BATCH = 5000, 20, 64
# Unseen photos lie this much farther out than those that the adapter trained on, even if these are left out.
_TRAINED_ON = 1.15
_OF_FEWER_CLASSES = ("top1", "top5", "balanced_top1", "score", "interval")
Batches = Callable[[Preprocess], Iterable[Tensor]]  # Gives the same images as floats, prepared in any way.


def images_to_measure(labels: np.ndarray) -> np.ndarray:
    """The indices of those that statistics are taken from."""
    return balanced(labels, _IMAGES, _LEAST_A_CLASS)


def measure(
    pack: Pack,
    task: str,
    batches: Batches,
    chosen: Samples,
    device: torch.device,
    held: Iterable[Tensor] = (),
) -> dict[str, State]:
    """The parts that hold a task's statistics, from its training images and any batches of `held` ones.

    Without a base, a task's own features have fitted those images too closely to say how far others lie.
    """
    predictor = pack.for_tasks(task).predictor(device)
    reference, own = _features(predictor, task, batches)
    labels, groups = torch.from_numpy(chosen.labels), torch.from_numpy(chosen.group_numbers)
    head, contents = pack.task(task).head, pack.contents
    is_calibrated = contents.base and contents.spec.stages and len(head["bias"]) <= MOST_REGRESSED
    is_calibrated = is_calibrated or not pack.task(task).as_target().competes
    temperature = 1.0 if is_calibrated else fit_temperature(reference, own, head, labels, groups)
    found = {STATISTICS: ClassStatistics.measure(reference, own, labels, temperature, groups)}
    if contents.base:
        learns = pack.task(task).as_target().learns
        unseen = [predictor.features(batch, task).cpu() for batch in (held if learns else ())]
        familiar = ClassStatistics.of_features(own, labels, groups, torch.cat(unseen) if unseen else None)
        margin = _TRAINED_ON if learns and not unseen else 1
        found[FAMILIAR] = replace(familiar, distances=margin * familiar.distances)
    return {part: one.stored() for part, one in found.items()}


def with_statistics(pack: Pack, task: str, images: Labelled, device: torch.device) -> Pack:
    """A new pack in which the task has statistics, from its training images. No logit changes."""
    record = pack.task(task).loaded()
    present, target = set(images.labels.values()), record.as_target()
    absent = [name for name in record.classes if target.competes and name not in present]
    require(not absent, f"statistics need images of every class, and there are none of {listing(absent)}.")
    chosen = _chosen(images, target)
    found = measure(pack, task, partial(batches_of, chosen.items.tolist()), chosen, device)
    return Pack(amended(pack.contents, replace(record, parts=record.parts | found)))


def with_classes(pack: Pack, task: str, images: Labelled, device: torch.device) -> Pack:
    """A new pack in which the task has these classes too, after its own. Those keep their logits."""
    record = pack.task(task).loaded()
    statistics = statistics_of(record)
    require(
        statistics,
        f"task {task!r} has no statistics to stand in for its old images. Add them with "
        "`packlight calibrate`, or train it again with `fit --model.update`.",
    )
    assert statistics
    classes = list(dict.fromkeys(images.labels.values()))
    chosen = _chosen(images, type(record.as_target())(classes))
    labels, groups = torch.from_numpy(chosen.labels), torch.from_numpy(chosen.group_numbers)
    predictor = pack.for_tasks(task).predictor(device)
    reference, own = _features(predictor, task, partial(batches_of, chosen.items.tolist()))
    parts = {STATISTICS: statistics.with_classes(reference, own, labels, groups).stored()}
    if familiar := statistics_of(record, FAMILIAR):
        parts[FAMILIAR] = familiar.with_features(own, labels, groups).stored()
    grown = replace(
        record,
        classes=[*record.classes, *classes],
        head=fit_further_rows(record.head, statistics.own_means, own, labels),
        parts=record.parts | parts,
        results=record.results | dict.fromkeys(_OF_FEWER_CLASSES),
    )
    return Pack(amended(pack.contents, grown))


def _features(predictor: Predictor, task: str, batches: Batches) -> tuple[Tensor, Tensor]:
    """The reference features and the task's own."""
    way = predictor.task(task).preprocess
    views: Iterable[tuple[Tensor, Tensor]] = ((batch, batch) for batch in batches(way))
    if way.shape:
        views = zip(batches(way.square), batches(way), strict=True)
    both = [(predictor.features(square).cpu(), predictor.features(own, task).cpu()) for square, own in views]
    reference, own = (torch.cat(one).float() for one in zip(*both, strict=True))
    if not (reference.isfinite().all() and own.isfinite().all()):
        raise DivergedError(task)
    return reference, own


def _chosen(images: Labelled, target: Target) -> Samples:
    samples = images.samples(target)
    samples = samples if samples.only_scored is None else samples.take(~samples.only_scored)
    require(len(samples), f"there are no images of {listing(target.classes)}.")
    return samples.take(images_to_measure(samples.labels))


def batches_of(items: Sequence[Item], preprocess: Preprocess) -> Iterable[Tensor]:
    """The images as float batches, prepared in this way."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in range(0, len(items), _BATCH):
            pixels = pool.map(partial(scaled_pixels, preprocess=preprocess), items[start : start + _BATCH])
            yield as_batch(list(pixels), preprocess)

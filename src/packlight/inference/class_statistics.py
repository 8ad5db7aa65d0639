"""Where a task's classes lie among the reference features, in a form that adds up over classes and tasks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packlight.networks.state import State, snapshot

FOLDS = 10
_MOST_SCATTER = 1 << 18  # Bytes. That is the whole scatter of 512 features, and the main axes of more.
_MOST_DISTANCES = 199
_PRIOR_IMAGES = 300.0  # How many images' worth of a round covariance is mixed into the measured one.


def directions(features: Tensor) -> Tensor:
    """Features of unit length. Their length says more of an image's contrast than of its class."""
    return F.normalize(features.cpu().double(), dim=1)


def class_means(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Each class's mean, which is zero if it has no image, and its count."""
    members = F.one_hot(labels, classes).T
    counts = members.sum(1)
    return members.to(features.dtype) @ features / counts.clamp(min=1)[:, None], counts


def folds(labels: Tensor) -> list[Tensor]:
    """Boolean maps that divide the images, and each class as evenly as it can be."""
    places = labels.argsort(stable=True).argsort() % FOLDS
    return [places == fold for fold in range(min(FOLDS, len(labels)))]


def _prior(trace: float, width: int, freedom: int) -> float:
    """What is added to a scatter in every direction."""
    return _PRIOR_IMAGES * max(trace / (width * max(freedom, 1)), 1e-9)


class Gaussians:
    """A normal distribution for each class, all with one covariance: linear discriminant analysis."""

    def __init__(self, means: Tensor, scatter: Tensor, freedom: int) -> None:
        """`scatter` sums the outer products of deviations from the means, and `freedom` is their number."""
        prior = _prior(float(scatter.trace()), len(scatter), freedom) * torch.eye(len(scatter))
        self._root = torch.linalg.cholesky((scatter + prior) / (freedom + _PRIOR_IMAGES))
        self._means = self._whitened(means)

    @classmethod
    def of_images(cls, points: Tensor, labels: Tensor) -> "Gaussians":
        present, labels = labels.unique(return_inverse=True)
        means, _ = class_means(points, labels, len(present))
        deviations = points - means[labels]
        return cls(means, deviations.T @ deviations, len(labels) - len(present))

    @classmethod
    def of_tasks(cls, tasks: Iterable["ClassStatistics"]) -> "Gaussians":
        """The classes of all these, in order."""
        means, scatter, freedom = [], torch.zeros((), dtype=torch.float64), 0
        for task in tasks:
            means.append(task.means.double())
            scatter, freedom = scatter + task.scatter(), freedom + int((task.counts - 1).sum())
        return cls(torch.cat(means), scatter, freedom)

    def distances(self, points: Tensor, classes: Any = slice(None)) -> Tensor:
        """Squared Mahalanobis distances, N x classes."""
        return torch.cdist(self._whitened(points), self._means[classes]).square()

    def _whitened(self, points: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self._root, points.T, upper=False).T


@dataclass(frozen=True)
class ClassStatistics:
    """The `statistics` part of a task. docs/pack-format.md defines each tensor."""

    means: Tensor
    counts: Tensor
    axes: Tensor
    axis_scales: Tensor
    rest: Tensor
    distances: Tensor
    own_means: Tensor
    temperature: Tensor

    @classmethod
    def measure(cls, reference: Tensor, own: Tensor, labels: Tensor, temperature: float) -> "ClassStatistics":
        """From the reference features and the task's own, of images of every class."""
        points, classes = directions(reference), int(labels.max()) + 1
        means, counts = class_means(points, labels, classes)
        unseen = [
            Gaussians.of_images(points[~held], labels[~held]).distances(points[held]).amin(1)
            for held in (folds(labels) if len(labels) > 1 else ())
        ]
        return cls(
            means.half(),
            counts,
            *_compressed(points - means[labels]),
            _spread_of(torch.cat(unseen) if unseen else torch.zeros(1)),
            class_means(own.cpu().float(), labels, classes)[0],
            torch.tensor([temperature]),
        )

    def with_classes(self, reference: Tensor, own: Tensor, labels: Tensor) -> "ClassStatistics":
        """The same with further classes, which `labels` number from 0."""
        new, points = self.measure(reference, own, labels, 1.0), directions(reference)
        old_images, unseen = int(self.counts.sum()), []
        for held in folds(labels) if len(labels) > 1 else ():
            others = self.measure(
                reference[~held], own[~held], labels[~held].unique(return_inverse=True)[1], 1.0
            )
            unseen.append(Gaussians.of_tasks([self, others]).distances(points[held]).amin(1))
        # Old and new distances count as their images do.
        old = self.distances.double().quantile(torch.linspace(0, 1, old_images, dtype=torch.float64))
        axes, scales, rest = _compressed(torch.cat([self._factor(), new._factor()]))
        joined = {key: torch.cat([getattr(self, key), getattr(new, key)]) for key in _BY_CLASS}
        return replace(
            self,
            **joined,
            axes=axes,
            axis_scales=scales,
            rest=self.rest + new.rest + rest,
            distances=_spread_of(torch.cat([old, *unseen])),
        )

    def stored(self) -> State:
        return snapshot({field.name: getattr(self, field.name) for field in fields(self)})

    def scatter(self) -> Tensor:
        factor = self._factor()
        return factor.T @ factor + self.rest.double().diag()

    def nearest(self, points: Tensor) -> Tensor:
        """Each point's squared Mahalanobis distance to the nearest class, under this task's scatter alone.

        The axes are orthogonal, so nothing is inverted, and a batch of many tasks needs no cache.
        """
        (count, width), freedom = self.axes.shape, int(self.counts.sum()) - len(self.counts)
        axes, rest = self.axes.float(), float(self.rest.sum())
        squares = torch.linalg.vector_norm(axes, dim=1).square()
        spread = squares * self.axis_scales.square()
        prior = _prior(float(spread.sum()) + rest, width, freedom)
        across = prior + rest / max(width - count, 1)  # The scatter in each direction that the axes miss.
        both = torch.cat([points.float(), self.means.float()])
        both = both - both[-1]  # Small values, for float32.
        both = both - (both @ axes.T * ((1 - (across / (spread + prior)).sqrt()) / squares)) @ axes
        closest = torch.cdist(both[: len(points)], both[len(points) :]).amin(1)
        return closest.square() * ((freedom + _PRIOR_IMAGES) / across)

    def limit(self, rate: float) -> float:
        """The distance within which this share of the task's unseen images lie."""
        # Of m sorted distances, a new one is below the k-th with probability k / (m + 1).
        distances, count = self.distances.double(), len(self.distances)
        if (place := rate * (count + 1)) <= count:
            return float(distances.quantile(max(place - 1, 0) / max(count - 1, 1)))
        tail = distances[count // 2 :]  # Beyond the largest, the upper half goes on exponentially.
        return float(tail[-1] - (tail - tail[0]).mean() * math.log((count + 1) * (1 - rate)))

    def _factor(self) -> Tensor:
        return self.axes.double() * self.axis_scales.double()[:, None]


_BY_CLASS = ("means", "counts", "own_means")


def _compressed(deviations: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Their scatter's principal axes in 8 bits, a scale for each, and the diagonal of what they miss."""
    _, lengths, axes = torch.linalg.svd(deviations, full_matrices=False)
    kept = min(int((lengths > 1e-4 * lengths[0]).sum()), _MOST_SCATTER // deviations.shape[1])
    rows = lengths[:, None] * axes
    scales = rows[:kept].abs().amax(1) / 127
    return (
        (rows[:kept] / scales[:, None]).round().to(torch.int8),
        scales.float(),
        rows[kept:].square().sum(0).float(),
    )


def _spread_of(distances: Tensor) -> Tensor:
    """Sorted, and if they are many, as few that stand at equal steps among them."""
    ordered, count = distances.sort().values.float(), len(distances)
    if count <= _MOST_DISTANCES:
        return ordered
    return ordered[torch.arange(1, _MOST_DISTANCES + 1) * (count + 1) // (_MOST_DISTANCES + 1) - 1]

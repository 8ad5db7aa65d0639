"""Where a task's classes lie among the reference features, in a form that adds up over classes and tasks.

An exact mean or scatter of few images tells which images those were. So small classes' means are blurred, and
only those axes of the scatter are kept that many images share. docs/measurements.md has what still shows.
"""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from packlight.metrics.intervals import upper_limit
from packlight.networks.head_fitting import class_means, evenly
from packlight.networks.state import State, snapshot

_FOLDS, _MOST_HELD = 10, 200  # The second is the most images of a fold whose distances are taken.
_MOST_SCATTER = 1 << 18  # Bytes. That is the whole scatter of 512 features, and the main axes of more.
_MOST_DEVIATIONS = 5000  # That the axes are taken from.
_MOST_DISTANCES = 199
_PRIOR_IMAGES = 300.0  # How many images' worth of a round covariance is mixed into the measured one.
_IMAGES_WITHOUT_AXES, _IMAGES_AN_AXIS = 100, 15
_CROWD = 50  # The mean of a class of so many images gets no noise.
# These scale the noise in `means`, in `own_means`, in the centre that both are drawn to, and in `rest`.
_MEAN_BLUR, _OWN_BLUR, _CENTRE_BLUR, _VARIANCE_BLUR = 4.0, 16.0, 400.0, 80.0


def directions(features: Tensor) -> Tensor:
    """Features of unit length. Their length says more of an image's contrast than of its class."""
    return F.normalize(features.cpu().double(), dim=1)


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
    def of_tasks(cls, tasks: Iterable["ClassStatistics"]) -> "Gaussians":
        """The classes of all these, in order."""
        tasks = list(tasks)
        means = torch.cat([task.means for task in tasks]).double()
        scatter = means.new_zeros(means.shape[1], means.shape[1])
        # The loop keeps nothing small, which would stop the allocator from reusing each matrix's memory.
        for task in tasks:
            scatter += task.scatter()
        return cls(means, scatter, sum(task.freedom for task in tasks))

    def distances(self, points: Tensor, classes: Any = slice(None)) -> Tensor:
        """Squared Mahalanobis distances, N x classes."""
        return torch.cdist(self._whitened(points), self._means[classes]).square()

    def _whitened(self, points: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self._root, points.T, upper=False).T


class NearestClass(NamedTuple):
    """Gives each point's squared Mahalanobis distance to the nearest of the `means`."""

    means: Tensor
    axes: Tensor
    shrinking: Tensor
    scale: float

    def __call__(self, points: Tensor) -> Tensor:
        both = torch.cat([points.float(), self.means]) - self.means[-1]  # Small values, for float32.
        if len(self.axes):
            both = both - (both @ self.axes.T * self.shrinking) @ self.axes
        points, means = both.split([len(points), len(self.means)])
        squares = points.square().sum(1, keepdim=True) + means.square().sum(1) - 2 * points @ means.T
        return squares.amin(1).clamp(min=0) * self.scale


@dataclass(frozen=True)
class ClassStatistics:
    """The `statistics` or the `familiar` part of a task. docs/pack-format.md defines each tensor."""

    means: Tensor
    counts: Tensor
    axes: Tensor
    axis_scales: Tensor
    rest: Tensor
    distances: Tensor
    own_means: Tensor
    temperature: Tensor

    @classmethod
    def measure(
        cls, reference: Tensor, own: Tensor, labels: Tensor, temperature: float, groups: Tensor | None = None
    ) -> "ClassStatistics":
        """From the reference features and the task's own, of images of every class."""
        found = cls.of_features(reference, labels, groups)
        return replace(found, own_means=_own_means(own, labels), temperature=torch.tensor([temperature]))

    @classmethod
    def of_features(
        cls, features: Tensor, labels: Tensor, groups: Tensor | None, held: Tensor | None = None
    ) -> "ClassStatistics":
        """All that tells unknown images in these features. Its distances are those of any `held` ones."""
        points, seed = directions(features), _secret_seed(features, labels)
        found = cls._of_points(points, labels, seed)
        if held is None:
            unseen = _unseen_distances(points, labels, groups, partial(cls._of_points, seed=seed))
        else:
            unseen = found.nearest(directions(held)).double()
        return replace(found, distances=_spread_of(unseen, seed))

    @classmethod
    def _of_points(
        cls, points: Tensor, labels: Tensor, seed: int, centre: Tensor | None = None
    ) -> "ClassStatistics":
        """Measure only the means, counts and scatter, which is all that `nearest` needs."""
        means, counts = _blurred_means(points, labels, seed, _MEAN_BLUR, centre)
        freedom = max(int((counts - 1).clamp(min=0).sum()), 1)
        rows = evenly(len(labels), _MOST_DEVIATIONS)
        deviations = points[rows] - class_means(points, labels, len(counts))[0][labels[rows]]
        lengths = deviations.norm(dim=1)
        deviations = deviations.renorm(2, 0, float(lengths.quantile(0.75)))  # No odd image becomes an axis.
        deviations *= (len(labels) / len(rows)) ** 0.5 * lengths.norm() / deviations.norm().clamp(min=1e-30)
        factor = _main_axes(deviations, max(freedom - _IMAGES_WITHOUT_AXES, 0) // _IMAGES_AN_AXIS)
        # A mean's blur counts as scatter, but not in its own direction, which would undo it.
        moved = (points[rows] - means[labels[rows]]).square().sum(1).mean() - lengths.square().mean()
        whole = deviations.square().sum() + moved * freedom
        shares = _blurred_shares(deviations.square().sum(0) - factor.square().sum(0), freedom, seed)
        rest = ((whole - factor.square().sum()).clamp(min=0) * shares).float()
        unset = torch.zeros(0)
        return cls(
            means[counts > 0].half(), counts[counts > 0], *_in_bytes(factor), rest, unset, unset, unset
        )

    def with_classes(
        self, reference: Tensor, own: Tensor, labels: Tensor, groups: Tensor | None = None
    ) -> "ClassStatistics":
        """The same with further classes, which `labels` number from 0."""
        centre = self.counts.double() / self.counts.sum() @ self.own_means.double()
        own_means = torch.cat([self.own_means, _own_means(own, labels, centre)])
        return replace(self.with_features(reference, labels, groups), own_means=own_means)

    def with_features(self, features: Tensor, labels: Tensor, groups: Tensor | None) -> "ClassStatistics":
        """Like `with_classes`, for what `of_features` gives."""
        points, seed = directions(features), _secret_seed(features, labels)
        shares = self.counts.double() / self.counts.sum()

        def grown(points: Tensor, labels: Tensor) -> ClassStatistics:
            new = self._of_points(points, labels, seed, shares @ self.means.double())
            factor = torch.cat([self.factor(), new.factor()])
            kept = _main_axes(factor, len(factor))
            axes, scales = _in_bytes(kept)
            missed = (factor.square().sum(0) - kept.square().sum(0)).clamp(min=0).float()
            return replace(
                self,
                means=torch.cat([self.means, new.means]),
                counts=torch.cat([self.counts, new.counts]),
                axes=axes,
                axis_scales=scales,
                rest=self.rest + new.rest * min(new.freedom, 1) + missed,
            )

        # Old and new distances count as their images do.
        unseen = _unseen_distances(points, labels, groups, grown)
        weight = max(int(self.counts.sum()) * len(unseen) // len(labels), len(self.distances))
        old = self.distances.double().quantile(torch.linspace(0, 1, weight, dtype=torch.float64))
        return replace(grown(points, labels), distances=_spread_of(torch.cat([old, unseen]), seed))

    def stored(self) -> State:
        return snapshot({field.name: getattr(self, field.name) for field in fields(self)})

    @property
    def freedom(self) -> int:
        """The number of independent deviations that the scatter sums."""
        return int(self.counts.sum()) - len(self.counts)

    def factor(self) -> Tensor:
        """Return the scaled axes, whose outer products and `rest` add up to the scatter."""
        return self.axes.double() * self.axis_scales.double()[:, None]

    def scatter(self) -> Tensor:
        factor = self.factor()
        return factor.T @ factor + self.rest.double().diag()

    def nearest(self, points: Tensor) -> Tensor:
        return self.metric()(points)

    def metric(self) -> NearestClass:
        """The distance to the nearest class, under this task's scatter alone.

        The axes are orthogonal, so nothing is inverted, and a batch of many tasks needs no cache.
        """
        (count, width), freedom = self.axes.shape, self.freedom
        axes, rest = self.axes.float(), float(self.rest.sum())
        squares = torch.linalg.vector_norm(axes, dim=1).square()
        spread = squares * self.axis_scales.square()
        prior = _prior(float(spread.sum()) + rest, width, freedom)
        across = prior + rest / max(width - count, 1)  # The scatter in each direction that the axes miss.
        shrinking = (1 - (across / (spread + prior)).sqrt()) / squares
        return NearestClass(self.means.float(), axes, shrinking, (freedom + _PRIOR_IMAGES) / across)

    def limit(self, rate: float) -> float:
        """The distance within which this share of the task's unseen images lie."""
        return upper_limit(self.distances, rate)


def _secret_seed(features: Tensor, labels: Tensor) -> int:
    """Return a seed that equal runs share, and that nobody can find without every one of the images."""
    digest = hashlib.sha256(labels.numpy().tobytes())
    digest.update(features.cpu().contiguous().numpy().data)
    return int.from_bytes(digest.digest(), "big")


def _noise(seed: int, stream: int, *shape: int) -> Tensor:
    # NumPy's generator uses the whole seed. PyTorch's uses 32 bits, which could all be tried.
    return torch.from_numpy(np.random.default_rng([stream, seed]).standard_normal(shape))


def _blurred_means(
    points: Tensor, labels: Tensor, seed: int, strength: float, centre: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return each class's mean with noise, drawn towards the task's `centre`, and its count.

    A mean is drawn in as far as the noise outweighs its offset, so a class of one image ends at the centre.
    """
    means, counts = class_means(points, labels, int(labels.max()) + 1)
    rows = evenly(len(labels), _MOST_DEVIATIONS)
    # Copies of an image do not hide it, so they count once.
    _, distinct = np.unique((points @ _noise(0, 0, points.shape[1])).float(), return_index=True)
    sizes = labels[distinct].bincount(minlength=len(counts)).clamp(min=1)[:, None]
    within = (
        (points[rows] - means[labels[rows]]).square().mean()
        * len(labels)
        / (counts - 1).clamp(min=0).sum().clamp(min=1)
    )
    if centre is None:
        centre = points.mean(0)
        share = min(_CENTRE_BLUR / len(labels) ** 2, 0.5)  # With more, a tiny task would never be found.
        centre += (share * (points[rows] - centre).square().mean()).sqrt() * _noise(seed, 0, len(centre))
    offsets = means - centre
    signal = offsets.square().mean(1, keepdim=True)
    variance = within + signal * (sizes < 3)  # One or two images may show no variance of their own.
    crowd = min(_CROWD, 4 + len(centre) // 5)  # Few features say little of an image.
    blur = strength * (crowd / sizes - 1).clamp(min=0) * variance / sizes
    noisy = offsets + blur.sqrt() * _noise(seed, 1, *means.shape)
    return centre + signal / (signal + blur).clamp(min=1e-30) * noisy, counts


def _own_means(own: Tensor, labels: Tensor, centre: Tensor | None = None) -> Tensor:
    return _blurred_means(own.cpu().double(), labels, _secret_seed(own, labels), _OWN_BLUR, centre)[0].float()


def _blurred_shares(variances: Tensor, freedom: int, seed: int) -> Tensor:
    """Return each variance's share of their sum, with noise. The fewer the images, the more even they are."""
    blur = _VARIANCE_BLUR / freedom
    logs = (variances + 0.05 * variances.mean()).clamp(min=1e-30).log()
    return ((logs + blur * _noise(seed, 3, len(logs))) / (1 + 2 * blur**2)).softmax(0)


def _main_axes(rows: Tensor, count: int) -> Tensor:
    """Return at most `count` principal axes of the rows, each as long as the root of its scatter."""
    count = min(count, _MOST_SCATTER // rows.shape[1], *rows.shape)
    if not count:
        return rows[:0]
    basis = _noise(0, 0, rows.shape[1], min(count + 8, *rows.shape))
    for _ in range(3):  # Subspace iteration, as `torch.svd_lowrank` does it with the global generator.
        basis = torch.linalg.qr(rows.T @ (rows @ basis)).Q
    _, lengths, turn = torch.linalg.svd(rows @ basis, full_matrices=False)
    return (lengths[:, None] * turn @ basis.T)[lengths > 1e-4 * lengths[0]][:count]


def _in_bytes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows in 8 bits, and a scale for each."""
    scales = rows.abs().amax(1) / 127
    return (rows / scales[:, None]).round().to(torch.int8), scales.float()


def _unseen_distances(
    points: Tensor,
    labels: Tensor,
    groups: Tensor | None,
    measured: Callable[[Tensor, Tensor], ClassStatistics],
) -> Tensor:
    """Return images' distances to the nearest class, each under what is `measured` without its fold."""
    order = labels.argsort(stable=True)
    keys = order if groups is None or len(groups.unique()) < 2 else groups[order]
    dealt: dict[int, int] = {}  # Group after group, so that each class is divided as evenly as it can be.
    places = torch.tensor([dealt.setdefault(key, len(dealt)) for key in keys.tolist()])[order.argsort()]
    folds = [places % _FOLDS == fold for fold in range(min(_FOLDS, len(dealt)))] if len(dealt) > 1 else []
    found = [
        measured(points[~held], labels[~held]).nearest(points[held][evenly(int(held.sum()), _MOST_HELD)])
        for held in folds
    ]
    return torch.cat([points.new_zeros(0), *found])


def _spread_of(distances: Tensor, seed: int) -> Tensor:
    """Return them sorted, with noise so that none is an image's own. Of many, some at equal steps stay."""
    if len(distances) < 2:
        return torch.tensor([float(distances.sum())])
    width = distances.quantile(0.75) - distances.quantile(0.25)
    noisy = distances + 0.15 * width * _noise(seed, 2, len(distances))
    ordered, count = noisy.clamp(min=0).sort().values.float(), len(distances)
    if count <= _MOST_DISTANCES:
        return ordered
    return ordered[torch.arange(1, _MOST_DISTANCES + 1) * (count + 1) // (_MOST_DISTANCES + 1) - 1]

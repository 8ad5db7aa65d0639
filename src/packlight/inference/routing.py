"""Which task an image belongs to, and whether it belongs to any."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from packlight.errors import PacklightError, listing
from packlight.inference.class_statistics import ClassStatistics, Gaussians, NearestClass, directions
from packlight.networks.classifier import Preprocess
from packlight.pack.records import FAMILIAR, STATISTICS, TaskRecord

KNOWN_RATE = 0.95
CANDIDATES = 3  # The most tasks whose own networks see an image.
_KEPT = 64  # Tasks whose yardsticks stay unpacked.
# These were chosen on `spare` splits and held-out CIFAR-100 images.
_SOFTNESS = 6.0  # Gaussians in hundreds of dimensions are far too sure.
_HOPELESS = 4.0  # A task that is this far behind the likeliest, in log likelihood, is not asked.
_CLASS_WEIGHT, _DECISION_WEIGHT = 0.5, 0.25
_OVERLAP = 2.0  # The terms of a joint score see one image, so their sum counts its evidence about twice.


class Candidate(NamedTuple):
    """A task that an image may belong to, and the log likelihood of each of its classes."""

    task: str
    evidence: Tensor


def statistics_of(task: TaskRecord, part: str = STATISTICS) -> ClassStatistics | None:
    stored = task.parts.get(part)
    return ClassStatistics(**stored) if stored else None


def yardstick(task: TaskRecord, rate: float) -> NearestClass:
    """Gives an answer's `distance`. This share of the task's own unseen images stay within 1.

    It takes the directions of the task's own features if that has the `FAMILIAR` part, else the reference's.
    """
    statistics = statistics_of(task, FAMILIAR) or statistics_of(task)
    assert statistics
    metric = statistics.metric()
    return metric._replace(scale=metric.scale / max(statistics.limit(rate), 1.0))


class Router:
    """Judges images by their reference features, with what each task has stored of its own."""

    def __init__(self, tasks: Sequence[TaskRecord]) -> None:
        # By name, so that neither a sum nor a tie depends on the order in which packs were merged.
        self._tasks = sorted(tasks, key=lambda task: task.name)
        self._statistics = {task.name: own for task in self._tasks if (own := statistics_of(task))}
        self.preprocesses = list(dict.fromkeys(task.preprocess.square for task in self._tasks))
        by_name = {task.name: task for task in tasks}
        self._yardstick = lru_cache(_KEPT)(lambda task, rate: yardstick(by_name[task], rate))
        self.undescribed = [task.name for task in self._tasks if not self.describes(task.name)]

    def describes(self, task: str) -> bool:
        return task in self._statistics

    def temperature(self, task: str) -> float:
        return float(self._statistics[task].temperature) if self.describes(task) else 1.0

    def strangeness(self, task: str, features: Tensor, rate: float) -> Tensor:
        return self._yardstick(task, rate)(directions(features))

    def require_statistics(self) -> None:
        if self.undescribed:
            raise PacklightError(
                "the pack has several tasks, and lacks the statistics that would find "
                f"{listing(self.undescribed)}. Choose one with --task: "
                f"{listing((task.name for task in self._tasks), 50)}. Or add each task's statistics from its "
                "training images: packlight calibrate PACK --task NAME IMAGES --out PACK"
            )

    def candidates(self, features: Mapping[Preprocess, Tensor]) -> list[list[Candidate]]:
        """The likeliest tasks of each image, given its features under the `preprocesses` that take it."""
        gaussians, sizes, ways = self._together
        scores = torch.full((len(next(iter(features.values()))), len(ways)), torch.inf, dtype=torch.float64)
        for way in features:
            number = self.preprocesses.index(way)
            scores[:, ways == number] = gaussians.distances(directions(features[way]), ways == number)
        by_class = (scores / (-2 * _SOFTNESS)).split(sizes, dim=1)
        by_task = torch.stack([own.logsumexp(1) for own in by_class], dim=1)
        best, numbers = (one[:, :CANDIDATES] for one in by_task.sort(dim=1, descending=True, stable=True))
        asked = (~(best < best[:, :1] - _HOPELESS)).sum(1).tolist()
        return [
            [Candidate(self._tasks[number].name, by_class[number][row]) for number in own[:count]]
            for row, (own, count) in enumerate(zip(numbers.tolist(), asked, strict=True))
        ]

    @cached_property
    def _together(self) -> tuple[Gaussians, list[int], Tensor]:
        """All classes, how many each task has, and the number of each one's preprocessing."""
        self.require_statistics()
        sizes = [len(own.means) for own in self._statistics.values()]
        ways = torch.tensor([self.preprocesses.index(task.preprocess.square) for task in self._tasks])
        return (
            Gaussians.of_tasks(self._statistics.values()),
            sizes,
            ways.repeat_interleave(torch.tensor(sizes)),
        )


def joint_scores(candidates: Sequence[Candidate], logits: Sequence[Tensor]) -> Tensor:
    """One row of logits for all classes of these tasks, given each task's own calibrated ones.

    A task counts by the likelihood of its classes, and a little by how decided its network is. Within it
    the network decides, and the likelihoods have half a vote.
    """
    scores = []
    for (_, evidence), own in zip(candidates, logits, strict=True):
        task = evidence.logsumexp(0) + _DECISION_WEIGHT * (own - own.mean()).logsumexp(0)
        scores.append(task + own.log_softmax(0) + _CLASS_WEIGHT * evidence.log_softmax(0))
    return torch.cat(scores) / _OVERLAP

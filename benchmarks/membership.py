"""How well a pack tells which images its tasks were trained on, as the AUROC of several tests. 50 is chance.

Each test tells a task's `train` images from its `test` images. The tester knows every image's class, and has
the `spare` images as a reference population.
"""

import argparse
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from tabulate import tabulate
from torch import Tensor

from packlight import load_pack
from packlight.images.augment import as_batch
from packlight.images.decoding import scaled_pixels
from packlight.inference.class_statistics import ClassStatistics, Gaussians, directions
from packlight.inference.predictor import Predictor
from packlight.networks.head_fitting import class_means
from packlight.pack.records import TaskRecord

SPLITS = ("train", "spare", "test")


class Images(NamedTuple):
    """The reference features of some images at unit length, the task's own features, and their classes."""

    points: Tensor
    own: Tensor
    labels: Tensor


def read(predictor: Predictor, task: str, folder: Path, per_class: int) -> Images:
    record = predictor.task(task)
    files = [sorted((folder / name).iterdir())[:per_class] for name in record.classes]
    way = record.preprocess
    batches = [as_batch([scaled_pixels(str(file), way) for file in own], way) for own in files]
    reference, own = (torch.cat([predictor.features(one, name) for one in batches]) for name in (None, task))
    labels = torch.cat([torch.full((len(own),), label) for label, own in enumerate(files)])
    return Images(directions(reference), own.double(), labels)


def likelihood_ratio(
    stored: Tensor, images: Tensor, labels: Tensor, others: Tensor, theirs: Tensor
) -> Tensor:
    """Score whether a stored mean lies off the population's in the same direction as an image does."""
    means, _ = class_means(others, theirs, len(stored))
    covariance = (others - means[theirs]).T.cov()
    covariance += covariance.diag().mean() * torch.eye(len(covariance))
    towards = F.normalize(torch.linalg.solve(covariance, stored - means, left=False))
    return ((images - means[labels]) * towards[labels]).sum(1)


def of_statistics(statistics: ClassStatistics, images: Images, spare: Images) -> dict[str, Tensor]:
    (points, _, labels), means = images, statistics.means.double()
    span = torch.linalg.qr(torch.cat([means, statistics.factor()]).T).Q
    population = ClassStatistics.of_features(spare.points, spare.labels, None)
    stored, expected = (
        Gaussians.of_tasks([one]).distances(points).gather(1, labels[:, None])[:, 0].log()
        for one in (statistics, population)
    )
    return {
        "span": (points @ span).norm(dim=1),
        "distance": -(points - means[labels]).norm(dim=1),
        "Mahalanobis": -stored,
        "over a reference's": expected - stored,
        "ratio, means": likelihood_ratio(means, points, labels, spare.points, spare.labels),
        "stored distances": -(statistics.nearest(points)[:, None] - statistics.distances).abs().amin(1),
    }


def scores(task: TaskRecord, images: Images, spare: Images) -> dict[str, Tensor]:
    """Return each test's score of each image. A higher score says that it was trained on."""
    statistics, (_, own, labels) = ClassStatistics(**task.parts["statistics"]), images
    logits = F.linear(own, task.head["weight"].double(), task.head["bias"].double())
    found = {"confidence": -F.cross_entropy(logits, labels, reduction="none")}
    found |= of_statistics(statistics, images, spare)
    found["ratio, own_means"] = likelihood_ratio(
        statistics.own_means.double(), own, labels, spare.own, spare.labels
    )
    if stored := task.parts.get("familiar"):
        both = (one._replace(points=directions(one.own)) for one in (images, spare))
        found |= {f"familiar: {n}": one for n, one in of_statistics(ClassStatistics(**stored), *both).items()}
    return found


def aurocs(task: TaskRecord, train: Images, spare: Images, test: Images) -> dict[str, float]:
    """Return each test's AUROC, averaged over the classes."""
    both = Images(*map(torch.cat, zip(train, test, strict=True)))
    is_member = torch.arange(len(both.labels)) < len(train.labels)
    classes = [both.labels == label for label in both.labels.unique()]
    return {
        name: 100 * fmean(roc_auc_score(is_member[rows], score[rows]) for rows in classes)
        for name, score in scores(task, both, spare).items()
    }


def table(rows: dict[str, dict[str, float]]) -> str:
    by_test = {test: [row[test] for row in rows.values()] for test in next(iter(rows.values()))}
    cells = [[test, *values, fmean(values)] for test, values in by_test.items()]
    return tabulate(cells, ["", *rows, "mean"], "github", floatfmt=".0f")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pack", type=Path)
    parser.add_argument("--root", type=Path, required=True, help="holds TASK/{train,spare,test}/CLASS")
    parser.add_argument("--per-class", type=int, default=100, help="the most images of a class and split")
    chosen = parser.parse_args()
    pack, found = load_pack(chosen.pack), {}
    predictor = pack.predictor()
    for task in pack.tasks:
        splits = [read(predictor, task, chosen.root / task / split, chosen.per_class) for split in SPLITS]
        found[task] = aurocs(pack.task(task), *splits)
    print(table(found))

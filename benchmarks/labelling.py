"""`review` beside cleanlab, and `--pick` beside random picks, on the features of a pack's base.

Each task's images are embedded once. domain_data.py writes them.
"""

import argparse
import random
from pathlib import Path

import numpy as np
import torch
from domain_peers import labelled
from domains import TASKS
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tabulate import tabulate
from torch import Tensor

import packlight
from packlight.inference.amending import batches_of
from packlight.inference.pack import Pack
from packlight.inference.picking import picks
from packlight.networks.ridge_head import Ridge
from packlight.targets.classes import doubts

FLIPPED, FLIP_SEEDS, PICK_SEEDS = 0.1, 5, 3
FIRST_A_CLASS, ROUNDS, A_ROUND = 5, 3, 10
MOST = 400  # Of spare, and of test.


def embedded(pack: Pack, paths: list[Path]) -> Tensor:
    predictor, way = pack.predictor(), pack.preprocess(pack.tasks[0]).square
    return torch.cat([predictor.unadapted(batch) for batch in batches_of([*map(str, paths)], way)])


def read(pack: Pack, folder: Path) -> tuple[Tensor, Tensor]:
    images = [*labelled(folder).items()]
    paths, names = zip(*random.Random(0).sample(images, min(MOST, len(images))), strict=True)
    return embedded(pack, [*paths]), torch.from_numpy(np.unique(names, return_inverse=True)[1])


def found(features: Tensor, labels: Tensor, is_wrong: Tensor) -> list[float]:
    """For review and for cleanlab, the share of wrong labels among as many top suspects."""
    from cleanlab.rank import get_label_quality_scores

    def share(suspicion: Tensor) -> float:
        return 100 * float(is_wrong[suspicion.topk(int(is_wrong.sum())).indices].double().mean())

    model = make_pipeline(StandardScaler(), LogisticRegression(C=0.01))
    unseen = cross_val_predict(model, features.numpy(), labels.numpy(), method="predict_proba")
    theirs = (
        share(-torch.from_numpy(get_label_quality_scores(labels.numpy(), unseen, method=method)))
        for method in ("self_confidence", "normalized_margin")
    )
    return [share(doubts(features, labels, torch.arange(len(labels)))[1]), *theirs]


def flipped(features: Tensor, labels: Tensor, seed: int) -> list[float]:
    chance, classes = torch.Generator().manual_seed(seed), int(labels.max()) + 1
    is_wrong = torch.randperm(len(labels), generator=chance) < round(FLIPPED * len(labels))
    moved = torch.randint(1, classes, labels.shape, generator=chance)
    return found(features, (labels + is_wrong * moved) % classes, is_wrong)


def after_rounds(
    pool: tuple[Tensor, Tensor], test: tuple[Tensor, Tensor], seed: int, picks_them: bool
) -> float:
    """Top-1 of a fitted head, as the mean after each round of labelling."""
    (features, labels), order = (
        pool,
        torch.randperm(len(pool[1]), generator=torch.Generator().manual_seed(seed)),
    )
    known = [row for own in labels.unique() for row in order[labels[order] == own][:FIRST_A_CLASS].tolist()]
    scores = []
    for _ in range(ROUNDS + 1):
        ridge = Ridge(features[known], labels[known], len(labels.unique()), False)
        head, left = ridge.head(ridge.calibration()), [row for row in order.tolist() if row not in known]
        scores.append((torch.nn.functional.linear(test[0], **head).argmax(1) == test[1]).double().mean())
        best = torch.nn.functional.linear(features[left], **head).softmax(1).topk(2).values
        margins = (best[:, 0] - best[:, 1]).tolist()
        known += [
            left[n]
            for n in (picks(margins, features[left].__getitem__, A_ROUND) if picks_them else range(A_ROUND))
        ]
    return 100 * float(np.mean(scores[1:]))


def five_tasks(pack: Pack, root: Path) -> None:
    rows = []
    for task in TASKS:
        train, spare, test = (read(pack, root / task / split) for split in ("train", "spare", "test"))
        more = torch.cat([train[0], test[0]]), torch.cat([train[1], test[1]])
        pool = torch.cat([train[0], spare[0]]), torch.cat([train[1], spare[1]])
        reviews = [np.mean([flipped(*own, seed) for seed in range(FLIP_SEEDS)], 0) for own in (train, more)]
        rounds = [
            np.mean([after_rounds(pool, test, seed, way) for seed in range(PICK_SEEDS)])
            for way in (True, False)
        ]
        rows.append([*reviews[0], *reviews[1], *rounds])
    finders = ["review", "cleanlab", "cleanlab's margin"]
    header = [*finders, *(f"{name}, with test" for name in finders), "picked", "random"]
    print(tabulate([*rows, np.mean(rows, 0)], header, "github", floatfmt=".1f", showindex=[*TASKS, "mean"]))


def people(pack: Pack, images: Path, labels: Path, count: int) -> None:
    """The first images of CIFAR-10N. Within a class, the files are numbered in the original order."""
    arrays = [np.ndarray, np.dtype, np.dtypes.Int64DType, np.dtypes.Float64DType]
    with torch.serialization.safe_globals(
        [*arrays, (np._core.multiarray._reconstruct, "numpy.core.multiarray._reconstruct")]
    ):
        sets = {name: torch.tensor(own[:count]).long() for name, own in torch.load(labels).items()}
    folders, true = sorted((images / "train").iterdir()), sets["clean_label"]
    numbers = torch.nn.functional.one_hot(true).cumsum(0)[torch.arange(count), true] - 1
    features = embedded(
        pack, [folders[own] / f"{number:04}.jpg" for own, number in zip(true, numbers, strict=True)]
    )
    for name in ("aggre_label", "random_label1"):
        shares = found(features, sets[name], sets[name] != true)
        print(
            f"{name}: {(sets[name] != true).sum()} wrong of {count}. review, cleanlab: {np.round(shares, 1)}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pack", type=Path, help="any pack on the base")
    parser.add_argument("--root", type=Path, help="holds TASK/{train,spare,test}/CLASS")
    parser.add_argument("--cifar10n", type=Path, nargs=2, metavar=("IMAGES", "CIFAR-10_human.pt"))
    parser.add_argument("--count", type=int, default=2000, help="of CIFAR-10N's images")
    options = parser.parse_args()
    if options.root:
        five_tasks(packlight.load_pack(options.pack), options.root)
    if options.cifar10n:
        people(packlight.load_pack(options.pack), *options.cifar10n, options.count)

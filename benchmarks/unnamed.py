"""What a pack loses when no task is named, how well it tells strangers, and how calibrated it is.

`--tasks` and `--root` give the images as `data.tasks` and `data.root` do. Their test split is scored.
"""

import argparse
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import yaml
from sklearn.metrics import roc_auc_score
from tabulate import tabulate
from torch import Tensor

from packlight import TaskData, load_pack
from packlight.inference.answers import Answerer, Asking
from packlight.metrics import findings
from packlight.networks.head_fitting import balanced

Lines = list[dict[str, Any]]


class Trial:
    """A pack and its tasks' images. No network sees an image twice, whichever tasks are left out."""

    def __init__(self, file: Path, options: argparse.Namespace) -> None:
        self.pack, self._seen = load_pack(file), dict[tuple[str | None, bytes], Tensor]()
        self._predictor, self.images = self.pack.predictor(), {}
        self._records = {task.name: task.loaded() for task in self.pack.contents.tasks}
        self.plain_lines = cache(lambda images_of, task: self.lines(images_of, [task], plain=True))
        self._views = cache(
            lambda task: [self._predictor.answerer.views(item, None) for item in self.images[task].items]
        )
        for task in TaskData(
            yaml.safe_load(options.tasks), root=options.root, holdout=options.holdout
        ).select():
            samples = task.splits["val" if options.holdout else "test"]
            self.images[task.name] = samples.take(balanced(samples.labels, 0, options.per_class))

    def features(self, batch: Tensor, task: str | None = None) -> Tensor:
        keys = [(task, hashlib.sha1(image.numpy().tobytes()).digest()) for image in batch]
        if new := [row for row, key in enumerate(keys) if key not in self._seen]:
            for rows in torch.tensor(new).split(32):
                self._seen |= zip(
                    (keys[row] for row in rows), self._predictor.features(batch[rows], task), strict=True
                )
        return torch.stack([self._seen[key] for key in keys])

    def passes(self, batch: Tensor, tasks: Sequence[str]) -> list[tuple[Tensor, Tensor]]:
        found = {}
        for task in set(tasks):
            rows = [row for row, name in enumerate(tasks) if name == task]
            features = self.features(batch[rows], task)
            logits = torch.nn.functional.linear(features, **self._records[task].head)
            found |= zip(rows, zip(features, logits, strict=True), strict=True)
        return [found[row] for row in range(len(tasks))]

    def lines(self, images_of: str, tasks: Sequence[str], plain: bool = False) -> Lines:
        """What a pack of only these tasks says of a task's images. `plain` takes away their statistics."""
        records = {
            name: replace(self._records[name], parts={}) if plain else self._records[name] for name in tasks
        }
        answerer, views = Answerer(records, self.features, self.passes), self._views(images_of)
        return answerer.answers(views, [answerer.settled(None)] * len(views), Asking(1))

    def hits(self, task: str, lines: Lines) -> np.ndarray:
        truth = [(task, self.pack.classes(task)[label]) for label in self.images[task].labels]
        return np.array(
            [(line["task"], line["label"]) == right for line, right in zip(lines, truth, strict=True)]
        )


def calibration_error(lines: Lines, hits: np.ndarray) -> float:
    scores = np.array([line["score"] for line in lines])
    return findings.calibration_error(findings.calibration_bins(scores, hits))


def sampling_error(lines: Lines) -> float:
    """The error that so few images would show if every score were exactly its label's chance to be right."""
    draws = np.random.default_rng(0).random((200, len(lines))) < [line["score"] for line in lines]
    return fmean(calibration_error(lines, hits) for hits in draws)


def accuracy(trial: Trial, task: str) -> dict[str, float]:
    named, unnamed = trial.lines(task, [task]), trial.lines(task, trial.pack.tasks)
    return {
        "named": trial.hits(task, named).mean(),
        "unnamed": trial.hits(task, unnamed).mean(),
        "known, named": fmean(line["known"] for line in named),
        "ECE": calibration_error(named, trial.hits(task, named)),
        "ECE if exact": sampling_error(named),
        "ECE, no temperature": calibration_error(trial.plain_lines(task, task), trial.hits(task, named)),
    }


def strangers(trial: Trial, task: str) -> dict[str, float]:
    """With this task left out, its images are strangers. The baseline asks every task's network."""
    others = [name for name in trial.pack.tasks if name != task]

    def largest_softmax(images_of: str, tasks: Sequence[str]) -> Lines:
        each = zip(*(trial.plain_lines(images_of, name) for name in tasks), strict=True)
        return [max(lines, key=lambda line: line["score"]) for lines in each]

    def auroc(by_task: dict[str, Lines], key: str, sign: int) -> float:
        judged = [(name == task, sign * line[key]) for name, lines in by_task.items() for line in lines]
        return roc_auc_score(*zip(*judged, strict=True))

    ours, theirs = (
        {name: judge(name, others) for name in trial.images} for judge in (trial.lines, largest_softmax)
    )
    return {
        "known pass": fmean(line["known"] for name in others for line in ours[name]),
        "strangers pass": fmean(line["known"] for line in ours[task]),
        "AUROC": auroc(ours, "distance", 1),
        "AUROC, softmax": auroc(theirs, "score", -1),
        "unnamed, softmax": trial.hits(task, largest_softmax(task, trial.pack.tasks)).mean(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pack", type=Path)
    parser.add_argument("--tasks", required=True)
    parser.add_argument("--root")
    parser.add_argument("--holdout", type=float, help="score the images that this data.holdout set aside")
    parser.add_argument("--per-class", type=int, default=100, help="the most images of a class to score")
    parser.add_argument("--strangers", action="store_true", help="also leave out each task in turn")
    chosen = parser.parse_args()
    tried = Trial(chosen.pack, chosen)
    rows = {t: accuracy(tried, t) | (strangers(tried, t) if chosen.strangers else {}) for t in tried.images}
    columns = list(next(iter(rows.values())))
    rows["mean"] = {key: fmean(row[key] for row in rows.values()) for key in columns}
    cells = [[name, *(100 * value for value in row.values())] for name, row in rows.items()]
    print(tabulate(cells, ["%", *columns], "github", floatfmt=".1f"))

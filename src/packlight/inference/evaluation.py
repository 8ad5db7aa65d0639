"""How well a task's answers match the labels of some images."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from tabulate import tabulate
from tqdm import tqdm

from packlight.data.layouts.reading import Choices
from packlight.data.samples import Samples
from packlight.data.unseen import read_for_scoring
from packlight.errors import listing, require
from packlight.images.decoding import UnreadableImageError, open_image, scaled_pixels
from packlight.inference.labelling import Labeller
from packlight.inference.task_networks import TaskNetworks
from packlight.metrics.findings import Findings
from packlight.metrics.intervals import Comparison
from packlight.metrics.names import headline
from packlight.metrics.ranking import area_under_roc
from packlight.targets.protocol import Target, defined

_MASK_SIDE = 112  # Masks and heat maps are compared at this size.


class Mistake(NamedTuple):
    """An image whose answer is not its label. The fields are those of a `Doubt`."""

    path: str
    label: str
    predicted: str
    score: float
    task: str
    subject: str


@dataclass(frozen=True)
class Evaluation:
    """One task on one set of labelled images. `wrong` starts with the most confident mistake."""

    found: Findings
    marks: dict[str, Any]  # By path, all that a comparison needs.
    wrong: list[Mistake]
    unreadable: list[str]  # A message for each file that was left out.
    tasks: dict[str, int]  # How many images went to each task, the most first.
    known: float | None  # The share of the images that count as known, if the tasks can tell.
    comparison: Comparison | None = None  # With another pack.

    @property
    def verdict(self) -> str | None:
        """The comparison in words."""
        return self.comparison and self.comparison.in_words(
            "This pack", "the other", self.found.scores["metric"]
        )

    def to_dict(self) -> dict[str, Any]:
        found, points = self.found, self.found.operating_points
        of_classes = found.confusion and {
            "operating_points": {name: [point._asdict() for point in own] for name, own in points.items()},
            "confusion": found.confusion.matrix().tolist(),
        }
        return {
            **found.scores,
            **(self.comparison._asdict() if self.comparison else {}),
            **(of_classes or {}),
            "tasks": self.tasks,
            "known": self.known,
            "wrong": [dict(zip(Mistake._fields[:4], mistake, strict=False)) for mistake in self.wrong],
            "unreadable": self.unreadable,
        }


class Scores(dict[str, Any]):
    """What `evaluate --json` prints. A notebook shows the main ones, and a table of any classes."""

    def _repr_html_(self) -> str:
        rows = [
            {"class": name, **{key: value for key, value in own.items() if key != "recall_interval"}}
            for name, own in self.get("per_class", {}).items()
        ]
        table = tabulate(rows, "keys", "html", floatfmt=".1%", disable_numparse=[0]) if rows else ""
        return f"<p>On {self['samples']:,} images: {headline(self)}.</p>{table}"


class Evaluator:
    """Finds the labelled images at a path, and scores a `Labeller` with `RANKED` on them."""

    def __init__(self, labeller: Labeller, path: str, split: str | None, choices: Choices) -> None:
        self._labeller, pack = labeller, labeller.pack
        names = pack.tasks if labeller.task is None else [labeller.task]
        tasks = [(labeller.targets[name], pack.task(name).results) for name in names]
        require(
            len(tasks) == 1 or all(target.competes for target, _ in tasks),
            f"these tasks have no score in common. Choose one with --task: {listing(names, 50)}.",
        )
        classes = list(dict.fromkeys(name for target, _ in tasks for name in target.classes))
        self._target = replace(tasks[0][0], classes=classes)
        found = read_for_scoring(Path(path), self._target, tasks, split, choices)
        self._samples, self.split, self.notes = found.samples(self._target), found.split, found.notes
        self._other: Evaluator | None = None

    def compare_with(self, other: "Evaluator") -> None:
        """Score another pack too, on the images that neither was trained on."""
        ours, theirs = self._target, other._target
        require(
            ours.name == theirs.name and (ours.competes or ours.classes == theirs.classes),
            "the two tasks have different targets or labels, so their scores do not compare.",
        )
        both, count = set(self._samples.items) & set(other._samples.items), len(self._samples)
        require(
            both, "each of these images was trained on by one of the two packs, so none can compare them."
        )
        if left_out := count - len(both):
            self.notes = [*self.notes, f"{left_out:,} image(s) trained the other pack, and are not scored."]
        self._samples, other._samples = (_among(one._samples, both) for one in (self, other))
        self._other = other

    def _compared(self, evaluation: Evaluation, other: Evaluation) -> Comparison | None:
        both = _among(self._samples, evaluation.marks.keys() & other.marks.keys())
        require(len(both), "no image could be read for both packs.")
        ours, theirs = (np.array([one.marks[path] for path in both.items]) for one in (evaluation, other))
        return self._target.compare(ours, theirs, both.truth, both.group_numbers)

    def run(self, batch_size: int) -> Evaluation:
        results = self._labeller.run(list(self._samples.items), batch_size)
        with tqdm(results, total=len(self._samples), unit="image", leave=False, disable=None) as bar:
            found = score_predictions(bar, self._samples, self._target)
        read = _among(self._samples, set(found.marks))
        if masks := self._target.masks(read.items.tolist(), read.truth):
            found.found.scores["pixel_auroc"] = self._by_pixel(masks)
        if self._other:
            found = replace(found, comparison=self._compared(found, self._other.run(batch_size)))
        return found

    def _by_pixel(self, masks: Mapping[str, Path | None]) -> float | None:
        """The AUROC of the heat maps for the places that the masks mark."""
        predictor, task, size = self._labeller.predictor, str(self._labeller.task), (_MASK_SIDE, _MASK_SIDE)
        way, subject, heat, marked = predictor.task(task).preprocess, self._target.classes[0], [], []
        for path, file in tqdm(masks.items(), unit="mask", leave=False, disable=None):
            heat.append(predictor.heat_map(scaled_pixels(path, way), task, subject, size))
            mask = (
                np.asarray(open_image(str(file), _MASK_SIDE).convert("L"))
                if file
                else np.zeros(size, np.uint8)
            )
            marked.append(np.asarray(Image.fromarray(mask > mask.max() / 2).resize(size)))
        return defined(area_under_roc(np.ravel(heat), np.ravel(marked))(np.ones(np.size(heat))))

    def scores(self, evaluation: Evaluation) -> Scores:
        return Scores(task=self._labeller.task, split=self.split, **evaluation.to_dict())


def _among(samples: Samples, paths: set[str]) -> Samples:
    return samples.take(np.array([item in paths for item in samples.items], bool))


def score_predictions(
    predictions: Iterable[dict[str, Any] | UnreadableImageError], samples: Samples, target: Target
) -> Evaluation:
    """Compare what a `Labeller` with `RANKED` gives for each of these images with its truth."""
    rows, read, unreadable, tasks, known = [], [], [], [], []
    for number, (result, truth) in enumerate(zip(predictions, samples.truth, strict=True)):
        if isinstance(result, UnreadableImageError):
            unreadable.append(str(result))
            continue
        require(
            math.isfinite(target.level(result)),
            f"the task's logits for {result['path']!r} are NaN or infinite.",
        )
        rows.append(np.array(target.row(result, truth), float))
        read.append(number)
        tasks.append(result["task"])
        known.append(result["known"])
    require(rows, f"none of the {len(unreadable)} image(s) could be read: {listing(unreadable, 3)}")
    scored, table = samples.take(np.array(read)), np.array(rows)
    found = target.findings(table, scored.truth, scored.group_numbers)
    wrong = [Mistake(scored.items[one.row], *one[1:4], tasks[one.row], one.subject) for one in found.wrong]
    return Evaluation(
        found if len(set(tasks)) == 1 else replace(found, operating_points={}),
        dict(zip(scored.items, target.marks(table, scored.truth), strict=True)),
        sorted(wrong, key=lambda mistake: -mistake.score),
        unreadable,
        dict(Counter(tasks).most_common()),
        None if None in known else known.count(True) / len(known),
    )


def counterpart(other: TaskNetworks, task: str | None) -> list[str]:
    """The task of another pack to compare `task` with, if any: the one of that name, or its only one."""
    return [] if task is None else other.tasks if len(other.tasks) == 1 else [task]

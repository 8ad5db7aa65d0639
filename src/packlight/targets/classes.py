"""One class an image."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from packlight.errors import listing, require
from packlight.metrics.accuracy import TOP_K, operating_points, score
from packlight.metrics.findings import Doubt, Findings, calibration_bins, calibration_error
from packlight.metrics.intervals import Comparison, Weighted, compare, interval
from packlight.metrics.names import TOP1
from packlight.networks.head_fitting import MOST_REGRESSED, fit_head, spreads
from packlight.networks.leaving_out import groups_by_class
from packlight.networks.lopsided import class_loss, lopsided_counts
from packlight.networks.ridge_head import Calibration, Ridge
from packlight.networks.state import State
from packlight.targets.protocol import Examples, Line, Material, Target

RANKED = 100  # The labels that `evaluate` asks for. A task of more classes gets no operating points.


class Classes(Target):
    """A row has the answer and whether the label is among the best five. A line's adds the scores."""

    name, meaning, metric, merit, competes = "class", "each label is a class", TOP1, TOP1, True

    @staticmethod
    def classes_in(texts: Sequence[str], wanted: Sequence[str] | None) -> list[str]:
        return list(texts)

    def encode(self, texts: Sequence[str]) -> np.ndarray:
        places = {name: place for place, name in enumerate(self.classes)}
        require_known([text for text in texts if text not in places], self.classes)
        return np.array([places[text] for text in texts], np.int64)

    def planned(self, truth: np.ndarray) -> dict[str, Any]:
        return {"lopsided": lopsided_counts(truth)}

    def loss(self, outputs: Tensor, truth: Tensor, smoothing: float) -> Tensor:
        return class_loss(outputs, truth, self.lopsided, smoothing)

    def first_head(self, seen: Examples) -> State:
        return fit_head(seen.features, seen.truth, len(self.classes), bool(self.lopsided))

    def foresee(self, seen: Examples) -> Any:
        """The last head is calibrated now, while a left-out image is still one that nothing has seen."""
        is_regressed = len(self.classes) <= MOST_REGRESSED
        return list(self._ridge(seen, seen.groups).calibration()) if is_regressed else None

    def _ridge(self, seen: Examples, groups: Tensor | None = None) -> Ridge:
        return Ridge(seen.features, seen.truth, len(self.classes), bool(self.lopsided), groups)

    def has_collapsed(self, outputs: Tensor) -> bool:
        return len(outputs.argmax(1).unique()) == 1

    def finish(self, material: Material) -> tuple[State, State]:
        if not material.refits:
            return material.head, {}
        seen, foreseen = material.seen(), material.foreseen
        return self._ridge(seen).head(Calibration(*foreseen)) if foreseen else evenly_scaled(self, seen), {}

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    def answer(self, outputs: Tensor, top_k: int, thresholds: Mapping[str, float]) -> Line:
        return answer_among([(None, name) for name in self.classes], outputs, top_k, thresholds)

    def subject(self, line: Line) -> str:
        return line["label"]

    def margin(self, line: Line) -> float:
        return line["top_k"][0]["score"] - line["top_k"][1]["score"]

    @property
    def columns(self) -> Sequence[str]:
        return "label", "score"

    def described(self) -> dict[str, Any]:
        return {}

    def rows(self, outputs: Tensor, labels: Tensor) -> Tensor:
        in_top5 = (outputs.topk(min(TOP_K, len(self.classes))).indices == labels[:, None]).any(1)
        return torch.stack([outputs.argmax(1), in_top5], 1)

    def row(self, line: Line, truth: Any) -> Sequence[float]:
        in_top5 = any(guess["label"] == self.classes[truth] for guess in line["top_k"][:TOP_K])
        by_label = {guess["label"]: guess["score"] for guess in line["top_k"]}
        every = [by_label.get(name, 0.0) for name in self.classes] if len(self.classes) <= RANKED else []
        return self.classes.index(line["label"]), in_top5, line["score"], *every

    def marks(self, rows: np.ndarray, truth: np.ndarray) -> np.ndarray:
        return (rows[:, 0] == truth).astype(int)

    def main(self, marks: np.ndarray, truth: np.ndarray) -> Weighted:
        return lambda weights: marks @ weights / weights.sum()

    def results(self, rows: np.ndarray, truth: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
        found = score(np.column_stack([truth, rows[:, :2].astype(np.int64)]), self.classes, groups)
        return {**found.to_dict(), "confusion_counts": found.confusion.counts}

    def compare(
        self, marks: np.ndarray, others: np.ndarray, truth: np.ndarray, groups: np.ndarray
    ) -> Comparison:
        return compare(marks, others, groups)

    def mistakes(self, rows: np.ndarray, truth: np.ndarray) -> Iterator[Doubt]:
        for row in np.flatnonzero(rows[:, 0] != truth).tolist():
            answer = self.classes[int(rows[row, 0])]
            yield Doubt(row, self.classes[truth[row]], answer, float(rows[row, 2]), answer)

    def findings(self, rows: np.ndarray, truth: np.ndarray, groups: np.ndarray) -> Findings:
        """An undefined precision or recall is 0, as in scikit-learn."""
        found = score(np.column_stack([truth, rows[:, :2].astype(np.int64)]), self.classes, groups)
        hits, names = rows[:, 0] == truth, self.classes
        by_class = np.split(truth.argsort(), np.unique(truth, return_counts=True)[1].cumsum()[:-1])
        intervals = {names[truth[own[0]]]: interval(hits[own], groups[own]) for own in by_class}
        columns, bins = enumerate(rows[:, 3:].T), calibration_bins(rows[:, 2], hits)
        points = {names[n]: own for n, column in columns if (own := operating_points(column, truth == n))}
        per_class = {
            name: own._asdict()
            | {"precision": own.precision or 0.0, "recall": own.recall or 0.0}
            | {"recall_interval": intervals.get(name)}
            for name, own in found.confusion.per_class().items()
        }
        scores = found.to_dict() | {"ece": calibration_error(bins), "classes": list(names)}
        scores |= {"per_class": per_class}
        return Findings(scores, [*self.mistakes(rows, truth)], found.confusion, bins, intervals, points)

    def suspects(self, seen: Examples) -> Iterator[Doubt]:
        others, odds = doubts(*seen)
        for row in (odds > 0).nonzero()[:, 0].tolist():
            label, other = self.classes[int(seen.truth[row])], self.classes[int(others[row])]
            yield Doubt(row, label, other, float(odds[row].sigmoid()), other)


def require_known(unknown: Sequence[str], classes: Sequence[str]) -> None:
    require(
        not unknown,
        f"there are images of {listing(dict.fromkeys(unknown))}, and the task has no such class. "
        f"Its classes are {listing(classes, 20)}.",
    )


def evenly_scaled(target: Target, seen: Examples) -> State:
    """The `first_head` for features that differ in scale, as those of several stages do."""
    divisors = spreads(seen.features.float())
    head = target.first_head(seen._replace(features=seen.features / divisors))
    return {**head, "weight": head["weight"] / divisors}


def answer_among(
    classes: Sequence[tuple[str | None, str]], logits: Tensor, top_k: int, thresholds: Mapping[str, float]
) -> Line:
    """The answer among classes that may be of several tasks, each with its task's name or None.

    A class that reaches its threshold goes before those without one, and one that misses it comes last.
    """
    # By logit, because small scores round to equal ones. A tie goes to the first class, as in training.
    order = logits.argsort(descending=True, stable=True)[: None if thresholds else top_k]
    shares = logits.softmax(0)[order].tolist()
    ranked = [(*classes[index], share) for index, share in zip(order.tolist(), shares, strict=True)]
    found = ranked[0][0]
    own = {label: share for task, label, share in ranked if task == found}
    sides = {name: 1 if own[name] >= least else -1 for name, least in thresholds.items() if name in own}
    label = max(own, key=lambda name: sides.get(name, 0))
    top = [{"label": name, "score": share, **_of(task)} for task, name, share in ranked[:top_k]]
    return {"label": label, "score": own[label], **_of(found), "top_k": top}


def _of(task: str | None) -> Line:
    return {} if task is None else {"task": task}


def doubts(features: Tensor, labels: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """For each image, the best other class and its log odds against the label, from all other groups.

    The odds are 0 in a class of one group, which nothing is left to vouch for.
    """
    present, labels = labels.unique(return_inverse=True)
    if len(present) < 2:
        return present[labels], torch.full((len(labels),), -torch.inf)
    points = F.normalize((features - features.mean(0)) / spreads(features), dim=1)
    ridge = Ridge(points, labels, len(present), bool(lopsided_counts(labels.numpy())), groups)
    scale, shifts, penalty = ridge.calibration()
    logits = scale * ridge.left_out(penalty) + torch.tensor(shifts)
    best, others = logits.scatter(1, labels[:, None], -torch.inf).max(1)
    is_judged = groups_by_class(labels, groups, len(present))[labels] > 1
    return present[others], (best - logits.gather(1, labels[:, None])[:, 0]).where(is_judged, -torch.inf)

"""Any number of labels an image."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from packlight.errors import require
from packlight.images.listing import composed
from packlight.metrics.findings import Doubt
from packlight.metrics.intervals import Weighted
from packlight.metrics.ranking import average_precision
from packlight.networks.state import State
from packlight.targets.classes import require_known
from packlight.targets.protocol import LISTED, Examples, Line, defined
from packlight.targets.regressed import Regressed

_SURE = 4.0  # The logit that a regression aims at.
_SURE_ENOUGH = 0.8  # To suspect a label. Even right ones get a half now and then, and an image has many.


class Labels(Regressed):
    """It stores each label's threshold. A row has the scores, and then 1 for each label that is given."""

    name, meaning, metric, merit, takes_lists = "labels", "an image has several labels", "map", "map", True
    pace = 0.3  # At the rates for classes, the features forget more than so weak a signal teaches them.

    @staticmethod
    def text_of(label: Any, names: Sequence[str]) -> str:
        given = [*label] if isinstance(label, set | frozenset) else np.asarray(label).reshape(-1).tolist()
        if not all(isinstance(one, str) for one in given):
            names = names or [*map(str, range(len(given)))]
            require(
                len(given) == len(names) and set(given) <= {0, 1},
                f"an image's labels are their names, or a 0 or 1 for each label, and not {label!r:.60}.",
            )
            given = [name for name, is_given in zip(names, given, strict=True) if is_given]
        return LISTED + LISTED.join(map(composed, given))

    @staticmethod
    def classes_in(texts: Sequence[str], wanted: Sequence[str] | None) -> list[str]:
        return sorted({name for text in texts for name in _names(text)})

    def encode(self, texts: Sequence[str]) -> np.ndarray:
        places = {name: place for place, name in enumerate(self.classes)}
        require_known([name for text in texts for name in _names(text) if name not in places], self.classes)
        truth = np.zeros((len(texts), len(places)), np.float32)
        for row, text in zip(truth, texts, strict=True):
            row[[places[name] for name in _names(text)]] = 1
        return truth

    def loss(self, outputs: Tensor, truth: Tensor, smoothing: float) -> Tensor:
        # Towards the batch's shares. Smoothed towards a half, every image would count as one of a rare label.
        return F.binary_cross_entropy_with_logits(outputs, truth.lerp(truth.mean(0), smoothing).to(outputs))

    def ideal(self, truth: Tensor) -> Tensor:
        return _SURE * (2 * truth - 1)

    def calibrated(self, head: State, unseen: Tensor, truth: Tensor) -> tuple[State, State]:
        scale, shifts = _platt(unseen, truth)
        head = {"weight": scale * head["weight"], "bias": scale * head["bias"] + shifts}
        return head, {"thresholds": _thresholds((scale * unseen + shifts).sigmoid(), truth).float()}

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    @property
    def _thresholds(self) -> Tensor:
        return self.stored.get("thresholds", torch.full((len(self.classes),), 0.5))

    def answer(self, outputs: Tensor, top_k: int, thresholds: Mapping[str, float]) -> Line:
        scores = dict(zip(self.classes, outputs.sigmoid().tolist(), strict=True))
        least = {**dict(zip(self.classes, self._thresholds.tolist(), strict=True)), **thresholds}
        given = (name for name, score in scores.items() if score >= least[name])
        return {"labels": sorted(given, key=lambda name: -scores[name]), "scores": scores}

    def subject(self, line: Line) -> str:
        return max(line["labels"] or self.classes, key=line["scores"].get)

    def level(self, line: Line) -> float:
        return max(line["scores"].values())

    def margin(self, line: Line) -> float:
        return float((torch.tensor([*line["scores"].values()]) - self._thresholds).abs().min())

    @property
    def columns(self) -> Sequence[str]:
        return "labels", *(f"score of {name}" for name in self.classes)

    def cells(self, line: Line) -> Line:
        return dict(zip(self.columns, (";".join(line["labels"]), *line["scores"].values()), strict=True))

    def rows(self, outputs: Tensor, labels: Tensor) -> Tensor:
        scores = outputs.sigmoid()
        return torch.cat([scores, scores >= self._thresholds.to(scores)], 1)

    def row(self, line: Line, truth: Any) -> Sequence[float]:
        return *(line["scores"][name] for name in self.classes), *(
            name in line["labels"] for name in self.classes
        )

    def _precisions(self, rows: np.ndarray, truth: np.ndarray) -> list[Weighted]:
        return [average_precision(rows[:, column], own) for column, own in enumerate(truth.T)]

    def main(self, marks: np.ndarray, truth: np.ndarray) -> Weighted:
        each = self._precisions(marks, truth)
        return lambda weights: _mean([precision(weights) for precision in each])

    def results(self, rows: np.ndarray, truth: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
        """Means are over the labels that have images. An undefined value of one label is 0."""
        given = rows[:, len(self.classes) :]
        hits, samples, predictions = (own.sum(0).astype(int) for own in (given * truth, truth, given))
        columns = {
            "precision": hits / predictions.clip(min=1),
            "recall": hits / samples.clip(min=1),
            "f1": 2 * hits / (samples + predictions).clip(min=1),
            "ap": np.nan_to_num([own(np.ones(len(rows))) for own in self._precisions(rows, truth)]),
            "samples": samples,
            "predictions": predictions,
        }
        per_class = {
            name: {key: own[n].item() for key, own in columns.items()} for n, name in enumerate(self.classes)
        }
        f1 = defined(_mean(columns["f1"][samples > 0]))
        return {**self.main_results(rows, truth, groups), "f1": f1, "per_class": per_class}

    def mistakes(self, rows: np.ndarray, truth: np.ndarray) -> Iterator[Doubt]:
        return self._doubts(rows[:, : truth.shape[1]], rows[:, truth.shape[1] :], truth)

    def suspects(self, seen: Examples) -> Iterator[Doubt]:
        unseen, truth = self.left_out(seen), seen.truth.numpy()
        scale, shifts = _platt(unseen, seen.truth)
        scores = (scale * unseen + shifts).sigmoid().numpy()
        return self._doubts(scores, np.where(abs(scores - truth) > _SURE_ENOUGH, 1 - truth, truth), truth)

    def _doubts(self, scores: np.ndarray, given: np.ndarray, truth: np.ndarray) -> Iterator[Doubt]:
        gaps = np.where(given != truth, abs(scores - truth), -1)
        for row in np.flatnonzero((given != truth).any(1)).tolist():
            label, answer = (
                ", ".join(self.classes[n] for n in np.flatnonzero(own[row]).tolist())
                for own in (truth, given)
            )
            yield Doubt(row, label, answer, float(gaps[row].max()), self.classes[gaps[row].argmax()])


def _names(text: str) -> list[str]:
    return [name for name in text.split(LISTED) if name]


def _mean(values: Any) -> float:
    present = [one for one in values if not np.isnan(one)]
    return sum(present) / len(present) if present else np.nan


@torch.enable_grad()
def _platt(logits: Tensor, truth: Tensor) -> tuple[float, Tensor]:
    """One scale, and a shift for each label, that calibrate these logits. Priors hold for few images."""
    log_scale, shifts = (logits.new_zeros(shape).requires_grad_() for shape in ((), truth.shape[1]))
    solver = torch.optim.LBFGS([log_scale, shifts], max_iter=100, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        solver.zero_grad()
        loss = F.binary_cross_entropy_with_logits(
            log_scale.exp() * logits + shifts, truth.double(), reduction="sum"
        )
        loss = loss + log_scale.square() + 0.1 * shifts.square().sum()
        loss.backward()
        return loss.detach()

    solver.step(objective)
    return log_scale.exp().item(), shifts.detach()


def _thresholds(scores: Tensor, truth: Tensor) -> Tensor:
    """For calibrated scores, the best threshold is half of the best F1 (Lipton et al., 2014).

    That varies far less with the images than the score at which their own F1 peaks.
    """
    hits = truth.gather(0, scores.argsort(dim=0, descending=True, stable=True)).cumsum(0)
    best = (2 * hits / (torch.arange(1, len(hits) + 1)[:, None] + hits[-1])).amax(0)
    return (best / 2).where(best > 0, 0.5)

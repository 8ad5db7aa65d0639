"""Whether an image is unlike the good ones, which are all that the task has seen."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packlight.errors import listing, require
from packlight.metrics.findings import Doubt
from packlight.metrics.intervals import Weighted, upper_limit
from packlight.metrics.ranking import area_under_roc
from packlight.networks.head_fitting import spreads
from packlight.networks.state import State
from packlight.targets.patch_memory import PatchMemory, memorised
from packlight.targets.protocol import Examples, Line, Material, Target

ANOMALOUS = "anomalous"
_GOOD = re.compile(
    r"good|ok|normal|pass|healthy|(no|non|without)[\W_]?defects?|defect[\W_]?free", re.IGNORECASE
)
_PASSING = 0.95  # Of unseen good images.
_MOST_IMAGES = 500
_STEEPNESS = 6.0  # The logit is this times the share by which an image is odder than the limit.


class _Reader(PatchMemory):
    def __init__(self, backbone: nn.Module, stored: State) -> None:
        super().__init__(backbone, stored)
        self._limit = float(stored["limit"])

    @torch.no_grad()
    def heat(self, images: Tensor) -> Tensor:
        """Each patch's own score, so that a good image stays dark."""
        return (_STEEPNESS * (self.distance_maps(images) / self._limit - 1)).sigmoid().cpu()


class Normal(Target):
    """Its one class is the good one, and its output is for any other. A row has a score and a verdict."""

    name, meaning, metric, merit = (
        "normal",
        "they are good, and unlike images are anomalous",
        "auroc",
        "auroc",
    )
    learns, bare_label, least_side = False, "good", 224

    @staticmethod
    def may_be_meant(counts: Counter[str], column: str | None) -> str | None:
        only = f"a task needs two classes or more, and all training images are of {listing(counts)}"
        return only if len(counts) == 1 else None

    @staticmethod
    def classes_in(texts: Sequence[str], wanted: Sequence[str] | None) -> list[str]:
        good = wanted or (texts if len(texts) == 1 else [*filter(_GOOD.fullmatch, texts)])
        require(
            len(good) == 1 and good[0] in texts,
            f"which of {listing(texts)} are the good images? Name that one class in the task's `classes`.",
        )
        return list(good)

    def encode(self, texts: Sequence[str]) -> np.ndarray:
        are_good = [text == self.classes[0] or bool(_GOOD.fullmatch(text)) for text in texts]
        return 1 - np.array(are_good, np.float32).reshape(-1, 1)

    def only_scored(self, truth: np.ndarray) -> np.ndarray:
        return truth[:, 0] > 0

    def head(self, features: int) -> nn.Linear:
        return nn.Linear(features + 1, 1)

    def reader(self, backbone: nn.Module) -> nn.Module:
        return _Reader(backbone, self.stored)

    def finish(self, material: Material) -> tuple[State, State]:
        stored, unseen = memorised(material.backbone, *material.images(_MOST_IMAGES))
        limit, weight = max(upper_limit(unseen.sort().values, _PASSING), 1e-3), material.head["weight"] * 0
        weight[0, -1] = _STEEPNESS / limit
        return {"weight": weight, "bias": torch.tensor([-_STEEPNESS])}, stored | {
            "limit": torch.tensor(limit)
        }

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def answer(self, outputs: Tensor, top_k: int, thresholds: Mapping[str, float]) -> Line:
        score = float(outputs.sigmoid())
        return {ANOMALOUS: score >= thresholds.get(ANOMALOUS, 0.5), "score": score}

    @property
    def thresholded(self) -> Sequence[str]:
        return [ANOMALOUS]

    def margin(self, line: Line) -> float:
        return abs(2 * line["score"] - 1)

    @property
    def columns(self) -> Sequence[str]:
        return ANOMALOUS, "score"

    def described(self) -> dict[str, Any]:
        return {"target": self.name}

    def rows(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return torch.cat([outputs.sigmoid(), outputs >= 0], 1)

    def row(self, line: Line, truth: Any) -> Sequence[float]:
        return line["score"], line[ANOMALOUS]

    def main(self, marks: np.ndarray, truth: np.ndarray) -> Weighted:
        return area_under_roc(marks[:, 0], truth[:, 0])

    def results(self, rows: np.ndarray, truth: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
        """Without images of both kinds, there is no AUROC."""
        verdicts = {"found": rows[truth[:, 0] == 1, 1], "false_alarms": rows[truth[:, 0] == 0, 1]}
        shares = {key: float(own.mean()) if len(own) else None for key, own in verdicts.items()}
        return self.main_results(rows, truth, groups) | shares

    def mistakes(self, rows: np.ndarray, truth: np.ndarray) -> Iterator[Doubt]:
        words = self.classes[0], ANOMALOUS
        for row in np.flatnonzero(rows[:, 1] != truth[:, 0]).tolist():
            label = int(truth[row, 0])
            yield Doubt(row, words[label], words[1 - label], float(abs(rows[row, 0] - label)), words[0])

    def masks(self, paths: Sequence[str], truth: np.ndarray) -> dict[str, Path | None]:
        """As MVTec AD has them: that of test/crack/0.png is ground_truth/crack/0_mask.png."""
        found = dict[str, Path | None]()
        for path, is_anomalous in zip(paths, truth[:, 0], strict=True):
            file = Path(path).absolute()
            mask = file.parent.parent.parent / "ground_truth" / file.parent.name / f"{file.stem}_mask.png"
            if not is_anomalous or mask.is_file():
                found[path] = mask if is_anomalous else None
        return found if any(found.values()) else {}

    def suspects(self, seen: Examples) -> Iterator[Doubt]:
        """The images that are much farther from any other than most are."""
        points = F.normalize((seen.features - seen.features.mean(0)) / spreads(seen.features))
        gaps = (
            torch.cdist(points, points).masked_fill_(seen.groups[:, None] == seen.groups, torch.inf).amin(1)
        )
        usual = gaps.median()
        excess = (gaps - usual) / (gaps - usual).abs().median().clamp(min=1e-3) - 3
        for row in (excess > 0).nonzero()[:, 0].tolist():
            yield Doubt(row, self.classes[0], ANOMALOUS, float(excess[row].sigmoid()), self.classes[0])

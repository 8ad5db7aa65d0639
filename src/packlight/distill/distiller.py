"""A weighted sum of distillation losses, and the mean networks that it trains."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from packlight.distill.losses import dkd_loss, kd_loss
from packlight.distill.pairs import find_pairs
from packlight.distill.terms import AttentionTerm, FitNetTerm, Means, VIDTerm
from packlight.errors import listing, refuse_empty, require
from packlight.networks.taps import Survey, as_map

PairLoss = Literal["vid", "fitnet", "attention"]

PAIR_LOSSES = get_args(PairLoss)
SAME_CLASS_LOSSES = ("kd", "dkd")
LOSSES = ("task", *PAIR_LOSSES, "vid_lp", *SAME_CLASS_LOSSES)


@dataclass
class Pair:
    """A teacher's layer and the student's layer that learns from it.

    Args:
        teacher: The layer's name in the teacher's backbone.
        student: The layer's name in the student's backbone.
        weight: The pair's weight in the loss. Null is that of its loss in `losses`.
        loss: vid, fitnet or attention. Null is each of these that `losses` lists.
    """

    teacher: str
    student: str
    weight: float | None = None
    loss: PairLoss | None = None

    def __post_init__(self) -> None:
        refuse_empty("model.pairs", Pair, vars(self))


class Term(NamedTuple):
    """One summand. `teacher` and `student` are layer names, or None for the networks' outputs."""

    loss: str
    weight: float
    teacher: str | None = None
    student: str | None = None

    @property
    def name(self) -> str:
        return self.loss if self.teacher is None else f"{self.loss}_{self.teacher}_{self.student}"

    def maps(self, teacher: "Outputs", student: "Outputs") -> tuple[Tensor, Tensor]:
        if self.teacher is None or self.student is None:
            return as_map(teacher.summary), as_map(student.summary)
        return teacher.taps[self.teacher], student.taps[self.student]


class Outputs(NamedTuple):
    """What one network gave for a batch. `summary` is the teacher's logits, or the student's features."""

    taps: dict[str, Tensor]
    summary: Tensor
    class_logits: Tensor | None


def plan_terms(
    losses: dict[str, float], pairs: list[Pair] | int, teacher: Survey, student: Survey
) -> list[Term]:
    """The terms that these settings ask for, with every name and weight checked. A number finds pairs."""
    unknown = [name for name in losses if name not in LOSSES]
    require(not unknown, f"unknown loss {listing(unknown)}. Choose from {listing(LOSSES)}.")
    given = [] if isinstance(pairs, int) else pairs
    for weight in (*losses.values(), *(pair.weight or 0 for pair in given)):
        require(0 <= weight < math.inf, f"a loss's weight must be 0 or more, and finite, not {weight}.")
    listed = [name for name in PAIR_LOSSES if losses.get(name)]
    if isinstance(pairs, int):
        pairs = [Pair(*names) for names in find_pairs(teacher, student, pairs)] if listed else []
        require(pairs or not listed, "no layer pairs were found in these networks: name some in `pairs`.")
    terms = []
    for pair in pairs:
        shapes = teacher.shape(pair.teacher), student.shape(pair.student)
        where = f"the pair ({pair.teacher}, {pair.student})"
        require(pair.loss or listed, f"{where} has no loss: give it one, or list one in `losses`.")
        for loss in [pair.loss] if pair.loss else listed:
            chosen = losses.get(loss) if pair.weight is None else pair.weight
            require(chosen is not None, f"{where} has no weight: give it one, or list {loss} in `losses`.")
            require(
                loss != "attention" or all(shape[1:].numel() > 1 for shape in shapes),
                f"attention transfer needs two maps, and {where} has a vector.",
            )
            terms.append(Term(loss, chosen or 0, pair.teacher, pair.student))
    terms += [Term(name, losses.get(name, 0)) for name in ("vid_lp", *SAME_CLASS_LOSSES)]
    terms = [term for term in terms if term.weight]
    require(len({term.name for term in terms}) == len(terms), "`pairs` lists a pair twice.")
    require(terms, "no distillation loss has a weight. For a student alone, use packlight.Classifier.")
    return terms


class Distiller(nn.Module):
    """Computes each term from both networks' outputs. It holds neither network."""

    def __init__(
        self,
        terms: list[Term],
        teacher: Survey,
        student: Survey,
        teacher_logits: int,
        student_features: int,
        temperature: float,
        dkd_beta: float,
        means: Means,
    ) -> None:
        super().__init__()
        self.terms, self.temperature, self.dkd_beta = terms, temperature, dkd_beta
        self.parts = nn.ModuleList()
        for term in terms:
            if term.teacher is not None and term.student is not None:
                shapes = teacher.shape(term.teacher), student.shape(term.student)
                other = FitNetTerm if term.loss == "fitnet" else AttentionTerm
                self.parts.append(VIDTerm(*shapes, means) if term.loss == "vid" else other(*shapes))
            elif term.loss == "vid_lp":
                logits, features = torch.Size([teacher_logits, 1, 1]), torch.Size([student_features, 1, 1])
                self.parts.append(VIDTerm(logits, features, means, affine=True))
            else:
                self.parts.append(nn.Identity())
        self.teacher_taps = [term.teacher for term in terms if term.teacher is not None]
        self.student_taps = [term.student for term in terms if term.student is not None]

    def vid_parts(self) -> dict[str, VIDTerm]:
        """The parts that learn a variance, by their term's name."""
        named = zip(self.terms, self.parts, strict=True)
        return {term.name: part for term, part in named if isinstance(part, VIDTerm)}

    def forward(
        self, teach: Callable[[], Outputs], student: Outputs, labels: Tensor, with_features: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted sum, and each term's own value with VID's estimates of mutual information.

        Unless it is `with_features`, only the terms that compare classes count, and `teach` may not be run.
        """
        values, teacher = dict[str, Tensor](), cache(teach)
        idle = [] if with_features else [student.summary, *self.parameters()]  # DDP awaits their gradients.
        summands = [one.flatten()[:0].sum().float() for one in idle]
        for term, part in zip(self.terms, self.parts, strict=True):
            if term.loss in SAME_CLASS_LOSSES:
                values[term.name] = self._logit_loss(term.loss, teacher(), student, labels)
            elif not with_features:
                continue
            elif isinstance(part, VIDTerm):
                values[term.name], values[f"information_{term.name}"] = part(*term.maps(teacher(), student))
            else:
                values[term.name] = part(*term.maps(teacher(), student))
            summands.append(term.weight * values[term.name].float())
        return torch.stack(summands).sum(), values

    def log_likelihoods(self, teacher: Outputs, student: Outputs) -> dict[str, Tensor]:
        """By the teacher's layer, a map of log q(t | s) for each image."""
        return {
            term.teacher: part.log_likelihood(*term.maps(teacher, student))
            for term, part in zip(self.terms, self.parts, strict=True)
            if term.teacher and isinstance(part, VIDTerm)
        }

    def _logit_loss(self, loss: str, teacher: Outputs, student: Outputs, labels: Tensor) -> Tensor:
        assert teacher.class_logits is not None
        assert student.class_logits is not None
        if loss == "kd":
            return kd_loss(teacher.class_logits, student.class_logits, self.temperature)
        labels = torch.cat([labels, teacher.class_logits[len(labels) :].argmax(1)])  # For unlabelled images.
        return dkd_loss(teacher.class_logits, student.class_logits, labels, self.temperature, self.dkd_beta)

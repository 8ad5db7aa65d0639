"""The terms of a distillation loss that have parameters or need maps of one size."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Normal

from packlight.distill.losses import (
    EPS,
    attention_loss,
    entropy,
    fitnet_loss,
    mutual_information,
    standardised,
    vid_loss,
)
from packlight.networks.pooling import pooled
from packlight.networks.state import NeverHalf

_LEAST_WIDTH = 64
_COARSE = (
    4  # The side of the map that one layer grows from a vector. An MLP cannot place details more finely.
)


class Means(NamedTuple):
    """How VID predicts a teacher's maps. `narrow` halves the hidden width of a wide mean network."""

    layers: int = 1
    standardised: bool = True  # Whether each of the teacher's channels is.
    narrow: bool = False


class Variance(NeverHalf):
    """softplus(alpha) + eps, with one alpha a channel."""

    def __init__(self, channels: int, initial: float = 5.0) -> None:
        super().__init__()
        excess = initial - EPS
        alpha = excess + math.log(-math.expm1(-excess))  # The inverse of softplus, safe from overflow.
        self.alpha = nn.Parameter(torch.full((channels,), alpha, dtype=torch.float32))

    def forward(self) -> Tensor:
        return F.softplus(self.alpha) + EPS


class PairTerm(nn.Module):
    """A loss between a teacher's and a student's map, whose shapes C x H x W a trial pass has shown.

    Along each axis the larger map is average-pooled to the smaller. A student's vector is grown instead.
    """

    def __init__(self, teacher: torch.Size, student: torch.Size) -> None:
        super().__init__()
        self.grows = student[1:].numel() == 1 < teacher[1:].numel()
        self.student_size = (min(teacher[1], student[1]), min(teacher[2], student[2]))
        self.teacher_size = (teacher[1], teacher[2]) if self.grows else self.student_size

    def sized(self, teacher: Tensor, student: Tensor) -> tuple[Tensor, Tensor]:
        return pooled(teacher, self.teacher_size), pooled(student, self.student_size)

    def mean_network(
        self, teacher_channels: int, student_channels: int, layers: int, narrow: bool = False
    ) -> nn.Module:
        """From the student's map to the teacher's: 1x1 convolutions without bias, with ReLU between them."""
        width = teacher_channels
        if narrow and layers > 1 and not self.grows:
            width = min(width, max(width // 2, _LEAST_WIDTH))
        parts: list[nn.Conv2d | nn.ConvTranspose2d] = [nn.Conv2d(student_channels, width, 1, bias=False)]
        if self.grows:
            side = min(4, max(self.teacher_size))
            parts = [nn.ConvTranspose2d(student_channels, width, side, bias=False)]
            while side < max(self.teacher_size):
                parts.append(nn.ConvTranspose2d(width, width, 4, stride=2, padding=1, bias=False))
                side *= 2
        outputs = ([width] * layers + [teacher_channels])[len(parts) + 1 :]
        parts += [nn.Conv2d(width, channels, 1, bias=False) for channels in outputs]
        # torch's default shrinks the signal at each layer, and there is no norm to undo it.
        for part in parts:
            nn.init.kaiming_normal_(part.weight, nonlinearity="linear" if part is parts[-1] else "relu")
        return nn.Sequential(*[layer for part in parts for layer in (nn.ReLU(inplace=True), part)][1:])


class VIDTerm(PairTerm):
    """VID-I. With `affine`, VID-LP: the mean is an affine map of the student's features."""

    def __init__(self, teacher: torch.Size, student: torch.Size, means: Means, affine: bool = False) -> None:
        super().__init__(teacher, student)
        self.standardises = means.standardised
        is_affine = affine or (means.layers == 1 and not self.grows)
        self.mean: nn.Module
        if is_affine:
            self.mean = nn.Conv2d(student[0], teacher[0], 1)
        elif means.layers == 1:  # A transposed convolution of a vector is a linear layer.
            self.teacher_size = min(teacher[1], _COARSE), min(teacher[2], _COARSE)
            shape = teacher[0], *self.teacher_size
            self.mean = nn.Sequential(
                nn.Flatten(), nn.Linear(student[0], math.prod(shape)), nn.Unflatten(1, shape)
            )
        else:
            self.mean = self.mean_network(teacher[0], student[0], means.layers, means.narrow)
        self.variance = Variance(teacher[0], 1.0 if means.standardised else 5.0)
        if is_affine and means.standardised:  # It then starts as q(t), and sends the student no noise.
            for parameter in self.mean.parameters():
                nn.init.zeros_(parameter)

    def forward(self, teacher: Tensor, student: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and the estimate of the mutual information."""
        target, variances, mean = self._predicted(teacher, student)
        loss = vid_loss(target, mean, self.variance())
        with torch.no_grad():
            return loss, mutual_information(target, loss) if variances is None else entropy(variances) - loss

    def log_likelihood(self, teacher: Tensor, student: Tensor) -> Tensor:
        """log q(t | s) at each place, as the mean over channels: N x H x W."""
        target, _, mean = self._predicted(teacher, student)
        return Normal(mean.float(), self.variance().sqrt()[:, None, None]).log_prob(target.float()).mean(1)

    def _predicted(self, teacher: Tensor, student: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        teacher, student = self.sized(teacher, student)
        target, variances = standardised(teacher) if self.standardises else (teacher, None)
        return target, variances, pooled(self.mean(student), self.teacher_size)


class FitNetTerm(PairTerm):
    """Regression of the teacher's map through one convolution."""

    def __init__(self, teacher: torch.Size, student: torch.Size) -> None:
        super().__init__(teacher, student)
        self.mean = self.mean_network(teacher[0], student[0], 1)

    def forward(self, teacher: Tensor, student: Tensor) -> Tensor:
        teacher, student = self.sized(teacher, student)
        return fitnet_loss(teacher, pooled(self.mean(student), self.teacher_size))


class AttentionTerm(PairTerm):
    """Attention transfer. It has no parameters."""

    def forward(self, teacher: Tensor, student: Tensor) -> Tensor:
        return attention_loss(*self.sized(teacher, student))

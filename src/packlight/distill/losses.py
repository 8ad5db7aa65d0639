"""The distillation losses, as pure functions. Channels are dimension 1, and results are at least float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 1e-5


def vid_loss(target: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """The mean of (t - mu)^2 / (2 var) + log(var) / 2, with one variance a channel (Ahn et al., 2019)."""
    target, mean = _alike(target, mean)
    if variance.shape != target.shape[1:2]:
        raise ValueError(f"expected {target.shape[1]} variances, one a channel, not {tuple(variance.shape)}")
    error = _squared_error(_rows(mean), _rows(target))
    return (error / _wide(variance) + _wide(variance).log()).mean() / 2


def mutual_information(target: Tensor, loss: Tensor) -> Tensor:
    """VID's estimate H(t) + E[log q(t | s)] in nats an element, from the `vid_loss` of `target`.

    H(t) is that of a Gaussian with each channel's variance in this batch. The estimate is a lower bound if
    t is Gaussian, and is negative while q predicts t worse than its channel means do.
    """
    rows = _wide(_rows(target))
    return entropy(_squared_error(rows, rows.mean(0).expand_as(rows))) - loss


def entropy(variances: Tensor) -> Tensor:
    """That of Gaussian channels, in nats an element, without the constant that `vid_loss` leaves out too."""
    return (variances.clamp(min=EPS).log().mean() + 1) / 2


def standardised(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel with mean 0 and variance 1 over the batch, and those variances: a constant one has 0."""
    means, variances = _wide(maps.new_zeros(2, maps.shape[1]))
    result = torch.batch_norm(maps, None, None, means, variances, True, 1.0, EPS, False)
    return result, (variances / (variances + EPS)).nan_to_num()


def fitnet_loss(target: Tensor, prediction: Tensor) -> Tensor:
    """Half the mean squared error (Romero et al., 2015), which is `vid_loss` with the variance fixed at 1."""
    return F.mse_loss(*_alike(prediction, target)) / 2


def attention_loss(teacher: Tensor, student: Tensor) -> Tensor:
    """The mean squared difference of unit-length maps of channel energy (Zagoruyko and Komodakis, 2017)."""
    first, second = _alike(_wide(student).square().mean(1), _wide(teacher).square().mean(1))
    return F.mse_loss(F.normalize(first.flatten(1)), F.normalize(second.flatten(1)))


def kd_loss(teacher: Tensor, student: Tensor, temperature: float = 4.0) -> Tensor:
    """T^2 times the KL divergence of the softened logits, N x K (Hinton et al., 2015)."""
    teacher, student = _alike(teacher, student)
    return _divergence(teacher / temperature, student / temperature) * temperature**2


def dkd_loss(
    teacher: Tensor, student: Tensor, labels: Tensor, temperature: float = 4.0, beta: float = 8.0
) -> Tensor:
    """KD in two parts: the label against the rest, plus `beta` times the rest alone (Zhao et al., 2022)."""
    # Column j of `others` is j below the label and j + 1 from it on: every class but the label.
    others = torch.arange(teacher.shape[1] - 1, device=labels.device)
    others = others + (others >= labels[:, None])
    rest, binary = [], []
    for logits in _alike(teacher, student):
        softened = logits / temperature
        rest.append(softened.gather(1, others))
        binary.append(
            torch.cat([softened.gather(1, labels[:, None]), rest[-1].logsumexp(1, keepdim=True)], 1)
        )
    return (_divergence(*binary) + beta * _divergence(*rest)) * temperature**2


def _divergence(teacher: Tensor, student: Tensor) -> Tensor:
    return F.kl_div(student.log_softmax(1), teacher.log_softmax(1), reduction="batchmean", log_target=True)


def _rows(tensor: Tensor) -> Tensor:
    """A column for each channel. For channels-last maps this is a view, and keeps every pass contiguous."""
    return tensor.movedim(1, -1).reshape(-1, tensor.shape[1])


def _squared_error(first: Tensor, second: Tensor) -> Tensor:
    return F.mse_loss(first, second, reduction="none").sum(0) / len(first)


def _wide(tensor: Tensor) -> Tensor:
    """A residual of 300 overflows float16 when it is squared."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _alike(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    if first.shape != second.shape:  # A dimension of 1 would broadcast without a word.
        raise ValueError(f"shapes differ: {tuple(first.shape)} and {tuple(second.shape)}")
    dtype = torch.promote_types(torch.promote_types(first.dtype, second.dtype), torch.float32)
    return first.to(dtype), second.to(dtype)

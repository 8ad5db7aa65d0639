"""Images that Python holds: arrays, tensors and the samples of a data set."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from packlight.errors import PacklightError, require

_CHANNELS = (1, 3, 4)
_ROUNDING = 1e-3


@dataclass(frozen=True)
class Held:
    """The image that `read` gives for an index. `digest` is a hash of its pixels."""

    read: Callable[[int], Any] = field(repr=False)
    index: int
    digest: bytes

    def __str__(self) -> str:
        return f"sample {self.index}"


def as_array(given: Any) -> np.ndarray:
    """Return uint8 or uint16, H x W or H x W x C, for an array or a tensor that may also be C x H x W.

    Other integers must be from 0 to 255, and floats from 0 to 1.
    """
    is_tensor = isinstance(given, Tensor)
    if is_tensor:
        given = (given.cpu().double() if given.is_floating_point() else given).numpy(force=True)
    values = np.asarray(given)
    if values.ndim == 3 and values.shape[0] in _CHANNELS and (is_tensor or values.shape[2] not in _CHANNELS):
        values = values.transpose(1, 2, 0)
    is_shaped = values.ndim >= 2 and values.shape[2:] in ((), (1,), (3,), (4,))
    if not (is_shaped and values.size and values.dtype.kind in "biuf"):
        raise PacklightError(f"{type(given).__name__} of shape {values.shape} is not an image.")
    if values.dtype not in (np.uint8, np.uint16):
        top, (low, high) = 255 if values.dtype.kind in "iu" else 1, (values.min(), values.max())
        require(
            low >= -_ROUNDING and high <= top + _ROUNDING,
            f"an image has values from {low:.3g} to {high:.3g}. Give integers from 0 to 255 or floats from 0 "
            "to 1, without Normalize: packlight standardises them itself.",
        )
        values = np.rint(values * (255 / top)).astype(np.uint8)
    return values[..., 0] if values.shape[2:] == (1,) else values

"""Owner maps and masks as the bits that a pack stores: in row-major order, lowest bit first."""

import math

import numpy as np
import torch
from torch import Tensor


def to_bits(flags: Tensor) -> Tensor:
    """A boolean tensor as a uint8 vector of an eighth of its size."""
    return torch.from_numpy(np.packbits(flags.numpy().reshape(-1), bitorder="little"))


def from_bits(bits: Tensor, shape: torch.Size) -> Tensor:
    flags = np.unpackbits(bits.numpy(), count=shape.numel(), bitorder="little")
    return torch.from_numpy(flags.view(bool)).view(shape)


def count_bits(bits: Tensor) -> int:
    return int(np.count_nonzero(np.unpackbits(bits.numpy())))


def to_bit_planes(owners: Tensor, codes: list[int]) -> Tensor:
    """Each owner's index in `codes`, in ceil(log2(len(codes))) bits: one row for each bit."""
    lookup = np.zeros(256, np.uint8)
    lookup[codes] = range(len(codes))
    indices = lookup[owners.numpy().reshape(-1)]
    planes = np.empty(((len(codes) - 1).bit_length(), math.ceil(len(indices) / 8)), np.uint8)
    for bit, plane in enumerate(planes):
        plane[:] = np.packbits(indices >> bit & 1, bitorder="little")
    return torch.from_numpy(planes)


def from_bit_planes(planes: Tensor, codes: list[int], shape: torch.Size) -> Tensor:
    indices = np.zeros(shape.numel(), np.uint8)
    for bit, plane in enumerate(planes.numpy()):
        indices |= np.unpackbits(plane, count=len(indices), bitorder="little") << bit
    return torch.from_numpy(np.array(codes, np.uint8)[indices]).view(shape)

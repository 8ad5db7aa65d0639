"""How far each patch of an image is from the nearest good one, as in PatchCore (Roth et al., 2022).

Patches are kept along their main axes, in 8 bits. What those axes miss of a new patch adds to its distance.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from threading import Lock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packlight.distill.pairs import stage_ends
from packlight.errors import require
from packlight.networks.classifier import Pool
from packlight.networks.head_fitting import evenly
from packlight.networks.state import State, evaluating, state_of
from packlight.networks.taps import Survey, tapped

_LAYER = "layer/"  # The key of a stored tensor then names a layer, and its value is that one's place.
_STAGES, _AXES, _FINEST = 3, 128, 32
_SHARE, _LEAST_PATCHES = 0.016, 256  # The first is of the backbone's bytes.
_ODDEST = 0.01  # An image counts by this share of its patches (Damm et al., 2025).
_TAPPING = Lock()  # The hooks of one pass would also see another thread's.


class PatchMemory(nn.Module):
    """From standardised images to the backbone's features, and after them one more: how odd each image is."""

    centre: Tensor
    axes: Tensor
    patches: Tensor
    scales: Tensor

    def __init__(self, backbone: nn.Module, stored: State) -> None:
        super().__init__()
        keys = sorted((key for key in stored if key.startswith(_LAYER)), key=lambda key: int(stored[key]))
        self.backbone, self._layers = backbone, [key.removeprefix(_LAYER) for key in keys]
        for name in ("centre", "axes", "patches", "scales"):
            self.register_buffer(name, stored[name])

    def forward(self, images: Tensor) -> Tensor:
        features, patches = _described(self.backbone, self._layers, images)
        oddness = _oddness(self.distances(*self.projected(patches)))
        return torch.cat([features, oddness[:, None].to(features.dtype)], 1)

    def distance_maps(self, images: Tensor) -> Tensor:
        return self.distances(*self.projected(_described(self.backbone, self._layers, images)[1]))

    def projected(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        return _projected(patches, self.centre, self.axes)

    def distances(self, points: Tensor, squares: Tensor, usable: Tensor | slice = slice(None)) -> Tensor:
        """To the nearest of the `usable` patches, given what `projected` gives."""
        known = self.patches[usable].float() * self.scales.float()
        return (squares + (known.square().sum(1) - 2 * points @ known.T).amin(-1)).clamp(min=0).sqrt()


def _described(backbone: nn.Module, layers: Sequence[str], images: Tensor) -> tuple[Tensor, Tensor]:
    """The backbone's features, and N x H x W x D patches on the middle layer's grid."""
    with _TAPPING, tapped(backbone, layers) as maps:
        features = Pool()(backbone(images))
    height, width = maps[layers[len(layers) // 2]].shape[-2:]
    step = math.ceil(math.sqrt(height * width) / _FINEST)
    grid = math.ceil(height / step), math.ceil(width / step)
    own = (F.interpolate(maps[name].float(), grid, mode="bilinear") for name in layers)
    return features, torch.cat([F.normalize(one) for one in own], 1).permute(0, 2, 3, 1)


def _projected(patches: Tensor, centre: Tensor, axes: Tensor) -> tuple[Tensor, Tensor]:
    """Each patch along the axes, and its whole squared length."""
    offsets = patches - centre.float()
    return offsets @ axes.float().T, offsets.square().sum(-1)


def _oddness(maps: Tensor) -> Tensor:
    distances = maps.flatten(1)
    return distances.topk(math.ceil(_ODDEST * distances.shape[1])).values.mean(1)


def memorised(backbone: nn.Module, batches: Iterable[Tensor], groups: Tensor) -> tuple[State, Tensor]:
    """What a `PatchMemory` of these images stores, and how odd each is among the patches of other groups."""
    first = next(rest := iter(batches))
    layers = stage_ends(Survey(backbone, first[:2], "backbone"))[-_STAGES:]
    require(layers, "this backbone has no maps to take patches from.")
    with evaluating(backbone):
        patches = torch.cat([_described(backbone, layers, one)[1].cpu() for one in chain([first], rest)])
    rows = patches.flatten(0, 2)
    sample = rows[evenly(len(rows), 20_000)]
    centre = sample.mean(0)
    axes = (
        torch.linalg.eigh(((sample - centre).T @ (sample - centre)).double())[1]
        .T[-_AXES:]
        .half()
        .contiguous()
    )
    points, squares = map(torch.stack, zip(*(_projected(own, centre, axes) for own in patches), strict=True))
    room = _SHARE * sum(tensor.nbytes for tensor in state_of(backbone).values()) - axes.nbytes
    chosen = _coreset(rows := points.flatten(0, 2), max(int(room) // len(axes), _LEAST_PATCHES))
    scales = rows[chosen].abs().amax(0).clamp(min=1e-12) / 127
    stored = {"centre": centre, "axes": axes, "scales": scales}
    stored["patches"] = (rows[chosen] / scales).round().to(torch.int8)
    stored |= {f"{_LAYER}{name}": torch.tensor(place) for place, name in enumerate(layers)}
    memory, sources = PatchMemory(nn.Identity(), stored), groups[chosen // squares[0].numel()]
    judged = [row for row, group in enumerate(groups) if (sources != group).any()]
    require(len(judged) > 1, "its threshold needs good images that differ. Add more, and not copies.")
    maps = [memory.distances(points[row], squares[row], sources != groups[row]) for row in judged]
    return stored, _oddness(torch.stack(maps))


def _coreset(points: Tensor, count: int) -> Tensor:
    """Each time the point that is farthest from those chosen so far."""
    squares, gaps, chosen = points.square().sum(1), torch.full((len(points),), torch.inf), [0]
    for _ in range(min(count, len(points)) - 1):
        gaps = gaps.minimum(torch.addmv(squares + squares[chosen[-1]], points, points[chosen[-1]], alpha=-2))
        gaps[chosen[-1]] = -1
        chosen.append(int(gaps.argmax()))
    return torch.tensor(chosen)

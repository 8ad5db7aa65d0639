"""Where in an image a task finds the evidence for a label."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from packlight.distill.pairs import stage_ends
from packlight.networks.classifier import Preprocess
from packlight.networks.taps import Survey, as_map

GRID = 56
_FINEST = 16  # A finer map is pooled to this, or strides would show in it as speckles.


@torch.enable_grad()
def evidence(backbone: nn.Module, images: Tensor, lead: Callable[[Tensor], Tensor]) -> Tensor:
    """N x `GRID` x `GRID`, from 0 to 1. `lead` runs the backbone on the images, and gives what to explain.

    At the end of each stage, a place counts by its gradient times its departure from the map's mean, in the
    channels where that is positive. The stages then count alike, as in LayerCAM (Jiang et al., 2021).
    """
    survey, outputs = Survey(backbone, images, "backbone"), list[Tensor]()

    def keep(_layer: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        outputs.append(output)
        return output.clone()  # The next layer may work in place.

    with ExitStack() as hooks:
        for name in stage_ends(survey):
            if survey.shapes[name][1:].numel() > 1:
                hooks.enter_context(survey.layers[name].register_forward_hook(keep))
        explained = lead(images := images.clone().requires_grad_()).sum()
    outputs, total = outputs or [images], images.new_zeros(len(images), 1, GRID, GRID).float()
    for pair in zip(outputs, torch.autograd.grad(explained, outputs, materialize_grads=True), strict=True):
        values, slopes = (as_map(one.detach().float(), images.shape[-2:]) for one in pair)
        own = (slopes * (values - values.mean((2, 3), keepdim=True))).relu().sum(1, keepdim=True)
        own = F.adaptive_avg_pool2d(own, (min(own.shape[2], _FINEST), min(own.shape[3], _FINEST)))
        total += _to_one(F.interpolate(own, (GRID, GRID), mode="bicubic"))
    return _to_one(total - total.amin((2, 3), keepdim=True))[:, 0].cpu()


def _to_one(maps: Tensor) -> Tensor:
    return maps / maps.amax((2, 3), keepdim=True).clamp(min=1e-30)


def placed(heat: np.ndarray, way: Preprocess, size: tuple[int, int]) -> np.ndarray:
    """A task's map, over the whole of an image of this width and height. What the task does not see is 0."""
    seen = np.array(size, float)
    if way.keep_aspect:
        shape = np.array(way.scaled_shape[::-1])
        seen = shape * (seen / shape).min()
    seen = np.maximum(np.round(seen * way.size / way.resize), 1).astype(int)
    whole = Image.new("F", size)
    whole.paste(
        Image.fromarray(heat).resize(tuple(seen.tolist()), Image.Resampling.BICUBIC),
        tuple(((size - seen) // 2).tolist()),
    )
    return np.asarray(whole).clip(0, 1)


def overlay(heat: np.ndarray) -> Image.Image:
    """RGBA: dark where the map is 0, then red, and a clearer yellow at 1."""
    channels = heat, heat**3, np.zeros_like(heat), 0.6 - 0.2 * heat
    return Image.fromarray((255 * np.stack(channels, 2)).astype(np.uint8))

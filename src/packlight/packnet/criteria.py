"""What decides which weights are pruned: a score for each, of which the lowest go."""

import pkgutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from packlight.errors import PacklightError, require
from packlight.networks.state import State, evaluating, state_of

MAGNITUDE, ACTIVATION = "magnitude", "activation"


def own_criterion(path: str) -> Callable[[Tensor], Tensor]:
    """A user's function from a layer's weight to a score for each entry. It gets a copy, and is checked."""
    try:
        function = pkgutil.resolve_name(path) if "." in path or ":" in path else None
    except (ImportError, AttributeError, ValueError) as error:
        raise PacklightError(f"cannot import prune_by {path!r}: {error}.") from None
    if not callable(function):
        raise PacklightError(f"prune_by is magnitude, activation or a function's import path, not {path!r}.")

    def scores(weight: Tensor) -> Tensor:
        try:
            found = function(weight.detach().clone())
        except Exception as error:  # Other people's code.
            raise PacklightError(f"prune_by {path!r} raised {error!r:.200}") from error
        require(
            isinstance(found, Tensor) and found.shape == weight.shape and not found.isnan().any(),
            f"prune_by {path!r} must return a tensor of its weight's shape, without NaN.",
        )
        return found

    return scores


def watch_inputs(
    backbone: nn.Module, passes: Iterable[object], see: Callable[[str, nn.Module, Tensor], None]
) -> None:
    """Show `see` each weight's key, its layer and that layer's input, while `passes` run in eval mode.

    Only linear layers and plain convolutions count.
    """
    keys = {id(tensor): key for key, tensor in state_of(backbone).items()}

    def hook(key: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        see(key, layer, inputs[0])

    with ExitStack() as hooks, evaluating(backbone):
        for layer in backbone.modules():
            is_plain = isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)
            if is_plain and id(layer.weight) in keys:
                hooks.enter_context(layer.register_forward_pre_hook(partial(hook, keys[id(layer.weight)])))
        for _ in passes:
            pass


def input_sizes(backbone: nn.Module, passes: Iterable[object]) -> State:
    """By weight, the root of the summed squares of each of its input channels during `passes`."""
    sums: State = {}

    def add(key: str, layer: nn.Module, inputs: Tensor) -> None:
        channels = inputs.movedim(1 if isinstance(layer, nn.Conv2d) else -1, 0).flatten(1)
        sums[key] = sums.get(key, 0) + channels.float().square().sum(1).cpu()

    watch_inputs(backbone, passes, add)
    return {key: total.sqrt() for key, total in sums.items()}


def activation_scores(weight: Tensor, sizes: Tensor | None) -> Tensor:
    """Magnitude times the size of the weight's input (Wanda, Sun et al., 2023), at unit length by output."""
    scores = weight.detach().cpu().float().abs()
    if sizes is not None:
        scores = (scores.reshape(len(scores), len(sizes), -1) * sizes[:, None]).reshape(scores.shape)
    return torch.nn.functional.normalize(scores.flatten(1), dim=1).reshape(scores.shape)

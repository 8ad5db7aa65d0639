"""Who owns each weight: nobody (0), or the k-th task (k). Nobody's weights are free, or else a base."""

from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from packlight.networks.state import State, state_of

FREE = 0
MAX_TASKS = 255  # An owner is one byte.

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d)
_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


def prunable_weights(backbone: nn.Module, frozen: Collection[str] = ()) -> State:
    """The live weights of convolutions, linear layers and attention projections, by state-dict key.

    Those under the `frozen` keys are left out.
    """
    found = set()
    for layer in backbone.modules():
        if isinstance(layer, _LAYERS):
            found.add(id(layer.weight))
        elif isinstance(layer, nn.MultiheadAttention):
            found.update(id(getattr(layer, name)) for name in _ATTENTION_WEIGHTS)
    return {key: t for key, t in state_of(backbone).items() if id(t) in found and key not in frozen}


def other_parameters(backbone: nn.Module) -> list[nn.Parameter]:
    """The parameters that are not prunable: gains, shifts, biases, embeddings and the like."""
    prunable = set(map(id, prunable_weights(backbone).values()))
    return [parameter for parameter in backbone.parameters() if id(parameter) not in prunable]


def uniform_owners(weights: Mapping[str, Tensor], owner: int) -> State:
    """Owner maps, on the CPU, that give every weight to `owner`."""
    return {key: torch.full(weight.shape, owner, dtype=torch.uint8) for key, weight in weights.items()}


def count_by_owner(owners: Tensor, tasks: int) -> list[int]:
    """How many weights are free, then how many each of `tasks` tasks owns."""
    counts = torch.bincount(owners.reshape(-1), minlength=tasks + 1)
    return counts.tolist()


def total_by_owner(owners: Mapping[str, Tensor], tasks: int) -> list[int]:
    """`count_by_owner`, summed over layers."""
    layers = (np.array(count_by_owner(layer, tasks)) for layer in owners.values())
    return sum(layers, np.zeros(tasks + 1, int)).tolist()

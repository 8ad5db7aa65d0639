"""A task's own gains, shifts, biases and running statistics (BitFit, and PackNet's per-task BatchNorm)."""

from collections.abc import Sequence

import torch
from torch import nn

from packlight.adapters.protocol import Adapter
from packlight.networks.state import State, snapshot, state_of
from packlight.packnet.ownership import other_parameters


class Gains(Adapter):
    """Trains, in the backbone itself, whatever is not a prunable weight, and stores what has changed."""

    part, sealed_as, trained_as = "state", "state", "gains"

    def trainable(self, backbone: nn.Module) -> list[nn.Parameter]:
        return other_parameters(backbone)

    def stored(self, backbone: nn.Module, shared: State) -> State:
        now = snapshot({key: tensor for key, tensor in state_of(backbone).items() if key in shared})
        return {key: tensor for key, tensor in now.items() if not torch.equal(tensor, shared[key])}

    @staticmethod
    def adapted(state: State, stored: State) -> State:
        return {key: stored.get(key, tensor) for key, tensor in state.items()}

    @staticmethod
    def by_row(state: State, stored: Sequence[State]) -> State:
        return {
            key: torch.stack([own.get(key, tensor) for own in stored])
            for key, tensor in state.items()
            if any(key in own for own in stored)
        }

"""All that the pack, the trainer and the predictor know of an adapter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from packlight.networks.state import NeverHalf, State, call_with, places_of


class Factors(NamedTuple):
    """Each row's weight is W + up @ down. They are N x rank x a filter's shape, and N x outputs x rank."""

    down: Tensor
    up: Tensor


ByRow = Tensor | Factors  # A tensor has each row's whole value, stacked.


class Adapter(NeverHalf, ABC):
    """An instance trains one task after another on a backbone. The static methods use what it stored.

    It holds its own tensors, and never the backbone.
    """

    part: ClassVar[str]  # The name of its tensors in a pack.
    sealed_as: ClassVar[str]  # Their name in a seal and in a checkpoint's finished tasks.
    trained_as: ClassVar[str]  # The name of the instance in a checkpoint's state dict.

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        """Make its tensors, for a backbone with these prunable weights."""
        super().__init__()

    # Training.

    def start(self, weights: Mapping[str, Tensor], inherited: Callable[[], State]) -> None:
        """Begin a task. `inherited` gives boolean maps of the weights that it runs on but may not train."""

    def trainable(self, backbone: nn.Module) -> list[nn.Parameter]:
        """The parameters that learn, its own or the backbone's."""
        return list(self.parameters())

    def leaves_alone(self, backbone: nn.Module) -> list[nn.Parameter]:
        """Parameters of the backbone that no other adapter may train beside this one."""
        return []

    def training_weights(self, backbone: nn.Module) -> State:
        """What stands in for some of the backbone's parameters in a training pass, by their keys."""
        return {}

    @abstractmethod
    def stored(self, backbone: nn.Module, shared: State) -> State:
        """The finished task's tensors, on the CPU. `shared` is what the pack has beside prunable weights."""

    # Inference.

    @staticmethod
    @abstractmethod
    def adapted(state: State, stored: State) -> State:
        """Some or all of a backbone's tensors as a task with `stored` sees them. Neither input changes."""

    @staticmethod
    def by_row(state: State, stored: Sequence[State]) -> Mapping[str, ByRow] | None:
        """For a batch with a task for each row: those tensors of `state` that any of the tasks changes.

        None if the rows are better run task by task.
        """
        return None

    @staticmethod
    def masked_weights(stored: State) -> dict[str, int]:
        """How many weights the task runs without, by layer."""
        return {}


class AdaptedBackbone(nn.Module):
    """Runs a backbone through adapters that are in training. The backbone's own weights stay as they are."""

    def __init__(self, backbone: nn.Module, *adapters: Adapter) -> None:
        super().__init__()
        self.backbone, self._adapters = backbone, adapters
        self.adapters = nn.ModuleList(adapters)
        self._places = places_of(backbone)

    def forward(self, images: Tensor) -> Any:
        weights = {k: w for one in self._adapters for k, w in one.training_weights(self.backbone).items()}
        return call_with(self.backbone, self._places, weights, images)

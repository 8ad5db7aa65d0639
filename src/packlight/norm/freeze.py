"""Keep normalisation layers on their running statistics, whatever calls `train()`."""

from torch import nn

from packlight.networks.state import state_of


def layers_with_statistics(network: nn.Module) -> list[nn.Module]:
    """The layers that keep running statistics: BatchNorm of any make, and its relatives."""
    return [layer for layer in network.modules() if getattr(layer, "running_var", None) is not None]


def frozen_tensors(network: nn.Module) -> frozenset[str]:
    """The keys of the parameters that need no gradient, and of the running statistics of frozen layers.

    A layer is frozen if all its parameters are, or if it is in eval mode while the network is not.
    """
    frozen = {id(parameter) for parameter in network.parameters() if not parameter.requires_grad}
    for layer in layers_with_statistics(network):
        own = set(map(id, layer.parameters(recurse=False)))
        if (own and own <= frozen) or (network.training and not layer.training):
            frozen.update(map(id, layer.buffers(recurse=False)))
    return frozenset(key for key, tensor in state_of(network).items() if id(tensor) in frozen)


def freeze_statistics(network: nn.Module) -> nn.Module:
    """Make every layer with running statistics use them and stop updating them. Returns `network`.

    This outlasts `train()` on the network, a part or a parent, as well as copying, pickling and conversion
    to SyncBatchNorm. Gains and shifts still get gradients.
    """
    for module in network.modules():
        if layers_with_statistics(module):
            # Parents too: a conversion replaces the layers, and their own override with them.
            vars(module)["train"] = _FrozenTrain(module)
    return network.train(network.training)


def unfreeze_statistics(network: nn.Module) -> nn.Module:
    """Undo `freeze_statistics`, and put every layer in the network's own mode. Returns `network`."""
    for module in network.modules():
        if isinstance(vars(module).get("train"), _FrozenTrain):
            del vars(module)["train"]
    return network.train(network.training)


class _FrozenTrain:
    """Stands in for one module's `train`. Unlike a closure, it follows its module into a copy."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, mode: bool = True) -> nn.Module:
        type(self.module).train(self.module, mode)
        for layer in layers_with_statistics(self.module):
            layer.training = False
        return self.module

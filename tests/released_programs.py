"""What the stored runs under tests/fixtures import by name."""

from packlight.networks.builtin import convnet


def frozen_stem_net():
    """A factory that freezes its first block. Release 0.1 trained that block all the same."""
    network = convnet(widths=[8, 12, 16])
    network.block1.requires_grad_(False)
    return network

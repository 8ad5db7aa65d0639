"""The classifier that a pretrained network came with, as the head of a task."""

from packlight.errors import listing, require
from packlight.networks.backbones import BackboneSpec, build_network, last_linear, require_finite
from packlight.networks.state import State, snapshot, state_of


def published_head(spec: BackboneSpec, image_size: int, features: int, classes: list[str]) -> State:
    """One row for each of `classes`: by WordNet id for ImageNet's, and else all rows in their order."""
    from timm.data import ImageNetInfo

    network = build_network(spec, pretrained=True)
    require_finite(spec, network)
    name = last_linear(spec, network, image_size)
    head = snapshot(state_of(network.get_submodule(name))) if name else {}
    require(
        head and head["weight"].shape[1] == features,
        f"pretrained_head needs a network that ends in one linear classifier, and {spec.name!r} does not.",
    )
    outputs, imagenet = len(head["weight"]), {n: row for row, n in enumerate(ImageNetInfo().label_names())}
    head.setdefault("bias", head["weight"].new_zeros(outputs))
    if outputs == len(imagenet) and all(name in imagenet for name in classes):
        return {key: tensor[[imagenet[name] for name in classes]] for key, tensor in head.items()}
    require(
        outputs == len(classes),
        f"the head of {spec.name!r} has {outputs} classes, and the first task has {len(classes)}: "
        f"{listing(classes, 3)}. List all of them in the head's order, or name ImageNet's by WordNet id.",
    )
    return head

"""The classifier that a pretrained network came with, as the head of a task."""

from collections import Counter

from packlight.errors import listing, require
from packlight.networks.backbones import BackboneSpec, build_network, last_linear, require_finite
from packlight.networks.state import State, snapshot, state_of


def published_classes(spec: BackboneSpec, image_size: int) -> list[str]:
    """The names of the head's classes: its repository's, ImageNet's if it has as many, or else numbers."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    network = build_network(spec)
    name = last_linear(spec, network, image_size)
    require(name, f"{spec.name!r} does not end in one linear classifier, so it cannot be a task.")
    count = len(network.get_parameter(f"{name}.weight"))
    names = list(getattr(spec.published, "label_names", None) or [])
    if not names and (subset := infer_imagenet_subset({"num_classes": count})):
        names = [one.partition(",")[0] for one in ImageNetInfo(subset).label_descriptions()]
    names, uses = names if len(names) == count else list(map(str, range(count))), Counter(names)
    return [f"{own} ({row})" if uses[own] > 1 else own for row, own in enumerate(names)]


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

"""Where torchvision's classifiers differ from a plain network."""

from typing import Any

from torch import Tensor, nn

from packlight.errors import require

TORCHVISION = "torchvision.models."
# What their builders change when they load weights. A pack is rebuilt without loading any.
_WITH_WEIGHTS = {
    "inception_v3": {"transform_input": True},
    "googlenet": {"transform_input": True, "aux_logits": False},
}
_USUAL_SIZE = 224


def implied_arguments(name: str, image_size: int, pretrained: bool) -> dict[str, Any]:
    """Those that build the classifier `name` for this image size, and as its published weights have it."""
    name = name.removeprefix(TORCHVISION)
    if image_size != _USUAL_SIZE and name.startswith(("vit_", "maxvit_")):
        return {"image_size": image_size} if name.startswith("vit_") else {"input_size": [image_size] * 2}
    return _WITH_WEIGHTS.get(name, {}) if pretrained else {}


def require_input_scaling(name: str, arguments: dict[str, Any]) -> None:
    """Refuse a stored network that began with published weights, and does not say how it scales its input.

    It cannot be migrated. The tasks of its first run were trained with `transform_input`, those that were
    added later were trained without, and nothing records which are which.
    """
    require(
        "transform_input" in arguments or name not in (TORCHVISION + own for own in _WITH_WEIGHTS),
        f"an earlier packlight stored this pretrained {name!r} without its transform_input, so it would "
        "scale images wrongly. Train its tasks again in a new run.",
    )


def rescales_input(network: nn.Module) -> bool:
    """Whether the network holds an Inception or a GoogLeNet that has `transform_input` set."""
    return any(getattr(layer, "transform_input", False) is True for layer in network.modules())


def build_classifier(name: str, arguments: dict[str, Any], pretrained: bool) -> nn.Module:
    """Through the registry, because the import paths of alexnet and googlenet lead to modules."""
    from torchvision.models import get_model

    name = name.removeprefix(TORCHVISION)
    if pretrained:  # The builder applies these itself, and refuses to be told.
        implied = _WITH_WEIGHTS.get(name, {}).items()
        arguments = {key: value for key, value in arguments.items() if (key, value) not in implied}
    return get_model(name, weights="DEFAULT" if pretrained else None, **arguments)


def skip_auxiliary_classifiers(network: nn.Module) -> None:
    """No loss reads them, and Inception's fails below 299 pixels. Packs still hold their tensors."""
    for layer in network.modules():
        if type(layer).__name__ == "InceptionAux":
            vars(layer)["forward"] = _nothing


def _nothing(_maps: Tensor) -> None:
    return None

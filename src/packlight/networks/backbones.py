"""A backbone from its name: built in, timm's, torchvision's, or the import path of a user's factory."""

import copy
import inspect
import math
import pkgutil
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from packlight.errors import PacklightError, listing, nearest, require
from packlight.networks.builtin import BUILTIN, builtin_factory
from packlight.networks.classifier import IMAGENET_MEAN, IMAGENET_STD, Pool, Preprocess, Shape
from packlight.networks.from_timm import names_a_repository, read_repository
from packlight.networks.from_torchvision import (
    TORCHVISION,
    build_classifier,
    implied_arguments,
    rescales_input,
    skip_auxiliary_classifiers,
)
from packlight.networks.pooling import pool_deterministically
from packlight.networks.stages import pool_stages
from packlight.networks.state import evaluating, state_of
from packlight.networks.surgery import remove_batchnorm

Family = Literal["builtin", "timm", "torchvision", "factory", "module"]
if TYPE_CHECKING:
    NameOrModule = str | nn.Module
else:  # A config can only name one.
    NameOrModule = str

WITHOUT_BATCHNORM, STAGES = "without_batchnorm", "stages"  # Arguments that a backbone's factory never sees.

_SIZE_ARGUMENTS = ("img_size", "image_size", "input_size")
# A pack stores its backbone's arguments, and must not be able to make a library read files or URLs.
_LOADING_ARGUMENTS = ("pretrained", "checkpoint_path", "weights", "cache_dir")


@dataclass(frozen=True)
class BackboneSpec:
    """All that it takes to build a backbone again, without its weights.

    A user's own module has its class in angle brackets for a name. No file holds it, so they give it again.
    A model from the hub or from a folder has its architecture for a name, so no file can point to either.
    """

    name: str
    args: dict[str, Any] = field(default_factory=dict)
    module: nn.Module | None = field(default=None, compare=False, repr=False)
    published: Any = field(default=None, compare=False, repr=False)  # Such a model's `PretrainedCfg`.

    @classmethod
    def of(cls, backbone: NameOrModule, args: dict[str, Any]) -> "BackboneSpec":
        if isinstance(backbone, str) and names_a_repository(backbone):
            architecture, own_args, published = read_repository(backbone)
            return cls(architecture, own_args | args, published=published)
        if isinstance(backbone, str):
            return cls(backbone, args)
        require(
            isinstance(backbone, nn.Module), f"a backbone is a name or an nn.Module, not {backbone!r:.60}."
        )
        require(not args, "the backbone is a module that is built already, so leave out backbone_args.")
        return cls(f"<{type(backbone).__name__}>", module=backbone)

    @property
    def stages(self) -> Any:
        """Those of a timm network whose maps the head gets too, if any. A user's factory keeps the name."""
        return self.args.get(STAGES) if STAGES in self.args and self.family == "timm" else None

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "args": copy.deepcopy(self.args)}

    def require_module(self) -> None:
        """Refuse a backbone that only its owner can build."""
        require(
            self.module is not None or not self.name.startswith("<"),
            f"the backbone was given in Python as a module, {self.name}, so packlight cannot build it. Give "
            "such a module again, as `backbone=` to load_pack or to the method. Its weights do not matter. "
            "For the command line, train with the import path of a function that returns it.",
        )

    @property
    def family(self) -> Family:
        """Where the architecture comes from. Finding out imports nothing that the name points to."""
        if self.module is not None or self.name.startswith("<"):
            return "module"
        if builtin_factory(self.name):
            return "builtin"
        import timm
        from torchvision import models

        if self.name.startswith(TORCHVISION) and self.name[len(TORCHVISION) :] in models.list_models(models):
            return "torchvision"
        if timm.is_model(self.name):
            return "timm"
        if "." in self.name or ":" in self.name:
            return "factory"
        known = [*BUILTIN, "wrn-16-1", *timm.list_models()]
        raise PacklightError(
            f"unknown backbone {self.name!r}: give a built-in name, a timm name, or the import path of a "
            f"function that returns a network. {nearest(self.name, known)}"
        )

    def check_import(self, allowed: bool) -> None:
        """Refuse to import a path that only a file has named."""
        require(
            allowed or self.family != "factory",
            f"this pack's backbone is built by {self.name!r}, and importing that runs its code. If you trust "
            "it, pass --allow-import to predict or export, --model.allow_import true to fit, or "
            "allow_import=True to load_pack.",
        )


@dataclass(frozen=True)
class Backbone:
    """A network without its classifier, and what a trial pass showed of it."""

    spec: BackboneSpec
    network: nn.Module
    features: int
    classifier_name: str | None


def native_input(spec: BackboneSpec, pretrained: bool) -> tuple[int, tuple[float, ...], tuple[float, ...]]:
    """The image size, mean and deviation that suit a backbone: those of its weights, if it is pretrained."""
    if pretrained and (config := _published_config(spec)):
        return config.input_size[-1], tuple(config.mean), tuple(config.std)
    return (224 if pretrained else 32), IMAGENET_MEAN, IMAGENET_STD


def as_published(spec: BackboneSpec, preprocess: Preprocess) -> Preprocess:
    """With the interpolation of the backbone's published weights, and at their own image size their crop.

    Whoever chooses another size has few pixels or wants detail, and keeps the whole image.
    """
    if config := _published_config(spec):
        size, interpolation = config.input_size[-1], config.interpolation
        resize, keep_aspect = max(math.floor(size / config.crop_pct), size), config.crop_mode == "center"
    elif spec.family == "torchvision":
        from torchvision.models import get_model_weights

        own = get_model_weights(spec.name.removeprefix(TORCHVISION)).DEFAULT.transforms()
        size, interpolation = own.crop_size[0], own.interpolation.value
        resize, keep_aspect = own.resize_size[0], True
    else:
        return preprocess
    if size == preprocess.size:
        preprocess = replace(preprocess, resize=resize, keep_aspect=keep_aspect, torchvision_crop=keep_aspect)
    return replace(preprocess, interpolation=interpolation)


def sized(spec: BackboneSpec, image_size: int, pretrained: bool = False) -> BackboneSpec:
    """`spec` with the arguments that follow from the image size, and from having published weights."""
    if spec.family == "torchvision":
        return replace(spec, args={**implied_arguments(spec.name, image_size, pretrained), **spec.args})
    if builtin := builtin_factory(spec.name):
        fixed = "img_size" in inspect.signature(builtin).parameters
    else:
        fixed = _is_fixed_timm(spec)
    return replace(spec, args={"img_size": image_size, **spec.args}) if fixed else spec


def for_any_shape(spec: BackboneSpec) -> BackboneSpec:
    """`spec` with what a timm network of one fixed size needs to take others, by resampling its positions."""
    return replace(spec, args={"dynamic_img_size": True, **spec.args}) if _is_fixed_timm(spec) else spec


def _is_fixed_timm(spec: BackboneSpec) -> bool:
    return spec.family == "timm" and _published_config(spec).fixed_input_size


def build_network(spec: BackboneSpec, pretrained: bool = False, **timm_args: Any) -> nn.Module:
    """The architecture as its makers build it, classifier included."""
    family = spec.family
    spec.require_module()
    loading = [key for key in spec.args if key.startswith(_LOADING_ARGUMENTS)]
    require(
        family == "factory" or not loading,
        f"backbone_args may not load weights ({listing(loading)}): use `pretrained`, or a factory of yours.",
    )
    require(not (pretrained and family == "builtin"), f"backbone {spec.name!r} has no pretrained weights.")
    ours = (WITHOUT_BATCHNORM, STAGES) if family == "timm" else (WITHOUT_BATCHNORM,)
    own_args = {key: value for key, value in spec.args.items() if key not in ours}
    try:
        network = _construct(replace(spec, args=own_args), pretrained, timm_args)
    except Exception as error:  # Other people's code: whatever it raises, the setting is the cause.
        if pretrained and isinstance(error, OSError) and family == "timm":
            _refuse_offline(spec, error)
        raise PacklightError(f"cannot build backbone {spec.name!r}: {_reason(error)}") from error
    require(isinstance(network, nn.Module), f"backbone {spec.name!r} did not return a torch.nn.Module.")
    skip_auxiliary_classifiers(network)
    network = pool_deterministically(network if spec.stages is None else pool_stages(network, spec.stages))
    return remove_batchnorm(network) if spec.args.get(WITHOUT_BATCHNORM) else network


def _refuse_offline(spec: BackboneSpec, error: OSError) -> None:
    if place := _published_config(spec).hf_hub_id:
        raise PacklightError(
            f"cannot download the weights of {spec.name!r} ({type(error).__name__}). Without a connection, "
            f"run `hf download {place}` on another machine, and copy its ~/.cache/huggingface to this one."
        ) from error


def build_backbone(spec: BackboneSpec, image_size: int, pretrained: bool = False) -> Backbone:
    """Build the backbone that training starts from, and check its weights."""
    backbone = build_headless(spec, image_size, pretrained)
    require_finite(spec, backbone.network)
    if pretrained and spec.family == "factory" and rescales_input(backbone.network):
        require(
            rescales_input(build_network(spec)),
            f"backbone {spec.name!r} sets transform_input only when it is pretrained, so its pack would "
            "scale images wrongly. Let the function always pass transform_input=True.",
        )
    return backbone


def build_for_size(spec: BackboneSpec, image_size: int, pretrained: bool = False) -> nn.Module:
    """Like `build_network`, without timm's classifier. An error names the size, if that may be its cause."""
    try:
        return build_network(spec, pretrained, num_classes=0)
    except PacklightError as error:
        if spec.args.keys().isdisjoint(_SIZE_ARGUMENTS) or isinstance(error.__cause__, OSError):
            raise
        raise PacklightError(
            f"{error} (for {image_size} x {image_size} pixels, which data.image_size sets)"
        ) from error


def build_headless(spec: BackboneSpec, image_size: int, pretrained: bool = False) -> Backbone:
    """Build the network, take its classifier off, and check that it accepts images of this size."""
    network = build_for_size(spec, image_size, pretrained)
    classifier_name = None if spec.family == "timm" else last_linear(spec, network, image_size)
    if classifier_name:
        network.set_submodule(classifier_name, nn.Identity())
    return Backbone(spec, network, trial_pass(spec, network, image_size).shape[1], classifier_name)


def require_finite(spec: BackboneSpec, network: nn.Module) -> None:
    """Refuse NaN or infinite weights. A buffer such as an attention mask may hold infinities."""
    broken = []
    for key, tensor in state_of(network).items():
        is_learnt = isinstance(tensor, nn.Parameter) or "running_" in key
        if tensor.isnan().any() or (is_learnt and tensor.isinf().any()):
            broken.append(key)
    require(
        not broken,
        f"the weights of {spec.name!r} are damaged, with NaN or infinite values in {listing(broken, 3)}.",
    )


def trial_pass(spec: BackboneSpec, network: nn.Module, size: int | Shape) -> Tensor:
    """The features of two blank images. The network is left as it was."""
    weight = next(network.parameters(), None)
    height, width = (size, size) if isinstance(size, int) else size
    if weight is None:
        raise PacklightError(f"backbone {spec.name!r} has no weights beside its classifier.")
    try:
        with evaluating(network):
            return Pool()(network(weight.new_zeros(2, 3, height, width)))
    except Exception as error:
        raise PacklightError(
            f"backbone {spec.name!r} cannot take RGB images of {height} x {width} pixels; "
            f"try another data.image_size. It raised {_reason(error)}"
        ) from error


def unused_parameters(network: nn.Module, image_size: int) -> list[nn.Parameter]:
    """The parameters that the features do not depend on, such as those of auxiliary classifiers."""
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    with evaluating(network), torch.enable_grad():
        features = Pool()(network(next(network.parameters()).new_zeros(2, 3, image_size, image_size)))
        if not features.requires_grad:
            return parameters
        gradients = torch.autograd.grad(features.sum(), parameters, allow_unused=True)
    return [parameter for parameter, gradient in zip(parameters, gradients, strict=True) if gradient is None]


def _construct(spec: BackboneSpec, pretrained: bool, timm_args: dict[str, Any]) -> Any:
    if spec.module is not None:
        return copy.deepcopy(spec.module).cpu()  # The user's own stays as it is.
    if builtin := builtin_factory(spec.name):
        return builtin(**spec.args)
    if spec.family == "timm":
        import timm

        source = spec.published.to_dict() if pretrained and spec.published else None
        return timm.create_model(spec.name, pretrained, pretrained_cfg=source, **{**spec.args, **timm_args})
    if spec.family == "torchvision":
        return build_classifier(spec.name, spec.args, pretrained)
    factory = pkgutil.resolve_name(spec.name)
    if not pretrained:
        return factory(**spec.args)
    require("pretrained" in inspect.signature(factory).parameters, "it takes no `pretrained` argument.")
    return factory(pretrained=True, **spec.args)


def last_linear(spec: BackboneSpec, network: nn.Module, image_size: int) -> str | None:
    """The name of the linear layer that gives the logits, before a softmax if there is one."""
    outputs: list[tuple[str, Tensor]] = []
    hooks = [
        layer.register_forward_hook(lambda _, __, output, name=name: outputs.append((name, output.clone())))
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear)
    ]
    result = trial_pass(spec, network, image_size)
    for hook in hooks:
        hook.remove()
    if not outputs:
        return None
    name, logits = outputs[-1]
    require(
        not any(torch.equal(result, squashed) for squashed in (logits.softmax(-1), logits.log_softmax(-1))),
        f"backbone {spec.name!r} ends in a softmax: let it return logits or features.",
    )
    return name if torch.equal(result, logits) else None


def _published_config(spec: BackboneSpec) -> Any:
    """timm's account of the weights, which its modules carry with them."""
    carried = getattr(spec.module, "pretrained_cfg", None)
    if not (carried or spec.family == "timm"):
        return None
    from timm.models import PretrainedCfg, get_pretrained_cfg

    if carried:
        return SimpleNamespace(**{**vars(PretrainedCfg()), **carried})
    try:
        return spec.published or get_pretrained_cfg(spec.name) or PretrainedCfg()
    except RuntimeError as error:
        raise PacklightError(f"unknown backbone {spec.name!r}: {error}") from None


def _reason(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line if isinstance(error, PacklightError) else f"{type(error).__name__}: {first_line}"

"""One task as an ordinary dense network, in a file that needs no packlight."""

import json
import logging
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor, nn

from packlight.errors import PacklightError, require
from packlight.files import write_atomically
from packlight.inference.quantising import Quantised, quantised, sample_images
from packlight.inference.standalone import Standalone
from packlight.inference.task_networks import TaskNetworks
from packlight.networks.backbones import STAGES, WITHOUT_BATCHNORM, BackboneSpec, build_network
from packlight.networks.classifier import Pool
from packlight.networks.state import State, snapshot
from packlight.pack.format import is_pack
from packlight.seeds import generator, seeded


def export_task(pack: TaskNetworks, task: str, path: Path) -> None:
    """Write a task as `.safetensors` or `.onnx`, with its class names and preprocessing as metadata."""
    writers = {".safetensors": _safetensors, ".onnx": _onnx}
    require(path.suffix.lower() in writers, f"cannot export to {path.name}: end it in .safetensors or .onnx.")
    _spare_packs(path)
    write_atomically(
        path, writers[path.suffix.lower()](pack, task, _metadata(pack, task)), pack.contents.mode
    )


def export_int8(pack: TaskNetworks, task: str, path: Path, images: Sequence[str]) -> Quantised:
    """Write a task as a quantised `.onnx`, calibrated and checked on these image files.

    If it does not answer as the float network does, raise `PacklightError` and leave `path` as it is.
    """
    require(path.suffix.lower() == ".onnx", f"--int8 writes ONNX, so end {path.name} in .onnx.")
    require(
        pack.task(task).as_target().competes,
        f"--int8 checks its result by the class that wins, and {task!r} has no rival classes.",
    )
    _spare_packs(path)
    sample = sample_images(images, pack.preprocess(task))
    small = quantised(_onnx(pack, task, _metadata(pack, task)), sample)
    write_atomically(path, small.model, pack.contents.mode)
    return small


def export_standalone(pack: TaskNetworks, task: str, path: Path) -> None:
    """Write a task as an `.onnx` file that takes an image of any size, and answers as `predict` does."""
    require(path.suffix.lower() == ".onnx", f"--standalone writes ONNX, so end {path.name} in .onnx.")
    _spare_packs(path)
    whole, image = Standalone(pack, task), torch.zeros(37, 41, 3, dtype=torch.uint8)
    metadata = {key: text for key, text in _metadata(pack, task).items() if key != "preprocess"}
    graph = _graph(whole, ("image", image, {0: "height", 1: "width"}), whole.outputs, metadata)
    write_atomically(path, graph, pack.contents.mode)


def _spare_packs(path: Path) -> None:
    require(not is_pack(path), f"{path} is a pack, and the export would overwrite it. Choose another name.")


def _metadata(pack: TaskNetworks, task: str) -> dict[str, str]:
    described = pack.task(task).as_target().described()
    return {
        "task": task,
        "classes": json.dumps(pack.classes(task)),
        "preprocess": json.dumps(pack.preprocess(task).to_dict()),
        "seal": pack.task(task).seal,
        **{key: own if isinstance(own, str) else json.dumps(own) for key, own in described.items()},
    }


def _safetensors(pack: TaskNetworks, task: str, metadata: dict[str, str]) -> bytes:
    spec, network = pack.contents.spec, pack.network(task)
    require(
        pack.task(task).as_target().learns, f"{task!r} is more than a network's weights. Export to .onnx."
    )
    require(
        not spec.args.get(WITHOUT_BATCHNORM),
        f"this network is {spec.name!r} without its BatchNorm, so it loads into none. Export to .onnx.",
    )
    state = network.get_submodule("backbone").state_dict()
    # A user's network may not take a number of classes, so the user replaces one layer.
    if spec.family in ("factory", "module"):
        name = pack.empty_backbone(task).classifier_name or "head"
        state |= {f"{name}.{key}": tensor for key, tensor in pack.task(task).head.items()}
        metadata |= {"classifier": name}
    elif spec.stages:  # The makers' network has no place for this head.
        state |= {f"stages_head.{key}": tensor for key, tensor in pack.task(task).head.items()}
        metadata |= {STAGES: json.dumps(spec.stages)}
        spec = BackboneSpec(
            spec.name, {k: v for k, v in spec.args.items() if k != STAGES} | {"num_classes": 0}
        )
    else:
        spec = BackboneSpec(spec.name, {**spec.args, "num_classes": len(pack.classes(task))})
        state = _in_original(spec, state, network, _example(pack, task))
    metadata |= {"format": "pt", "architecture": spec.name, "arguments": json.dumps(spec.args)}
    return save(snapshot(state), metadata)


@torch.no_grad()
def _in_original(spec: BackboneSpec, backbone: State, network: nn.Module, example: Tensor) -> State:
    """The state dict of the makers' own network with the head as its classifier, checked on `example`."""
    head = network.get_submodule("head").state_dict()
    with seeded("export"):
        original = build_network(spec).to(head["weight"].dtype).eval()
    for key, tensor in original.state_dict().items():
        # What the backbone lacks is the classifier: a linear layer, a 1x1 convolution, or an averaged two.
        source = backbone.get(key, head.get(key.rpartition(".")[2]))
        if source is not None and source.numel() == tensor.numel():
            tensor.copy_(source.view(tensor.shape))
    ours, theirs = network(example), Pool()(original(network.get_submodule("standardise")(example)))
    require(
        (ours - theirs).float().norm() <= max(1e-4, 8 * torch.finfo(ours.dtype).eps) * ours.float().norm(),
        f"the classifier of {spec.name!r} is more than the linear layer of a head. Export to .onnx.",
    )
    return original.state_dict()


def _onnx(pack: TaskNetworks, task: str, metadata: dict[str, str]) -> bytes:
    given = "images", _example(pack, task), {0: "batch"}
    return _graph(pack.network(task).float(), given, ["logits"], metadata)


def _graph(
    network: nn.Module,
    given: tuple[str, Tensor, dict[int, str]],
    outputs: list[str],
    metadata: dict[str, str],
) -> bytes:
    """`given` is the input's name, an example of it, and the names of the axes that may have any length."""
    require(find_spec("onnxscript"), "exporting to ONNX needs the onnx extra: pip install onnx onnxscript")
    name, example, free = given
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # The exporter's notes on its own internals.
            program = torch.onnx.export(
                network,
                (example,),
                input_names=[name],
                output_names=outputs,
                dynamic_shapes=(free,),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise PacklightError(f"torch cannot export this backbone to ONNX: {cause}") from error
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    program.model.metadata_props.update(metadata)
    return program.model_proto.SerializeToString()


def _example(pack: TaskNetworks, task: str) -> Tensor:
    return torch.rand(2, 3, *pack.preprocess(task).input_shape, generator=generator("export"))

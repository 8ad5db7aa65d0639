"""An exported task in 8-bit integers, through onnxruntime's static quantisation."""

import logging
import math
import tempfile
from bisect import bisect_left
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from packlight.errors import require
from packlight.images.augment import as_batch
from packlight.images.decoding import scaled_pixels
from packlight.networks.classifier import Preprocess
from packlight.seeds import generator

MOST_IMAGES, LEAST_IMAGES = 512, 8
_OPERATORS = ["Conv", "MatMul", "Gemm"]
_BATCH = 8
_RANKING_IMAGES = 32
_LEAST_SPREAD = 0.1  # Of logits. A small share of this changes no score by as much as a point.
_ADVICE = "Nothing was written. Give more images, of every class, or export without --int8."


class Likeness(NamedTuple):
    """How near a quantised network is to the float one, on some images."""

    agreement: float  # The share of the images that get the same label.
    error: float  # Of the logits, as a share of how much they differ between the images.

    def reaches(self, bound: "Likeness") -> bool:
        return self.agreement >= bound.agreement and self.error <= bound.error


# Layers are chosen for the stricter bound, so that the other one still holds on images that chose nothing.
_AIM, _REQUIRED = Likeness(0.98, 0.05), Likeness(0.95, 0.1)


class Quantised(NamedTuple):
    """A quantised ONNX file that has passed its check."""

    model: bytes
    share: float  # Of the float file's size.
    agreement: float  # The share of the checked images that get the float network's label.
    checked: int
    float_layers: int
    layers: int


def sample_images(paths: Sequence[str], preprocess: Preprocess) -> np.ndarray:
    """Up to `MOST_IMAGES` different ones in a fixed random order, as the network takes them."""
    require(find_spec("onnxruntime"), "--int8 needs the onnx extra: pip install onnx onnxscript onnxruntime")
    different: dict[bytes, np.ndarray] = {}  # A copy of a calibration image would check nothing.
    for number in torch.randperm(len(paths), generator=generator("int8")).tolist():
        pixels = scaled_pixels(paths[number], preprocess)
        different[pixels.tobytes()] = pixels
        if len(different) == MOST_IMAGES:
            break
    require(
        len(different) >= LEAST_IMAGES,
        f"--int8 needs {LEAST_IMAGES} images or more, and found {len(different)} that differ.",
    )
    return as_batch(list(different.values()), preprocess).numpy()


def quantised(model: bytes, images: np.ndarray) -> Quantised:
    """Quantise as many layers as the network can bear, or raise `PacklightError`.

    Half of the images set the activations' ranges and choose the layers. The other half check the result.
    """
    choosing, checking = np.array_split(images, 2)
    with tempfile.TemporaryDirectory() as scratch:
        quantiser = _Quantiser(model, choosing, Path(scratch))
        layers = quantiser.bearable_layers()
        require(layers, f"every layer of this network is too sensitive for int8 on these images. {_ADVICE}")
        small = quantiser.in_integers(layers)
    found = _likeness(_logits(small, checking), _logits(model, checking))
    require(
        found.reaches(_REQUIRED),
        f"the int8 network gives the float network's label for {found.agreement:.1%} of {len(checking)} "
        f"images ({_REQUIRED.agreement:.0%} is needed), and its logits are off by {found.error:.1%} "
        f"({_REQUIRED.error:.0%} is allowed). {_ADVICE}",
    )
    total = len(quantiser.weights)
    return Quantised(
        small, len(small) / len(model), found.agreement, len(checking), total - len(layers), total
    )


class _Quantiser:
    """Quantises any set of a network's layers, with the ranges that they have on these images."""

    def __init__(self, model: bytes, images: np.ndarray, scratch: Path) -> None:
        import onnx

        graph = onnx.load_from_string(model).graph
        sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
        self.weights = {n.name: sizes.get(n.input[1], 1) for n in graph.node if n.op_type in _OPERATORS}
        self._images, self._expected, self._scratch = images, _logits(model, images), scratch
        shows_every_class = len(np.unique(self._expected.argmax(1))) == self._expected.shape[1]
        self._calibration = _batches(images) + ([] if shows_every_class else _altered(images[:_BATCH]))
        (scratch / "float.onnx").write_bytes(model)

    def bearable_layers(self) -> list[str]:
        """Return all layers if they reach the aim, and else the least sensitive ones that do."""
        if self._likeness(list(self.weights)).reaches(_AIM):
            return list(self.weights)
        harm = {  # Squared errors add up, and a layer saves as much as it has weights.
            layer: self._likeness([layer], _RANKING_IMAGES).error ** 2 / weights
            for layer, weights in tqdm(self.weights.items(), "Ranking layers", leave=False, disable=None)
        }
        order = sorted(harm, key=harm.__getitem__, reverse=True)
        kept = bisect_left(range(len(order)), True, 1, key=lambda n: self._likeness(order[n:]).reaches(_AIM))
        return order[kept:]

    def _likeness(self, layers: list[str], count: int | None = None) -> Likeness:
        return _likeness(_logits(self.in_integers(layers), self._images[:count]), self._expected[:count])

    def in_integers(self, layers: list[str]) -> bytes:
        """Return the ONNX file in which these layers are quantised."""
        from onnxruntime import quantization

        batches = ({"images": batch} for batch in self._calibration)

        class Reader(quantization.CalibrationDataReader):
            def get_next(self) -> Any:
                return next(batches, None)

        logging.disable(logging.WARNING)  # Its advice goes to the root logger, and is about its own API.
        try:
            quantization.quantize_static(
                self._scratch / "float.onnx",
                self._scratch / "int8.onnx",
                Reader(),
                op_types_to_quantize=_OPERATORS,
                nodes_to_quantize=layers,
                per_channel=True,
                reduce_range=True,  # With all 8 bits of a weight, sums saturate on x86 CPUs without VNNI.
                activation_type=quantization.QuantType.QUInt8,
                calibration_cache_path=self._scratch / "ranges.json",
            )
        finally:
            logging.disable(logging.NOTSET)
        return (self._scratch / "int8.onnx").read_bytes()


def _altered(images: np.ndarray) -> list[np.ndarray]:
    """Return batches with other colours, contrast, direction and texture.

    They stand in for classes that the images lack, whose activations would otherwise be cut off.
    """
    stretched = (images - images.min()) / max(np.ptp(images), 1e-6)
    noise = torch.rand(images.shape, generator=generator("int8", "noise")).numpy()
    recoloured = [np.roll(images, shift, axis=1) for shift in (1, 2)]
    return [*recoloured, 1 - images, stretched, images.swapaxes(2, 3).copy(), (images + noise) / 2]


def _likeness(found: np.ndarray, expected: np.ndarray) -> Likeness:
    """The error shows a ruined network even where the images are too few or too alike for labels to."""
    agreement = np.mean(found.argmax(1) == expected.argmax(1))
    error, spread = (
        math.sqrt(logits.var(1).mean())  # A shift of all of an image's logits changes no score.
        for logits in (found - expected, expected - expected.mean(0))
    )
    return Likeness(float(agreement), error / max(spread, _LEAST_SPREAD))


def _logits(model: bytes, images: np.ndarray) -> np.ndarray:
    from onnxruntime import InferenceSession, SessionOptions

    options = SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return np.concatenate([session.run(None, {"images": batch})[0] for batch in _batches(images)])


def _batches(images: np.ndarray) -> list[np.ndarray]:
    return [images[start : start + _BATCH] for start in range(0, len(images), _BATCH)]

"""An exported task in 8-bit integers, through onnxruntime's static quantisation."""

import logging
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from packlight.errors import require
from packlight.images.augment import as_batch
from packlight.images.decoding import square_pixels
from packlight.networks.classifier import Preprocess
from packlight.seeds import generator

MOST_IMAGES, LEAST_IMAGES = 512, 8
POOR_AGREEMENT = 0.95
_BATCH = 8


class Quantised(NamedTuple):
    model: bytes
    share: float  # Of the float file's size.
    agreement: float  # The share of the checked images that get the float network's label.
    checked: int


def sample_images(paths: Sequence[str], preprocess: Preprocess) -> np.ndarray:
    """Up to `MOST_IMAGES` of them in a fixed random order, as the network takes them."""
    require(find_spec("onnxruntime"), "--int8 needs the onnx extra: pip install onnx onnxscript onnxruntime")
    require(
        len(paths) >= LEAST_IMAGES, f"--int8 needs {LEAST_IMAGES} images or more, and found {len(paths)}."
    )
    chosen = torch.randperm(len(paths), generator=generator("int8"))[:MOST_IMAGES].tolist()
    return as_input([paths[number] for number in chosen], preprocess)


def as_input(paths: Sequence[str], preprocess: Preprocess) -> np.ndarray:
    return as_batch([square_pixels(path, preprocess) for path in paths], preprocess.size).numpy()


def quantised(model: bytes, images: np.ndarray) -> Quantised:
    """Half of the images set the activations' ranges. The result is checked on the other half."""
    calibrating, checking = np.array_split(images, 2)
    small = _in_integers(model, calibrating)
    agreed = _labels(small, checking) == _labels(model, checking)
    return Quantised(small, len(small) / len(model), float(agreed.mean()), len(checking))


def _in_integers(model: bytes, images: np.ndarray) -> bytes:
    from onnxruntime import quantization

    batches = ({"images": batch} for batch in _batches(images))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(batches, None)

    logging.disable(logging.WARNING)  # Its advice goes to the root logger, and is about its own API.
    try:
        with tempfile.TemporaryDirectory() as scratch:
            source, target = Path(scratch, "float.onnx"), Path(scratch, "int8.onnx")
            source.write_bytes(model)
            quantization.quantize_static(
                source,
                target,
                Reader(),
                op_types_to_quantize=["Conv", "MatMul", "Gemm"],
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
            )
            return target.read_bytes()
    finally:
        logging.disable(logging.NOTSET)


def _labels(model: bytes, images: np.ndarray) -> np.ndarray:
    from onnxruntime import InferenceSession

    session = InferenceSession(model, providers=["CPUExecutionProvider"])
    return np.concatenate([session.run(None, {"images": batch})[0].argmax(1) for batch in _batches(images)])


def _batches(images: np.ndarray) -> list[np.ndarray]:
    return [images[start : start + _BATCH] for start in range(0, len(images), _BATCH)]

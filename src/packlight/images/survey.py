"""What a new task's images decide about how they are decoded."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from packlight.errors import PacklightError, listing, require
from packlight.images.arrays import Held
from packlight.images.decoding import Item, UnreadableImageError, opened, scaled_pixels
from packlight.networks.classifier import Preprocess

_SAMPLED = 500  # The headers of each split that are read to see whether a task has 16-bit images.


def preprocess_for(task: str, splits: Mapping[str, np.ndarray], usual: Preprocess) -> Preprocess:
    """Return `usual` with the decoding for a new task, given each split's `Samples.items`.

    It refuses a task whose training images are all blank. Unreadable files are left for the stores to name.
    """
    files = [items for items in splits.values() if items.dtype == object and len(items)]
    sampled = (item for items in files for item in items[:: math.ceil(len(items) / _SAMPLED)])
    bits = _shared_bits(task, np.concatenate(files)) if any(map(_is_deep, sampled)) else None
    preprocess = replace(usual, follow_metadata=True, bits=bits)
    _refuse_blank(task, splits.get("train", np.empty(0)), preprocess)
    return preprocess


def _is_deep(item: Item) -> bool:
    with suppress(UnreadableImageError), opened(item) as (_, deep):
        return deep is not None
    return False


def _undeclared_bits(item: Item) -> int:
    """Return the depth that an image's values show, or 0 if it has 8 bits or declares its depth."""
    with suppress(UnreadableImageError), opened(item) as (_, deep):
        return deep.apparent_bits if deep and not deep.declared_bits else 0
    return 0


def _shared_bits(task: str, items: np.ndarray) -> int | None:
    threads = 1 if any(isinstance(item, Held) for item in items) else torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:
        depths = np.fromiter(pool.map(_undeclared_bits, items), int)
    if not depths.any():
        return None
    most = int(np.quantile(depths[depths > 0], 0.95, method="higher"))
    require(
        depths.max() < most + 4,
        f"task {task!r}: nearly all of its 16-bit images use at most {most} bits, and would be nearly black "
        f"beside {listing(items[depths >= most + 4], 3)}, with {depths.max()}. Remove those, or save all "
        "images with 8 bits.",
    )
    return int(depths.max())


def _refuse_blank(task: str, items: np.ndarray, preprocess: Preprocess) -> None:
    """It stops at the first image that shows anything, which is nearly always the first one."""
    darkest, brightest, last = np.full(3, 255), np.zeros(3, int), None
    for item in items:
        with suppress(UnreadableImageError):
            pixels, last = scaled_pixels(item, preprocess), item
            darkest = np.minimum(darkest, pixels.min((0, 1)))
            brightest = np.maximum(brightest, pixels.max((0, 1)))
        if (brightest - darkest).max() > 1:
            return
    if last is None:
        return
    with opened(last) as (image, _):
        if image.has_transparency_data and brightest.min() == 255:
            cause = "They are transparent or white, and transparency is laid over white. Add a background."
        elif brightest.max() <= 1:
            cause = "They are black: no value is above 1 of 255. Save them with values from 0 to 255."
        else:
            cause = f"All that the task sees of them is the colour {tuple(brightest.tolist())}."
    example = "" if isinstance(last, np.ndarray) else f", such as {last}"
    raise PacklightError(f"task {task!r}: all of its training images are blank{example}. {cause}")

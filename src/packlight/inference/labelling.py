"""From image files to labels, with a task's own preprocessing."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from packlight.images.augment import centre_crop
from packlight.images.decoding import UnreadableImageError, square_pixels
from packlight.inference.pack import Pack
from packlight.networks.classifier import as_floats


class Labeller:
    """One task of a pack, on one device."""

    def __init__(self, pack: Pack, task: str, device: torch.device, top_k: int) -> None:
        self._network, self._device = pack.network(task).to(device), device
        self._classes, self._preprocess = pack.classes(task), pack.preprocess(task)
        self._top_k = min(top_k, len(self._classes))

    def run(self, paths: Sequence[str], batch_size: int) -> Iterator[dict[str, Any] | UnreadableImageError]:
        """For each path in order, its result or the reason why there is none."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for start in range(0, len(paths), batch_size):
                batch = paths[start : start + batch_size]
                images = list(pool.map(self._read, batch))
                ranked = self._rank([image for image in images if isinstance(image, np.ndarray)])
                for path, image in zip(batch, images, strict=True):
                    if isinstance(image, UnreadableImageError):
                        yield image
                    else:
                        top = next(ranked)
                        yield {"path": path, **top[0], "top_k": top}

    def _read(self, path: str) -> np.ndarray | UnreadableImageError:
        try:
            return square_pixels(path, self._preprocess)
        except UnreadableImageError as error:
            return error

    def _rank(self, images: list[np.ndarray]) -> Iterator[list[dict[str, Any]]]:
        pixels = centre_crop(torch.from_numpy(np.stack(images)), self._preprocess.size)
        with torch.inference_mode():
            logits = self._network(as_floats(pixels.to(self._device))).float()
        # By logit, because small scores round to equal ones. A tie goes to the first class, as in training.
        top = logits.argsort(dim=1, descending=True, stable=True)[:, : self._top_k]
        for scores, indices in zip(logits.softmax(1).gather(1, top).tolist(), top.tolist(), strict=True):
            yield [{"label": self._classes[i], "score": s} for i, s in zip(indices, scores, strict=True)]

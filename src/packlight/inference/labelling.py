"""Labels any number of image files, batch by batch, and goes on past those that cannot be read."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from packlight.images.decoding import Item, UnreadableImageError
from packlight.inference.answers import Asking, Views
from packlight.inference.task_networks import Device, TaskNetworks


class Labeller:
    """One task of a pack, or with None whichever each image belongs to, on one device."""

    def __init__(self, pack: TaskNetworks, task: str | None, device: Device, asking: Asking) -> None:
        asking.check_classes(pack.contents.tasks if task is None else [pack.task(task)])
        self.pack = pack = pack if task is None else pack.for_task(task)
        self._answerer, self._asking = pack.predictor(device).answerer, asking
        self.task = self._answerer.settled(task)

    def run(self, paths: Sequence[Item], batch_size: int) -> Iterator[dict[str, Any] | UnreadableImageError]:
        """For each path in order, its result or the reason why there is none."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for start in range(0, len(paths), batch_size):
                batch = paths[start : start + batch_size]
                images = list(pool.map(self._read, batch))
                read = [image for image in images if not isinstance(image, UnreadableImageError)]
                lines = iter(self._answerer.answers(read, [self.task] * len(read), self._asking))
                for path, image in zip(batch, images, strict=True):
                    yield image if isinstance(image, UnreadableImageError) else {"path": path, **next(lines)}

    def _read(self, path: Item) -> Views | UnreadableImageError:
        try:
            return self._answerer.views(path, self.task)
        except UnreadableImageError as error:
            return error

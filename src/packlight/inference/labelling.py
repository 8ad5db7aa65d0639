"""Labels any number of image files, batch by batch, and goes on past those that cannot be read."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from packlight.files import write_atomically
from packlight.images.decoding import Item, UnreadableImageError
from packlight.images.pictures import encoded, picture
from packlight.inference.answers import Asking, Views
from packlight.inference.picking import picks
from packlight.inference.task_networks import Device, TaskNetworks
from packlight.seeds import derive_seed

_HEAT_SIDE = 512


class Labeller:
    """Some tasks of a pack, or without any whichever each image belongs to, on one device."""

    def __init__(self, pack: TaskNetworks, tasks: Sequence[str], device: Device, asking: Asking) -> None:
        tasks = [pack.task(task).name for task in tasks]
        asking.check_classes(map(pack.task, tasks) if tasks else pack.contents.tasks)
        self.pack = pack = pack.for_tasks(*tasks) if tasks else pack
        self.predictor = pack.predictor(device)
        self._answerer, self._asking = self.predictor.answerer, asking
        self.asked: Sequence[str | None] = [*dict.fromkeys(tasks)] or [self._answerer.settled(None)]
        self.task, self.targets = self.asked[0], self._answerer.targets

    def run(self, paths: Sequence[Item], batch_size: int) -> Iterator[dict[str, Any] | UnreadableImageError]:
        """For each path in order, a result for each task, or the reason why there are none."""
        step = max(batch_size // len(self.asked), 1)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for start in range(0, len(paths), step):
                batch = paths[start : start + step]
                images = list(pool.map(self._read, batch))
                read = [image for image in images if not isinstance(image, UnreadableImageError)]
                rows = [image for image in read for _ in self.asked]
                lines = iter(self._answerer.answers(rows, [*self.asked] * len(read), self._asking))
                for path, image in zip(batch, images, strict=True):
                    if isinstance(image, UnreadableImageError):
                        yield image
                    else:
                        yield from ({"path": path, **next(lines)} for _ in self.asked)

    def picked(self, lines: Sequence[dict[str, Any]], count: int) -> list[dict[str, Any]]:
        """Those of one task's results whose images are most worth labelling. `top_k` must be 2 or more."""
        margins = [self.targets[line["task"]].margin(line) for line in lines]
        rows = picks(
            margins, lambda own: self.predictor.embed([lines[n]["path"] for n in own], self.task), count
        )
        return [lines[row] for row in rows]

    def with_heat_map(self, line: dict[str, Any], folder: Path) -> dict[str, Any]:
        """Write a result's image under its heat map, and add that file's path."""
        path, task = line["path"], line["task"]
        image = picture(path, _HEAT_SIDE, self.pack.preprocess(task))
        if (factor := _HEAT_SIDE // 2 // max(image.size)) > 1:
            image = image.resize((image.width * factor, image.height * factor))
        heat = self.predictor.heat_overlay(path, task, self.targets[task].subject(line), image.size)
        image.paste(heat, mask=heat)
        # Images in different folders may have one name, and an image has a map for each task.
        mark = derive_seed(str(Path(path).absolute()), task) % 16**8
        file = folder / f"{Path(path).stem[:50]}-{mark:08x}.png"
        write_atomically(file, encoded(image, "png"))
        return {**line, "heat_map": str(file)}

    def _read(self, path: Item) -> Views | UnreadableImageError:
        try:
            return self._answerer.views(path, *self.asked)
        except UnreadableImageError as error:
            return error

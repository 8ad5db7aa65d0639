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
    """One task of a pack, or with None whichever each image belongs to, on one device."""

    def __init__(self, pack: TaskNetworks, task: str | None, device: Device, asking: Asking) -> None:
        asking.check_classes(pack.contents.tasks if task is None else [pack.task(task)])
        self.pack = pack = pack if task is None else pack.for_task(task)
        self.predictor = pack.predictor(device)
        self._answerer, self._asking = self.predictor.answerer, asking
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

    def picked(self, lines: Sequence[dict[str, Any]], count: int) -> list[dict[str, Any]]:
        """Those of one task's results whose images are most worth labelling. Each must list two labels."""
        margins = [line["top_k"][0]["score"] - line["top_k"][1]["score"] for line in lines]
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
        heat = self.predictor.heat_overlay(path, task, line["label"], image.size)
        image.paste(heat, mask=heat)
        # Images in different folders may have one name.
        file = folder / f"{Path(path).stem[:50]}-{derive_seed(str(Path(path).absolute())) % 16**8:08x}.png"
        write_atomically(file, encoded(image, "png"))
        return {**line, "heat_map": str(file)}

    def _read(self, path: Item) -> Views | UnreadableImageError:
        try:
            return self._answerer.views(path, self.task)
        except UnreadableImageError as error:
            return error

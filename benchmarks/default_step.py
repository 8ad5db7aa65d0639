"""The time of a default step over that of peft's LoRA, on the same base, input and batch. They take turns."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from domain_peers import with_peft
from lightning.pytorch import Callback
from PIL import Image

import packlight
from packlight.networks.classifier import as_floats
from packlight.runs.hardware import keep_freed_memory

_WARM_UP = 3


class Turns(Callback):
    """After each step of a fit, peft takes one on the same batch."""

    def __init__(self, classes: int) -> None:
        self.ratios: list[float] = []
        self._network = with_peft(classes)
        self._optimizer = torch.optim.AdamW(one for one in self._network.parameters() if one.requires_grad)

    def on_train_batch_start(self, *_: Any) -> None:
        self._start = time.perf_counter()

    def on_train_batch_end(self, _trainer: Any, _module: Any, _outputs: Any, batch: Any, _index: int) -> None:
        middle = time.perf_counter()
        self._optimizer.zero_grad()
        F.cross_entropy(self._network(as_floats(batch.pixels)), batch.labels).backward()
        self._optimizer.step()
        self.ratios.append((middle - self._start) / (time.perf_counter() - middle))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=25)
    keep_freed_memory()
    turns = Turns(2)
    with tempfile.TemporaryDirectory() as folder:
        settings = {"steps": parser.parse_args().steps, "statistics": False, "precision": "32-true"}
        for number in range(20):
            (path := Path(folder, f"images/{number % 2}/{number}.png")).parent.mkdir(
                parents=True, exist_ok=True
            )
            Image.effect_noise((112, 112), 50).save(path)
        packlight.fit(Path(folder, "images"), Path(folder, "run"), callbacks=[turns], **settings)
    low, middle, high = statistics.quantiles(turns.ratios[_WARM_UP:])
    print(f"A default step / peft's: {middle:.2f} ({low:.2f} to {high:.2f})")

"""Maps of what a student has learnt of its teacher, for a notebook."""

from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer

from packlight.data.datamodule import data_of

_IMAGES = 32  # The teacher's channels are standardised over a batch.


class LikelihoodMaps(Callback):
    """Keeps a `VIDStudent`'s log q(t | s) over one training `image`, by epoch and layer."""

    def __init__(self) -> None:
        self.image, self.maps = np.zeros(0), dict[int, dict[str, np.ndarray]]()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        data, task = data_of(trainer), pl_module.phase.task
        rows = torch.linspace(0, len(data.tasks[task].stores["train"]) - 1, _IMAGES).long()
        images = torch.cat([*data.images_at(task, "train", rows, pl_module.device)])
        found = pl_module.log_likelihoods(images)
        self.image = images[0].permute(1, 2, 0).cpu().numpy()
        self.maps[trainer.current_epoch + 1] = {layer: own[0].cpu().numpy() for layer, own in found.items()}

"""All of `predict` for one task as one module, from an image's pixels to its scores."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packlight.images.resampling import require_kernel, resampled
from packlight.inference.reference import Reference
from packlight.inference.routing import KNOWN_RATE, statistics_of, yardstick
from packlight.inference.task_networks import TaskNetworks
from packlight.networks.classifier import Pool
from packlight.networks.stages import own_features
from packlight.networks.state import assign
from packlight.pack.records import FAMILIAR


class Standalone(nn.Module):
    """Takes uint8 H x W x 3. Gives the scores and, if the task has statistics, the distance."""

    def __init__(self, pack: TaskNetworks, task: str) -> None:
        super().__init__()
        self.network, self._way = pack.network(task).float(), pack.preprocess(task)
        require_kernel(self._way)
        self._scores = pack.task(task).as_target().scores
        record = pack.task(task).loaded()
        statistics, self._reference = statistics_of(record), None
        self.outputs = ["scores", "distance"] if statistics else ["scores"]
        self._temperature = float(statistics.temperature) if statistics else 1.0
        self._yardstick = yardstick(record, KNOWN_RATE) if statistics else None
        if statistics and not record.holds(FAMILIAR):
            self.base = pack.empty_backbone(task).network
            assign(self.base, pack.contents.reference())
            example = torch.zeros(1, 3, *self._way.square.input_shape)
            self._reference = Reference(self.base.float().eval(), self._last, example)
        self.eval()

    def _last(self, images: Tensor) -> Tensor:
        return own_features(self.base, Pool()(self.base(images)))

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        (standardise, backbone, pool, head), own = self.network.children(), resampled(image, self._way)
        features = pool(backbone(standardise(own)))
        scores = self._scores(head(features)[0] / self._temperature)
        if self._reference:
            features = self._reference(
                standardise(resampled(image, self._way.square) if self._way.shape else own)
            )
        return (scores, self._yardstick(F.normalize(features))[0]) if self._yardstick else (scores,)

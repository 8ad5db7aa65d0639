"""All of `predict` for one task as one module, from an image's pixels to its scores."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packlight.images.resampling import require_kernel, resampled
from packlight.inference.reference import Reference
from packlight.inference.routing import KNOWN_RATE, statistics_of, unit_distance
from packlight.inference.task_networks import TaskNetworks
from packlight.networks.classifier import Pool
from packlight.networks.stages import own_features
from packlight.networks.state import assign


class Standalone(nn.Module):
    """Takes uint8 H x W x 3. Gives the scores and, if the task has statistics, the distance."""

    def __init__(self, pack: TaskNetworks, task: str) -> None:
        super().__init__()
        self.network, self._way = pack.network(task).float(), pack.preprocess(task)
        require_kernel(self._way)
        self._scores = pack.task(task).as_target().scores
        statistics = statistics_of(pack.task(task).loaded())
        self.outputs = ["scores", "distance"] if statistics else ["scores"]
        self._temperature = float(statistics.temperature) if statistics else 1.0
        if statistics:
            self.base, self.nearest = pack.empty_backbone(task).network, statistics.metric()
            assign(self.base, pack.contents.reference())
            example = torch.zeros(1, 3, *self._way.square.input_shape)
            self._reference = Reference(self.base.float().eval(), self._last, example)
            self._limit = unit_distance(statistics, KNOWN_RATE)
        self.eval()

    def _last(self, images: Tensor) -> Tensor:
        return own_features(self.base, Pool()(self.base(images)))

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        own = resampled(image, self._way)
        scores = self._scores(self.network(own)[0] / self._temperature)
        if len(self.outputs) == 1:
            return (scores,)
        square = resampled(image, self._way.square) if self._way.shape else own
        features = self._reference(self.network.get_submodule("standardise")(square))
        return scores, self.nearest(F.normalize(features))[0] / self._limit

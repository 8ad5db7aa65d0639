"""Tasks without their images, so that a module can be built from a checkpoint alone."""

from typing import Any

from packlight.data.datamodule import TaskData
from packlight.data.tasks import HELD_OUT, Selection, TaskSpec
from packlight.networks.classifier import Preprocess


class DescribedData(TaskData):
    """The tasks, classes and preprocessing that a module's `identity` lists."""

    def __init__(self, identity: dict[str, Any]) -> None:
        inputs = [Preprocess.from_dict(fields) for fields in identity["image size and preprocessing"]]
        specs = [
            TaskSpec(name, classes=classes, resize=way.resize, keep_aspect=way.keep_aspect)
            for name, classes, way in zip(identity["tasks"], identity["classes"], inputs, strict=True)
        ]
        super().__init__(specs, image_size=inputs[0].size)

    def select(self) -> list[Selection]:
        return [Selection(s.name, s, s.classes or [], {}, {"val": HELD_OUT}, True) for s in self.specs]

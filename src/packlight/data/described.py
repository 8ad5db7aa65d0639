"""Tasks without their images, so that a module can be built from a checkpoint alone."""

from typing import Any

from packlight.data.datamodule import TaskData
from packlight.data.tasks import HELD_OUT, Selection, TaskSpec
from packlight.networks.classifier import Preprocess


class DescribedData(TaskData):
    """The tasks, classes and preprocessing that a module's `identity` lists."""

    def __init__(self, identity: dict[str, Any]) -> None:
        inputs = [Preprocess.from_dict(fields) for fields in identity["image size and preprocessing"]]
        named = zip(identity["tasks"], identity["classes"], strict=True)
        super().__init__(
            [TaskSpec(name, classes=classes) for name, classes in named], image_size=inputs[0].size
        )
        self._inputs = dict(zip(identity["tasks"], inputs, strict=True))

    def _prepared(self, images: Selection, usual: Preprocess) -> Preprocess:
        return self._inputs[images.name]

    def select(self) -> list[Selection]:
        return [Selection(s.name, s, s.classes or [], {}, {"val": HELD_OUT}, True) for s in self.specs]

"""The setting `pretrained_task`."""

from dataclasses import dataclass


@dataclass
class PretrainedTask:
    """The pretrained network and its own head, as the first task of a pack.

    Args:
        name: The task's name.
        images: A folder of a few hundred unlabelled images like those it was trained on. Null takes the run's
            own training images, on which the task then keeps more of its answers than on any others.
    """

    name: str = "imagenet"
    images: str | None = None

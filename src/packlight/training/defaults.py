"""What the training settings are where the user leaves them open. docs/measurements.md has the tuning."""

from dataclasses import dataclass, field, replace
from typing import Any

from packlight.distill.mixing import Mix
from packlight.training.schedule import Decay

EDITION = 2  # A checkpoint records it. One that has none goes on with the defaults that it began with.
SGD = "torch.optim.SGD"


@dataclass(frozen=True)
class Defaults:
    """The values here are those of release 0.1."""

    epochs: int = 8
    retrain_epochs: int = 4
    epoch_steps: int = 0  # The least steps of each of those epochs, so that few images still get enough.
    optimizer: str = SGD
    lr: float | None = None  # This and the next two are for that optimiser only. None is its usual rate.
    optimizer_args: dict[str, Any] = field(default_factory=dict)
    variance_rate: float | None = None  # Of VID's variances, over `lr`. None is their number of channels.
    schedule: Decay = "cosine"
    label_smoothing: float = 0.0
    flips_any_image: bool = True
    statistics: bool = False
    published_preprocessing: bool = False
    teacher_at_own_size: bool = False
    same_class_losses: dict[str, float] = field(default_factory=lambda: {"vid": 10.0, "kd": 4.0})
    transfer_losses: dict[str, float] = field(default_factory=lambda: {"vid": 30.0})
    mix: Mix = "none"  # Where the teacher knows the classes.
    narrow_means: bool = False
    tuned: bool = False  # The recipe for a base: low rank, and small batches for few images.
    adam_rates: dict[str, float] = field(default_factory=lambda: {"state": 0.01, "mask": 0.02})


_RELEASED_ON_A_BASE = Defaults(epochs=4, retrain_epochs=0)
_WITHOUT_A_BASE = Defaults(
    epoch_steps=20,
    flips_any_image=False,
    statistics=True,
    published_preprocessing=True,
    teacher_at_own_size=True,
)
_ON_A_BASE = replace(
    _RELEASED_ON_A_BASE,
    epoch_steps=50,
    optimizer="torch.optim.AdamW",
    schedule="one_cycle",
    label_smoothing=0.1,
    flips_any_image=False,
    statistics=True,
    published_preprocessing=True,
    teacher_at_own_size=True,
    tuned=True,
    adam_rates={"state": 0.003, "mask": 0.02, "lowrank": 0.04},
)
_FOR_A_STUDENT = replace(
    _WITHOUT_A_BASE,
    epochs=10,
    epoch_steps=250,
    optimizer="torch.optim.AdamW",
    lr=0.02,
    optimizer_args={"weight_decay": 0.05},
    variance_rate=2.0,
    schedule="one_cycle",
    same_class_losses={"vid": 30.0, "kd": 1.0},
    transfer_losses={"vid": 3.0},
    mix="cutmix",
    narrow_means=True,
)


def defaults_for(base: bool, edition: int | None, is_student: bool = False) -> Defaults:
    """`is_student` is for a network that a teacher trains from scratch."""
    if edition is None:
        return _RELEASED_ON_A_BASE if base else Defaults()
    return _ON_A_BASE if base else _FOR_A_STUDENT if is_student else _WITHOUT_A_BASE

"""What the training settings are where the user leaves them open. docs/measurements.md has the tuning."""

from dataclasses import dataclass, field, replace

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
    schedule: Decay = "cosine"
    label_smoothing: float = 0.0
    flips_any_image: bool = True
    statistics: bool = False
    published_preprocessing: bool = False
    tuned: bool = False  # The recipe for a base: low rank, and small batches for few images.
    adam_rates: dict[str, float] = field(default_factory=lambda: {"state": 0.01, "mask": 0.02})


_RELEASED_ON_A_BASE = Defaults(epochs=4, retrain_epochs=0)
_WITHOUT_A_BASE = Defaults(
    epoch_steps=20, flips_any_image=False, statistics=True, published_preprocessing=True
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
    tuned=True,
    adam_rates={"state": 0.003, "mask": 0.02, "lowrank": 0.04},
)


def defaults_for(base: bool, edition: int | None) -> Defaults:
    if edition is None:
        return _RELEASED_ON_A_BASE if base else Defaults()
    return _ON_A_BASE if base else _WITHOUT_A_BASE

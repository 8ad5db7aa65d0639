"""What a task predicts. Each kind is one file behind `Target`, and is listed here."""

from packlight.errors import listing, require
from packlight.targets.classes import Classes
from packlight.targets.labels import Labels
from packlight.targets.normal import Normal
from packlight.targets.number import Number
from packlight.targets.protocol import Target

TARGETS: dict[str, type[Target]] = {kind.name: kind for kind in (Classes, Labels, Number, Normal)}
USUAL = Classes.name  # Files leave it unsaid.


def target_named(name: str | None) -> type[Target]:
    require(name in (None, *TARGETS), f"there is no target {name!r}. Choose from {listing(TARGETS)}.")
    return TARGETS[name or USUAL]

"""What a task adds to a backbone. Each kind is one file, and one entry here."""

from packlight.adapters.gains import Gains
from packlight.adapters.lowrank import LowRank
from packlight.adapters.mask import Mask
from packlight.adapters.protocol import Adapter

# By the name of their tensors in a pack. A task's adapters apply in this order.
ADAPTERS: dict[str, type[Adapter]] = {kind.part: kind for kind in (Gains, Mask, LowRank)}

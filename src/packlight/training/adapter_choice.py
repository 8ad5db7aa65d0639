"""From `adapter`, `masks` and `rank` to the adapters that a run's tasks train."""

from collections.abc import Collection, Mapping
from typing import Literal, get_args

from torch import Tensor

from packlight.adapters.lowrank import STORED_AS, is_table, takes_factors, values_per_rank
from packlight.errors import listing, require
from packlight.training.arguments import Arguments
from packlight.training.origin import Origin

AdapterName = Literal["auto", "gains", "lowrank", "mask"]

_SHARE = 0.0095  # Of the backbone's bytes, for a task's tensors. With their names, it stays within 1%.
_CLASSES = 20  # The rank leaves room for such a head, so that it is the same whichever tasks share a run.
_RANKS = range(2, 9)


def _check_adapter(given: Arguments) -> None:
    """Refuse settings that contradict each other."""
    adapter, names = given.adapter, get_args(AdapterName)
    require(adapter in names, f"adapter must be one of {listing(names)}, not {adapter!r}.")
    require(
        adapter == "auto" or given.masks in (None, adapter == "mask"),
        f"adapter is {adapter} and masks is {str(given.masks).lower()}, which disagree. Leave masks out.",
    )
    require(
        (adapter, given.norm) != ("gains", "frozen"),
        "adapter: gains trains what norm: frozen holds still. Leave norm out.",
    )
    require(given.rank is None or given.rank >= 1, f"rank must be 1 or more, not {given.rank}.")


def chosen_adapter(given: Arguments, origin: Origin | None, base: bool) -> tuple[str, int | None]:
    """The adapter's name, where gains also stands for none beside them, and the rank if that is decided."""
    _check_adapter(given)
    require(
        base or given.adapter != "lowrank",
        "adapter: lowrank needs a base: set `pretrained: true`, with no settings for pruning.",
    )
    kept = origin.adapters_updated if origin and base else []
    if given.adapter != "auto":
        name = given.adapter
    elif given.masks is not None:  # It is another name for two of the adapters.
        name = "mask" if given.masks else "gains"
    elif not base:
        name = "mask" if origin and origin.masks else "gains"
    else:
        require(
            len(kept) <= 1 or given.rank,
            "the tasks in model.update have different adapters or ranks. Update them in separate runs, or "
            "give model.adapter and model.rank for all of them.",
        )
        name = kept[0][0] if kept and not given.rank else "lowrank"
    if name != "lowrank":
        return name, None
    ranks = {rank for kind, rank in kept if kind == name}
    return name, given.rank or (ranks.pop() if len(ranks) == 1 else None)


def default_rank(
    state: Mapping[str, Tensor], weights: Collection[str], features: int, unadapted: Collection[str] = ()
) -> int:
    """The largest rank with which a task takes at most 1% of the backbone, within the range that was tried.

    `state` has all the backbone's tensors, and `weights` are the keys of those that are prunable.
    """
    adapted = {key: tensor for key, tensor in state.items() if key not in unadapted}
    vectors = (t for key, t in adapted.items() if key not in weights and not is_table(t))
    size = next(iter(state.values())).element_size()
    taken = sum(tensor.nbytes for tensor in vectors) + _CLASSES * (features + 1) * size
    room = _SHARE * sum(tensor.nbytes for tensor in state.values()) - taken
    each = STORED_AS.itemsize * sum(
        values_per_rank(state[key]) for key in weights if key in adapted and takes_factors(state[key])
    )
    return max((rank for rank in _RANKS if rank * each <= room), default=_RANKS[0])

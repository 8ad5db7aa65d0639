"""Recognises the folder that a task was trained from, by a few bytes that say nothing of a training image.

Each of 32 orders of the held-out images gives a hexadecimal digit: a hash of the first two together. Those
two stay first when some images are added or removed. A single image cannot be looked up.
"""

import hashlib
from collections.abc import Mapping
from heapq import nsmallest
from typing import Any

from packlight.data.fingerprint import digests_of
from packlight.data.layouts.reading import GROUPING, Choices
from packlight.data.samples import Samples
from packlight.data.splitting import DEFAULT_HOLDOUT, HELD_OUT, HoldOut, Splits

ENTRY = "hold_out"  # Its name among a task's recorded results.
_DIGITS, _ENOUGH = 32, 11  # Of unrelated images, so many digits agree twice in a million times.


def data_entries(splits: Splits, choices: Choices) -> dict[str, Any]:
    """What a task records of its images: the setting that names their groups, and a hold-out by content."""
    if not (splits.holds_out and splits.rule.by_content):
        return dict(choices.grouping)
    rule = {"fraction": splits.rule.fraction or DEFAULT_HOLDOUT, "seed": splits.rule.seed}
    groups = {"groups": True} if splits.rule.by_groups else {}
    return {**choices.grouping, ENTRY: {**rule, **groups, "sketch": _sketch(splits["val"])}}


def recorded_rule(results: Mapping[str, Any]) -> HoldOut | None:
    own = results.get(ENTRY)
    return HoldOut(own["fraction"], own["seed"], by_groups="groups" in own) if own else None


def recorded_grouping(results: Mapping[str, Any]) -> dict[str, str]:
    """The setting that named a task's groups."""
    return {name: str(results[name]) for name in GROUPING if name in results}


def is_unseen(splits: Splits, choices: Choices, results: Mapping[str, Any]) -> bool:
    """Whether these splits validate on the same side of the images as the task with these results did."""
    if not splits.holds_out or results.get("evaluated_on") != HELD_OUT:
        return not splits.holds_out and results.get("evaluated_on") != HELD_OUT
    rule = splits.rule._replace(fraction=splits.rule.fraction or DEFAULT_HOLDOUT)
    if not ((recorded := recorded_rule(results)) and rule.by_content):
        return not (recorded or rule.by_content)
    if recorded.by_groups and rule.by_groups:
        return recorded == rule and recorded_grouping(results) == choices.grouping
    val = splits["val"]  # Without groups, both rules give the same sides.
    are_single = val.groups is None or val.groups.tolist() == digests_of(val)
    return recorded[:2] == rule[:2] and are_single and not recorded.by_groups


def is_recognised(held: Samples, results: Mapping[str, Any]) -> bool:
    """Whether these are mostly the images that were held out from the task with these results."""
    pairs = zip(_sketch(held), results[ENTRY]["sketch"], strict=True)
    return bool(len(held)) and sum(ours == theirs for ours, theirs in pairs) >= _ENOUGH


def _sketch(samples: Samples) -> str:
    distinct = set(digests_of(samples))
    orders = ((hashlib.sha256(bytes([n]) + digest).digest() for digest in distinct) for n in range(_DIGITS))
    return "".join(hashlib.sha256(b"".join(nsmallest(2, order))).hexdigest()[0] for order in orders)

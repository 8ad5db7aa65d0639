"""Which runs differ in nothing but their seed, and a label for each such group that no other has."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from packlight.results.settings import (
    DATA_FACTS,
    FINGERPRINTS,
    FINISHED,
    FIRST_EPOCH,
    HAS_CONFIG,
    METHOD,
    PLAN,
    RELEASE,
    UNDESCRIBED,
    Settings,
    agrees,
)

_LONGEST_VALUE = 120
# These mostly follow from the backbone, so a label names them only where runs on one backbone differ.
_BY_BACKBONE = ("backbone_args", "pretrained", "base", "norm", "optimizer", "schedule", "label_smoothing")


def labels(runs: Sequence[Settings]) -> list[str]:
    """For each run, its method and what sets it apart. Finished runs share a label only if they are alike."""
    groups = _groups(runs)
    leaders = [runs[group[0]] for group in groups]
    names = _unique([_describe(leader, leaders) for leader in leaders])
    by_index = {index: name for group, name in zip(groups, names, strict=True) for index in group}
    return [by_index[index] for index in range(len(runs))]


def agree_but_for(runs: Sequence[Settings], setting: str) -> bool:
    """Whether these finished runs are alike in all but one setting, and what follows from it."""
    rest = [{key: own for key, own in run.items() if key not in (setting, PLAN, FIRST_EPOCH)} for run in runs]
    return len(_groups(rest)) <= 1 and len(_groups(runs)) <= len(_distinct(run.get(setting) for run in runs))


def _groups(runs: Sequence[Settings]) -> list[list[int]]:
    """Return the indices of like runs. Each group starts with the run that is best known and says least."""

    def rank(index: int) -> tuple[bool, bool, bool, int]:
        run = runs[index]
        given = sum(value is not None for value in run.values())
        return not run[FINISHED], PLAN not in run, FINGERPRINTS not in run, given if run[FINISHED] else -given

    groups: list[list[int]] = []
    for index in sorted(range(len(runs)), key=rank):
        run = runs[index]
        fitting = [group for group in groups if any(agrees(run, runs[other]) for other in group)]
        # A run whose files leave open which group it belongs to joins none, unless it enters no mean.
        if len(fitting) > 1 and run[FINISHED]:
            fitting = [group for group in fitting if agrees(runs[group[0]], run)]
        if fitting:
            fitting[0].append(index)
        else:
            groups.append([index])
    return sorted(groups, key=min)


def _describe(group: Settings, groups: list[Settings]) -> str:
    parts, kin = [group[METHOD]], [other for other in groups if other[METHOD] == group[METHOD]]
    for key, value in group.items():
        if key.startswith("_") or value is None:
            continue
        if len(values := _distinct(other.get(key) for other in groups if _is_peer(other, group, key))) > 1:
            shown = _shown(key, value)
            is_short = len(shown) <= _LONGEST_VALUE or isinstance(value, str)
            parts.append(f"{key} {shown}" if is_short else f"{key} #{values.index(value) + 1}")
    if UNDESCRIBED in group:
        return ", ".join(parts + [f"run {group[UNDESCRIBED]}"] * (len(kin) > 1))
    if number := _data_number(group, groups):
        parts.append(f"data #{number}")
    if any(other.get(RELEASE) != group.get(RELEASE) for other in groups) and RELEASE in group:
        parts.append(group[RELEASE])
    if not all(group[HAS_CONFIG]) and any(all(other[HAS_CONFIG]) for other in kin):
        parts.append("no config")
    return ", ".join(parts)


def _is_peer(other: Settings, group: Settings, key: str) -> bool:
    """Whether another value of this setting in `other` is a reason to name it in the label of `group`."""
    is_kin = other[METHOD] == group[METHOD]
    if key == "class_path":  # It tells apart two classes of one name.
        return is_kin
    if key in _BY_BACKBONE and other.get("backbone") != group.get("backbone"):
        return False
    return key in other or (is_kin and other[FINISHED] and all(other[HAS_CONFIG]))


def _data_number(group: Settings, groups: list[Settings]) -> int | None:
    """`order` names the tasks, so a number is needed only where the same names stand for other images."""
    tasks = set(group.get("order") or ())
    named_alike = [g for g in groups if UNDESCRIBED not in g and set(g.get("order") or ()) == tasks]
    kinds = _groups([{key: g[key] for key in (*DATA_FACTS, FINISHED) if key in g} for g in named_alike])
    place = named_alike.index(group)
    return next(n for n, kind in enumerate(kinds, start=1) if place in kind) if len(kinds) > 1 else None


def _shown(key: str, value: Any) -> str:
    if key == "order":
        return " ".join(map(str, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _unique(names: list[str]) -> list[str]:
    counts, seen, unique = Counter(names), Counter[str](), []
    for name in names:
        seen[name] += 1
        unique.append(f"{name}, variant {seen[name]}" if counts[name] > 1 else name)
    return unique


def _distinct(values: Iterable[Any]) -> list[Any]:
    """By equality, because settings hold lists and dicts."""
    found: list[Any] = []
    for value in values:
        if value not in found:
            found.append(value)
    return found

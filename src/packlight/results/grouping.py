"""Which runs differ in nothing but their seed, and a label for each such group that no other has."""

import json
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from packlight.results.settings import (
    CLASSES,
    DATA_FACTS,
    FINGERPRINTS,
    FINISHED,
    FIRST_EPOCH,
    METHOD,
    MODEL_DEFAULTS,
    RESOLVED,
    SOURCES,
    UNDESCRIBED,
    Settings,
    known_sections,
)

_LONGEST_VALUE = 120


def labels(runs: Sequence[Settings]) -> list[str]:
    """For each run, its method and what sets it apart. Finished runs share a label only if they are alike."""
    comparable, groups, places = _comparable(runs), list[Settings](), {}
    # An unfinished run knows less of itself and enters no mean, so it joins any group that it may belong to.
    for index in sorted(range(len(runs)), key=lambda i: 0 if runs[i][FINISHED] else 1 / len(comparable[i])):
        own, same = comparable[index], operator.eq if runs[index][FINISHED] else _may_match
        places[index] = next((n for n, group in enumerate(groups) if same(own, group)), len(groups))
        groups += [own] * (places[index] == len(groups))
    names = _unique([_describe(group, groups) for group in groups])
    return [names[places[index]] for index in range(len(runs))]


def agree_but_for(runs: Sequence[Settings], setting: str) -> bool:
    """Whether these finished runs are alike in all but one setting, and what follows from it."""
    comparable = _comparable(runs)
    rest = _distinct({**own, setting: None, FIRST_EPOCH: None} for own in comparable)
    return len(rest) <= 1 and len(_distinct(comparable)) == len(_distinct(c.get(setting) for c in comparable))


def _comparable(runs: Sequence[Settings]) -> list[Settings]:
    """The settings with defaults for absent keys, and with the best account of each run's images."""
    completed, keys = [], defaultdict[object, set[str]](set)
    for run in runs:
        keys[run[METHOD], known_sections(run)] |= {key for key in run if not key.startswith("_")}
    for run in runs:
        own = {key: value for key, value in run.items() if key != FINISHED}
        if UNDESCRIBED not in run:
            absent = keys[run[METHOD], known_sections(run)] - own.keys()
            own |= {k: MODEL_DEFAULTS.get(k) for k in sorted(absent) if run[FINISHED] or k not in RESOLVED}
        if FINGERPRINTS not in own and len(found := _fingerprints_like(run, runs)) == 1:
            own[FINGERPRINTS] = found[0]
        if FINGERPRINTS in own:  # They stay the same when the images move.
            own.pop(SOURCES, None)
        completed.append(own)
    return completed


def _fingerprints_like(run: Settings, runs: Sequence[Settings]) -> list[Any]:
    """Those of the runs whose config names the same images."""
    named = {key: run[key] for key in (SOURCES, CLASSES) if key in run}
    return _distinct(
        other[FINGERPRINTS]
        for other in runs
        if SOURCES in run and FINGERPRINTS in other and all(other.get(k) == v for k, v in named.items())
    )


def _may_match(run: Settings, group: Settings) -> bool:
    return all(group.get(key, value) == value for key, value in run.items())


def _describe(group: Settings, groups: list[Settings]) -> str:
    parts, kin = [group[METHOD]], [other for other in groups if other[METHOD] == group[METHOD]]
    for key, value in group.items():
        values = _distinct(other[key] for other in groups if key in other)
        if key == "class_path":  # It tells apart two classes of one name.
            values = _distinct(other.get(key) for other in kin)
        if not key.startswith("_") and len(values) > 1:
            shown = _shown(key, value)
            is_short = len(shown) <= _LONGEST_VALUE or isinstance(value, str)
            parts.append(f"{key} {shown}" if is_short else f"{key} #{values.index(value) + 1}")
    if UNDESCRIBED in group:
        return ", ".join(parts + [f"run {group[UNDESCRIBED]}"] * (len(kin) > 1))
    # `order` names the tasks, so a number is needed only where the same names stand for other images.
    tasks = set(group.get("order") or ())
    named_alike = (g for g in groups if UNDESCRIBED not in g and set(g.get("order") or ()) == tasks)
    if len(kinds := _distinct(map(_data, named_alike))) > 1:
        parts.append(f"data #{kinds.index(_data(group)) + 1}")
    if not all(known_sections(group)) and any(all(known_sections(other)) for other in kin):
        parts.append("no config")
    return ", ".join(parts)


def _data(group: Settings) -> list[Any]:
    return [group.get(key) or None for key in DATA_FACTS]


def _shown(key: str, value: Any) -> str:
    if key == "order" and value:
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

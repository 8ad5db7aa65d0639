"""What a run may change when it goes on from a checkpoint, whose plan it otherwise follows."""

from typing import Any

from packlight.errors import PacklightError
from packlight.training.plan import Plan

_MAY_CHANGE = {
    *("lr", "schedule", "step_epochs", "clip_norm", "label_smoothing", "recalibrate", "statistics"),
    *("channels_last", "compile", "cuda_graphs", "sharing", "variance_rate"),
    *("teacher.name", "losses", "pairs", "temperature", "dkd_beta", "variance_lr_factor"),
    "features_until",
}


def mismatch(setting: str, stored: Any, given: Any) -> PacklightError:
    return PacklightError(
        f"the checkpoint does not match the config in its {setting}: it has {stored!s:.200}, and the config "
        f"has {given!s:.200}. With --ckpt_path alone, its own config is used."
    )


def amended(stored: Plan, before: Plan, now: Plan) -> Plan:
    """The stored plan, with what the user has changed since.

    `before` and `now` are today's plans for the checkpoint's arguments and for the given ones. Only where
    those differ has the user changed anything, however today's defaults differ from the checkpoint's.
    """
    return Plan.from_dict(_amended(stored.to_dict(), before.to_dict(), now.to_dict(), "", ""))


def _amended(stored: Any, before: Any, now: Any, parent: str, key: str) -> Any:
    if now in (before, stored):
        return stored
    if _MAY_CHANGE & {key, f"{parent}.{key}"}:
        return now
    if key == "phases" and len(stored) == len(before) == len(now):
        return [_amended(*phases, key, "phase") for phases in zip(stored, before, now, strict=True)]
    if key == "phases":
        raise mismatch(key, *([f"{one['task']} {one['name']}" for one in own] for own in (stored, now)))
    if key == "args" or not all(isinstance(one, dict) for one in (stored, before, now)):
        raise mismatch("optimizer" if key == "args" else key, stored, now)
    if key == "groups":  # A rate means something only for its own optimiser.
        ours, theirs = ({name: group["optimizer"] for name, group in own.items()} for own in (stored, now))
        if ours != theirs:
            raise mismatch("optimizer", ours, theirs)
    merged = {
        name: _amended(stored.get(name), before.get(name), now.get(name), key, name) for name in stored | now
    }
    return {name: value for name, value in merged.items() if value is not None}

"""The attributes that a module had in release 0.1, each answered from where its value is now."""

from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

Module = TypeVar("Module", bound=type)

_MOVED = {
    "backbone_name": "arguments.backbone",
    "compiles": "settings.compile",
    "blank_images": "multihead.blank_images",
    "evaluate": "scorer.evaluate",
    "inherits": "settings.inherits",
    "next_epoch": "progress.next_epoch",
    "position": "progress.position",
    "recipe": "settings.recipe",
    "schedule": "progress.schedule",
    "scores": "scorer.by_task",
    "seed": "settings.seed",
    "shares_state": "settings.shares_state",
    "whole_phase": "settings.whole_phase",
    "validation": "scorer.means",
}
_SETTINGS = (
    "pretrained backbone_args clip_norm label_smoothing channels_last recalibrate cuda_graphs base masks "
    "mask_lr norm norm_lr fit_heads frozen_statistics teachers retrain_epochs retrain_lr retrain_schedule "
    "prune_ratio prune_steps accuracy_budget reserve pretrained_head allow_import origin "
    "old_weight head_epochs layer watch watch_channel percentiles"
)


class _Moved:
    """It yields to an attribute of the same name that a user's subclass sets."""

    def __init__(self, look_up: Any) -> None:
        self._look_up = look_up

    def __get__(self, module: Any, kind: type | None = None) -> Any:
        return self if module is None else self._look_up(module)


class _Setting:
    """An argument until it is resolved, and then a setting. In a module that has neither, the user's own."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _holder(self, module: Any) -> Any:
        holders = (vars(module).get("settings"), vars(module).get("arguments"))
        return next((holder for holder in holders if hasattr(holder, self._name)), None)

    def __get__(self, module: Any, kind: type | None = None) -> Any:
        if module is None:
            return self
        if self._name in vars(module):
            return vars(module)[self._name]
        return getattr(self._holder(module), self._name)

    def __set__(self, module: Any, value: Any) -> None:
        holder = self._holder(module)
        if holder is None:
            vars(module)[self._name] = value
        else:
            setattr(holder, self._name, value)  # Resolved settings refuse it.


def _sample_images(module: Any) -> Any:
    return partial(module.data.sample_images, device=module.device)


def released_attributes(kind: Module) -> Module:
    """Give `TaskModule` those attributes."""
    look_ups: dict[str, Any] = {name: attrgetter(path) for name, path in _MOVED.items()}
    for name in _SETTINGS.split():
        setattr(kind, name, _Setting(name))
    for name, look_up in (look_ups | {"sample_images": _sample_images}).items():
        setattr(kind, name, _Moved(look_up))
    return kind

"""The short form of a run: tasks that are given as paths, and the pretrained base that they then train on."""

import os
from collections.abc import Mapping
from typing import Any

from packlight.data.layouts.reading import Choices
from packlight.errors import listing, require
from packlight.runs.config import DEFAULT_METHOD, method_class
from packlight.runs.settings import Setting, flattened, read_config, task_entries
from packlight.runs.values import checked, parameters_of

DEFAULT_BASE, DEFAULT_SIZE = "vit_small_patch14_dinov2.lvd142m", 112
# It keeps its whole table of positions, so that tasks of any size and shape can share it.
DEFAULT_ARGS = {"stages": [3, 7, 11], "img_size": 518, "dynamic_img_size": True}


def with_tasks(settings: list[Setting], tasks: Any) -> list[Setting]:
    """The settings with these tasks in place of a config's. A config's `data.root` does not apply to them.

    Settings such as `target` and `layout` go into the entry of each.
    """
    own = flattened(one for one in settings if one[0] != "config")
    keys = {name: name.removeprefix("model.").replace("-", "_") for name, _ in settings}
    reading = {keys[name]: value for name, value in settings if keys[name] in Choices.__dataclass_fields__}
    settings = [one for one in settings if keys[one[0]] not in reading]
    require("data.tasks" not in dict(own), "give the tasks once: as paths, or as data.tasks.")
    settings, entries = list(map(_with_config_read, settings)), task_entries(tasks)
    entries = [{**reading, **one} if isinstance(one, Mapping) else one for one in entries]
    require(
        not reading or all(isinstance(one, Mapping) for one in entries),
        f"put {listing(reading)} in each task's entry.",
    )
    is_demo = all(isinstance(one, Mapping) and one.get("source") == "digits" for one in entries)
    return [
        *settings,
        *([] if is_demo else _default_base(dict(flattened(settings)))),
        ("data.root", dict(own).get("data.root")),
        ("data.tasks", entries),
        *(one for one in own if one[0] == "data.tasks+"),
    ]


def _with_config_read(setting: Setting) -> Setting:
    """A config may come through a pipe, which can be read only once."""
    name, value = setting
    is_file = name == "config" and isinstance(value, str | os.PathLike)
    return (name, read_config(value)) if is_file else setting


def _default_base(given: dict[str, Any]) -> list[Setting]:
    """The backbone and its input size, unless the settings say what else the run starts from."""
    backbone = given.get("model.backbone")
    if (
        backbone not in (None, DEFAULT_BASE)
        or given.get("model.pack")
        or given.get("ckpt_path")
        or checked("model.pretrained", given.get("model.pretrained"), bool | None) is False
        or "base" not in parameters_of(method_class(given.get("model", DEFAULT_METHOD)))
    ):
        return []
    size = given.get("data.image_size")
    args = checked("model.backbone_args", given.get("model.backbone_args"), dict[str, Any] | None) or {}
    return [
        ("model.backbone", DEFAULT_BASE),
        *(
            (f"model.backbone_args.{key}", value)
            for key, value in DEFAULT_ARGS.items()
            if key not in args and f"model.backbone_args.{key}" not in given
        ),
        ("data.image_size", DEFAULT_SIZE if size is None else size),
    ]

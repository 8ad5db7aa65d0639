"""All that a run's files say of what it measured, but the seed, in a form that can be compared."""

from pathlib import PurePath
from typing import Any

Settings = dict[str, Any]

# Beside the settings there are facts, whose keys start with an underscore. A label does not spell them out.
METHOD, FINISHED, FIRST_EPOCH = "_method", "_finished", "_first epoch"
SOURCES, FINGERPRINTS, CLASSES = "_sources", "_fingerprints", "_classes"
DATA_FACTS = (SOURCES, FINGERPRINTS, CLASSES, "_preparation")
# The name of a run whose files say too little to compare it with any other.
UNDESCRIBED = "_undescribed"
# A config may say null for these, and the results what the run made of that.
RESOLVED = {"order", "norm", "backbone", "base", "optimizer", "schedule", "label_smoothing", "batch_size"}
RESOLVED |= {"pretrained"}

# What a setting was in a run that does not record it. This layer cannot import the classes that have these
# defaults, so a test compares.
MODEL_DEFAULTS = {
    "pretrained": False,
    "optimizer": "torch.optim.SGD",
    "schedule": "cosine",
    "step_epochs": 30,
    "clip_norm": 1.0,
    "label_smoothing": 0.0,
    "channels_last": True,
    "prune_steps": 1,
    "reserve": 1,
    "base": False,
    "pretrained_head": False,
    "adapter": "auto",
    "old_weight": 1.0,
    "dkd_beta": 8.0,
    "variance_lr_factor": 1.0,
    "layer": "reference",
    "watch_channel": 0,
}
DATA_DEFAULTS = {
    **dict.fromkeys(["image_size", "resize", "keep_aspect", "augment", "holdout"]),
    "batch_size": 64,
    "split_seed": 0,
    "skip_unreadable": False,
}
_TRAINER_DEFAULTS = {
    **dict.fromkeys(["limit_train_batches", "limit_val_batches", "check_val_every_n_epoch"]),
    **dict.fromkeys(["gradient_clip_val", "gradient_clip_algorithm", "callbacks", "plugins"]),
    "precision": "32-true",
    "accumulate_grad_batches": 1,
    "sync_batchnorm": False,
}
_ENTRY_DEFAULTS = {"source": "folder", "temperature": 4.0, "dkd_beta": 8.0, "variance_lr_factor": 1.0}
_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}

# These change where or how fast a run goes, and not what it measures.
INCIDENTAL_TO_MODEL = {"compile", "cuda_graphs", "allow_import"}
INCIDENTAL_TO_DATA = {"workers", "memory_gb", "disk_gb", "on_device"}
_PASSIVE_CALLBACKS = (
    "Checkpoint",
    "Monitor",
    "Bar",
    "Summary",
    "Timer",
)  # How the names of such callbacks end.

PRUNING = ("prune_ratio", "prune_steps", "accuracy_budget", "reserve", "retrain_lr", "retrain_schedule")
PACKNET_ONLY = (*PRUNING, "norm", "adapter", "rank", "lowrank_lr", "masks", "mask_lr", "teachers", "update")
_BASELINES = {"ClassifierOnly", "IndividualNetworks", "JointTraining", "LwF", "FineTune"}
_NAME_FILES = {"pack", "teacher", "teachers"}
_PREPARATION = ("augment", "resize", "keep_aspect")
_DIGITS = [{"name": "digits", "source": "digits", "split": 3}]


def settings_of(config: dict[str, Any], results: dict[str, Any], first_epoch: object, name: str) -> Settings:
    """A run's settings and facts. What its files leave open has no key."""
    # A run from Python has no config, and only what its results record.
    data = {**(config.get("data") or {}), **results.get("data_arguments", {})}
    trainer = {**(config.get("trainer") or {}), **results.get("trainer_arguments", {})}
    around = {**(_data(data) if data else {}), **(_trainer(trainer) if trainer else {})}
    around |= {key: results[key] for key in ("batch_size", "devices") if key in results}
    around["order"] = list(results.get("classes", results["tasks"])) or data.get("order")
    model = _model(config.get("model") or {}, results)
    settings = {f"model.{key}" if key in around else key: value for key, value in model.items()} | around
    if not results["tasks"]:  # Too early to know, which must not set the run apart from its other seeds.
        settings = {key: value for key, value in settings.items() if value is not None or key not in RESOLVED}
    if not ("model" in config or "arguments" in results) or not (data or "fingerprints" in results):
        settings[UNDESCRIBED] = name
    return settings | _facts(results, first_epoch)


def known_sections(settings: Settings) -> tuple[bool, bool]:
    """Whether the settings of the data, and those of the trainer, were recorded."""
    return "split_seed" in settings, "accumulate_grad_batches" in settings


def _model(model: dict[str, Any], results: dict[str, Any]) -> Settings:
    configured = model.get("init_args") or {}
    absolute = {key: value for key, value in configured.items() if key in _NAME_FILES}
    unused = INCIDENTAL_TO_MODEL | (set(PACKNET_ONLY) if results["method"] in _BASELINES else set())
    settings = {
        key: _plain(key, value)
        for key, value in (configured | results.get("arguments", {}) | absolute).items()
        if key not in unused and not key.startswith("_")
    }
    # What null stood for depends on the run.
    settings |= {
        key: value for key, value in results.get("resolved", {}).items() if settings.get(key) is None
    }
    if "norm" in settings:
        norms = (task["norm"] for task in reversed(results["tasks"].values()) if "norm" in task)
        settings["norm"] = next(norms, settings["norm"])
    if not model.get("class_path", "packlight.").startswith("packlight."):
        settings["class_path"] = model["class_path"]
    return settings | {key: results[key] for key in ("backbone", "base") if key in results}


def _plain(key: str, value: Any) -> Any:
    """One form for the ways to write the same value."""
    if key in ("overrides", "teachers", "pairs", "tasks") and isinstance(value, list):
        value = [_without_defaults(entry) if isinstance(entry, dict) else entry for entry in value]
    return (value or None) if key in ("overrides", "teachers", "backbone_args", "optimizer_args") else value


def _without_defaults(entry: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in entry.items() if value not in (None, _ENTRY_DEFAULTS.get(key))}
    return {key: _plain(key, value) for key, value in given.items()}


def _data(data: dict[str, Any]) -> Settings:
    elsewhere = INCIDENTAL_TO_DATA | {"tasks", "root", "order"}
    settings = DATA_DEFAULTS | {key: value for key, value in data.items() if key not in elsewhere}
    sources, preparation = {}, {}
    for task in _plain("tasks", data.get("tasks") or _DIGITS):
        root = PurePath(data.get("root") or "", task.pop("root", ""))
        if own := {key: task.pop(key) for key in _PREPARATION if key in task}:
            preparation[task["name"]] = own
        sources[task["name"]] = task if task.get("source") == "digits" else {**task, "root": str(root)}
    chosen_by = [settings[key] for key in ("holdout", "split_seed")]
    return {**settings, SOURCES: [sources, chosen_by], "_preparation": preparation}


def _trainer(trainer: dict[str, Any]) -> Settings:
    settings = {k: usual if trainer.get(k) is None else trainer[k] for k, usual in _TRAINER_DEFAULTS.items()}
    settings["precision"] = _PRECISIONS.get(str(settings["precision"]), settings["precision"])
    for key in ("limit_train_batches", "limit_val_batches"):
        if repr(settings[key]) == "1.0":  # All batches, where 1 is one.
            settings[key] = None
    callbacks = settings["callbacks"] if isinstance(settings["callbacks"], list) else [settings["callbacks"]]
    settings["callbacks"] = [one for one in callbacks if one and not _is_passive(one)] or None
    # The results have the true number. For an older run with "auto", the steps of an epoch give it away.
    devices = trainer.get("devices", 1)
    count = len(devices) if isinstance(devices, list) else int(devices) if str(devices).isdecimal() else 1
    return {**settings, "devices": count * (trainer.get("num_nodes") or 1)}


def _is_passive(callback: Any) -> bool:
    path = callback.get("class_path", "") if isinstance(callback, dict) else str(callback)
    return path.startswith(("lightning.", "packlight.")) and path.endswith(_PASSIVE_CALLBACKS)


def _facts(results: dict[str, Any], first_epoch: object) -> Settings:
    """What shows a difference in the images, the training or an earlier pack that no setting shows."""
    facts = {METHOD: results["method"], FINISHED: results["finished"]}
    facts |= {f"_{key}": results[key] for key in ("fingerprints", "classes") if results.get(key)}
    if results["finished"]:
        scored = {
            name: (task.get("recorded"), task.get("samples"), task.get("evaluated_on"), task.get("top1"))
            for name, task in results["tasks"].items()
        }
        facts["_validation images"] = {name: own[1:3] for name, own in scored.items() if not own[0]}
        facts["_earlier tasks"] = {name: own for name, own in scored.items() if own[0]}
        facts[FIRST_EPOCH] = first_epoch
    return facts

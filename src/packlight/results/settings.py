"""All that a run's files say of what it measured, but the seed, in a form that can be compared."""

from pathlib import PurePath
from typing import Any

Settings = dict[str, Any]

# Beside the settings there are facts, whose keys start with an underscore. A label does not spell them out.
METHOD, FINISHED, PLAN, RELEASE, FIRST_EPOCH = "_method", "_finished", "_plan", "_release", "_first epoch"
SOURCES, FINGERPRINTS = "_sources", "_fingerprints"
DATA_FACTS = (SOURCES, FINGERPRINTS, "_classes", "_preparation")
HAS_CONFIG = "_has config"  # Whether the settings of the data, and those of the trainer, were recorded.
UNDESCRIBED = "_undescribed"  # The name of a run whose files say too little to compare it with any other.

PRUNING = (
    "prune_ratio",
    "prune_steps",
    "prune_by",
    "accuracy_budget",
    "reserve",
    "retrain_lr",
    "retrain_schedule",
)
PACKNET_ONLY = (
    *PRUNING,
    "norm",
    "adapter",
    "rank",
    "lowrank_lr",
    "masks",
    "mask_lr",
    "teachers",
    "update",
    "pretrained_task",
)
_BASELINES = {"ClassifierOnly", "IndividualNetworks", "JointTraining", "LwF", "FineTune"}
_BUILT_IN = {"PackNetTask", "Classifier", "VIDStudent", "BNReference", *_BASELINES}

# A config may say null for these, and the results what the run made of that.
_RESOLVED = {"order", "norm", "backbone", "base", "pretrained", "batch_size"}
_RESOLVED |= {"optimizer", "schedule", "label_smoothing"}
_MAY_BE_OPEN = _RESOLVED | {PLAN, FINGERPRINTS, FIRST_EPOCH, "_classes", "_scored on", "_earlier tasks"}
# A built-in method's plan holds all that these settings do.
_PLANNED = _RESOLVED | {"epochs", "steps", "lr", "optimizer_args", "overrides", "statistics", "image_size"}
_PLANNED |= {"retrain_epochs", "retrain_lr", "retrain_schedule", "prune_ratio", "losses", "mix", "fit_heads"}
_PLANNED |= {"adapter", "rank", "masks", "norm_lr", "mask_lr", "lowrank_lr", "frozen_statistics"}
_PLANNED |= {"features_until"}
# These change where or how fast a run goes, or how its plan reads, and not what it measures.
_INCIDENTAL = {"compile", "cuda_graphs", "allow_import", "workers", "memory_gb", "disk_gb", "on_device"}
_INCIDENTAL_TO_PLAN = {"seed", "sharing", "compile", "cuda_graphs"}
_INCIDENTAL_TO_PLAN |= {"holds_out_groups"}  # Fingerprints show whether it has changed a split.
_PASSIVE_CALLBACK_ENDINGS = ("Checkpoint", "Monitor", "Bar", "Summary", "Timer")

_TRAINER_DEFAULTS = {
    **dict.fromkeys(["limit_train_batches", "limit_val_batches", "check_val_every_n_epoch"]),
    **dict.fromkeys(["gradient_clip_val", "gradient_clip_algorithm", "callbacks", "plugins"]),
    "precision": "32-true",
    "accumulate_grad_batches": 1,
    "sync_batchnorm": False,
}
_ENTRY_DEFAULTS = {"source": "folder", "temperature": 4.0, "dkd_beta": 8.0, "variance_lr_factor": 1.0}
_ENTRY_DEFAULTS |= {"mean_layers": 1}
_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_DIGITS = [{"name": "digits", "source": "digits", "split": 3}]


def settings_of(config: dict[str, Any], results: dict[str, Any], first_epoch: object, name: str) -> Settings:
    """A run's settings and facts. What its files leave open has no key."""
    # A run from Python has no config, and only what its results record.
    data = (config.get("data") or {}) | results.get("data_arguments", {})
    trainer = (config.get("trainer") or {}) | results.get("trainer_arguments", {})
    around = (_data(data) if data else {}) | (_trainer(trainer) if trainer else {})
    around |= {key: results[key] for key in ("batch_size", "devices") if key in results}
    around["order"] = list(results.get("classes", results["tasks"])) or data.get("order")
    if isinstance(data.get("image_size"), int) and "plan" in results:
        around["image_size"] = results["plan"]["preprocess"]["size"]  # It may be rounded to whole patches.
    model = _model(config.get("model") or {}, results)
    settings = {f"model.{key}" if key in around else key: value for key, value in model.items()} | around
    if not results["tasks"]:  # Too early to know, which must not set the run apart from its other seeds.
        settings = {key: own for key, own in settings.items() if own is not None or key not in _RESOLVED}
    if not ("model" in config or "arguments" in results) or not (data or "fingerprints" in results):
        settings[UNDESCRIBED] = name
    return settings | _facts(results, first_epoch) | {HAS_CONFIG: (bool(data), bool(trainer))}


def agrees(run: Settings, other: Settings) -> bool:
    """Whether `other` did all that `run` is known to have done, however either was asked to."""
    skipped = {FINISHED} | (_MAY_BE_OPEN - run.keys())
    if FINGERPRINTS in run:  # They stay the same when the images move.
        skipped.add(SOURCES)
    if PLAN in run and run[METHOD] in _BUILT_IN:
        skipped |= _PLANNED
    return all(run.get(key) == other.get(key) for key in (run.keys() | other.keys()) - skipped)


def _model(model: dict[str, Any], results: dict[str, Any]) -> Settings:
    configured = model.get("init_args") or {}
    absolute = {key: value for key, value in configured.items() if key in ("pack", "teacher", "teachers")}
    unused = _INCIDENTAL | (set(PACKNET_ONLY) if results["method"] in _BASELINES else set())
    settings = {
        key: _plain(key, value)
        for key, value in (configured | results.get("arguments", {}) | absolute).items()
        if key not in unused and not key.startswith("_")
    }
    settings |= {key: own for key, own in results.get("resolved", {}).items() if settings.get(key) is None}
    for task in results["tasks"].values():
        settings |= {key: task[key] for key in ("norm", "pretrained") if key in task and key in settings}
    if isinstance(settings.get("optimizer"), str):
        settings["optimizer"] = settings["optimizer"].removeprefix("torch.optim.")
    if not model.get("class_path", "packlight.").startswith("packlight."):
        settings["class_path"] = model["class_path"]
    return settings | {key: results[key] for key in ("backbone", "base") if key in results}


def _plain(key: str, value: Any) -> Any:
    """One form for the ways to write the same value."""
    if key in ("overrides", "teachers", "pairs", "tasks") and isinstance(value, list):
        value = [_without_defaults(entry) if isinstance(entry, dict) else entry for entry in value]
    if (key, value) in (("prune_by", "magnitude"), ("mean_layers", 1)):  # Earlier runs lack the setting.
        return None
    return (value or None) if key in ("overrides", "teachers", "backbone_args", "optimizer_args") else value


def _without_defaults(entry: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in entry.items() if value not in (None, _ENTRY_DEFAULTS.get(key))}
    return {key: _plain(key, value) for key, value in given.items()}


def _data(data: dict[str, Any]) -> Settings:
    settings = {key: own for key, own in data.items() if key not in (*_INCIDENTAL, "tasks", "root", "order")}
    sources, preparation = {}, {}
    for task in _plain("tasks", data.get("tasks") or _DIGITS):
        root = PurePath(data.get("root") or "", task.pop("root", ""))
        if own := {key: task.pop(key) for key in ("augment", "resize", "keep_aspect") if key in task}:
            preparation[task["name"]] = own
        sources[task["name"]] = task if task.get("source") == "digits" else {**task, "root": str(root)}
    return {**settings, SOURCES: sources, "_preparation": preparation or None}


def _trainer(trainer: dict[str, Any]) -> Settings:
    settings = {k: usual if trainer.get(k) is None else trainer[k] for k, usual in _TRAINER_DEFAULTS.items()}
    settings["precision"] = _PRECISIONS.get(str(settings["precision"]), settings["precision"])
    for key in ("limit_train_batches", "limit_val_batches"):
        if repr(settings[key]) == "1.0":  # All batches, where 1 is one.
            settings[key] = None
    callbacks = settings["callbacks"] if isinstance(settings["callbacks"], list) else [settings["callbacks"]]
    settings["callbacks"] = [one for one in callbacks if one and not _is_passive(one)] or None
    # The results have the true number. Without it, the steps of an epoch give away what "auto" was.
    devices = trainer.get("devices", 1)
    count = len(devices) if isinstance(devices, list) else int(devices) if str(devices).isdecimal() else 1
    return {**settings, "devices": count * (trainer.get("num_nodes") or 1)}


def _is_passive(callback: Any) -> bool:
    path = callback.get("class_path", "") if isinstance(callback, dict) else str(callback)
    return path.startswith(("lightning.", "packlight.")) and path.endswith(_PASSIVE_CALLBACK_ENDINGS)


def _facts(results: dict[str, Any], first_epoch: object) -> Settings:
    """What shows a difference in the images, the training or an earlier pack that no setting shows."""
    facts = {METHOD: results["method"], FINISHED: results["finished"]}
    facts |= {f"_{key}": results[key] for key in ("fingerprints", "classes", "release") if results.get(key)}
    if "plan" in results:
        facts[PLAN] = {key: own for key, own in results["plan"].items() if key not in _INCIDENTAL_TO_PLAN}
    if results["finished"]:
        tasks = results["tasks"].items()
        facts["_scored on"] = {name: (task.get("samples"), task.get("evaluated_on")) for name, task in tasks}
        facts["_earlier tasks"] = {name: task.get("top1") for name, task in tasks if task.get("recorded")}
        facts[FIRST_EPOCH] = first_epoch
    return facts

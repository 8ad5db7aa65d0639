"""Gives a checkpoint of formats 1 to 3 the plan that its release would have followed.

Those stored their arguments, and an `identity` with the length, ratio and optimiser of each phase. The
rest follows from the defaults of their time, which are written out here and nowhere else.
"""

from dataclasses import replace
from typing import Any

from packlight.data.datamodule import BATCH_SIZE
from packlight.networks.backbones import WITHOUT_BATCHNORM
from packlight.networks.classifier import Preprocess
from packlight.training.optimizers import declared_lr, full_name
from packlight.training.plan import Plan, TaskPlan, TeacherPlan
from packlight.training.schedule import Phase

_SGD = "torch.optim.SGD"
_BASELINES = ("FineTune", "ClassifierOnly", "IndividualNetworks", "JointTraining", "LwF")
_OURS = ("PackNetTask", "Classifier", "VIDStudent", "BNReference", *_BASELINES)


def migrated(saved: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """packlight's part of a checkpoint, with a plan. `arguments` serve if it has none of its own."""
    if "plan" in saved:
        return saved
    arguments = saved["arguments"] or arguments
    return {**saved, "arguments": arguments, "plan": _OldRun(saved, arguments).plan().to_dict()}


class _OldRun:
    def __init__(self, saved: dict[str, Any], arguments: dict[str, Any]) -> None:
        self.saved, self.identity, self.config = saved, saved["identity"], saved["config"] or {}
        self.given = {key: value for key, value in arguments.items() if value is not None}
        self.method, self.tasks = self.identity["class_path"], self.identity["tasks"]
        self.is_first_release = self.identity.get("defaults") is None
        self.origin, self.base = saved.get("origin") or {}, bool(self.identity.get("base"))
        self.pretrained = bool(self.given.get("pretrained") or self.origin.get("pretrained"))
        self.is_tuned = self.base and not self.is_first_release
        self.is_student = self.method == "VIDStudent" and not (self.pretrained or self.is_first_release)
        self.overrides = [
            {key: value for key, value in entry.items() if value is not None}
            for entry in self.given.get("overrides", [])
        ]
        applied = [
            one for one in (self.given, *self.overrides) if not (self.base and one.get("phase") == "retrain")
        ]
        self.chose_optimizer = any(
            "lr" in one or one.get("optimizer") or one.get("optimizer_args") for one in applied
        )

    def plan(self) -> Plan:
        identity, given, backbone = self.identity, self.given, self.identity["backbone"]
        inputs = [Preprocess.from_dict(one) for one in identity["image size and preprocessing"]]
        if identity.get("layer") == "none":  # BNReference adds this argument itself.
            backbone = {
                **backbone,
                "args": {k: v for k, v in backbone["args"].items() if k != WITHOUT_BATCHNORM},
            }
        rates = ("gains", "mask", "lowrank", "weights") if self.base else ()
        return Plan(
            method=self.method,
            backbone=backbone,
            pretrained=self.pretrained,
            base=self.base,
            sharing="It goes on as an earlier release began it.",
            seed=self.config.get("seed_everything", 0),
            preprocess=inputs[0],
            holds_out_by_content=False,
            frozen=identity.get("frozen") or [],
            label_smoothing=given.get("label_smoothing", 0.1 if self.is_tuned else 0.0),
            clip_norm=given.get("clip_norm", 1.0),
            recalibrate=given.get("recalibrate", False if self.method == "BNReference" else None),
            statistics=given.get("statistics", not self.is_first_release),
            channels_last=given.get("channels_last", True),
            compile=bool(given.get("compile") or given.get("cuda_graphs")),
            cuda_graphs=bool(given.get("cuda_graphs")),
            frozen_statistics=bool(identity.get("frozen_statistics")),
            prune_steps=identity.get("prune_steps") or (1 if "norm" in identity else None),
            update=identity.get("update") or [],
            probe_step=(0.003 if self.is_tuned else 0.01) if self.base else None,
            probed=[group for group in rates if f"{'norm' if group == 'gains' else group}_lr" not in given],
            tasks={name: self._task(name, way) for name, way in zip(self.tasks, inputs, strict=True)},
            phases=self._phases() if self.method in _OURS else [],
            **{key: identity.get(key) for key in ("patience", "norm", "accuracy_budget")},
        )

    def _comes_trained(self, task: str) -> bool:
        is_handed_over = task in self.origin.get("classes", ()) and not self.identity.get("update")
        return task == self.tasks[0] and bool(self.given.get("pretrained_head") or is_handed_over)

    def _inherits(self, task: str) -> bool:
        return self.base or task != self.tasks[0] or (bool(self.origin) and not self._comes_trained(task))

    def _shares_norm(self, task: str) -> bool:
        return self.identity.get("norm") == "frozen" and self._inherits(task)

    def _task(self, name: str, way: Preprocess) -> TaskPlan:
        identity, classes = self.identity, self.identity["classes"][self.tasks.index(name)]
        entries = (self.config.get("data") or {}).get("tasks") or [{"source": "digits"}]
        entry = next((one for one in entries if name.startswith(one.get("name", ""))), entries[0])
        source = (
            entry["source"].lower() if self.config else "digits" if "".join(classes).isdecimal() else "folder"
        )
        flips = source not in ("digits", "mnist") and (
            self.is_first_release or source not in ("folder", "csv")
        )
        adapter = "mask" if identity.get("masks") else "lowrank" if identity.get("rank") else None
        is_random = not (self.pretrained or self.origin) and (
            name == self.tasks[0] or self.method in ("IndividualNetworks", "JointTraining")
        )
        return TaskPlan(
            classes,
            way,
            batch_size=0 if self.is_tuned else BATCH_SIZE,  # 0 leaves it to the number of images.
            augment=["crop", "flip"] if flips else ["crop"],
            adapter=adapter or ("gains" if identity.get("norm") == "per_task" else "none"),
            rank=identity.get("rank"),
            fits_head=bool(identity.get("fit_heads")) and not (is_random or self._comes_trained(name)),
            shares_norm=self._shares_norm(name),
            teacher=self._teacher(name),
        )

    def _teacher(self, task: str) -> TeacherPlan | None:
        terms = self.identity.get("losses") or (self.identity.get("teachers") or {}).get(task)
        if not terms:
            return None
        entries = [one for one in self.given.get("teachers", [self.given]) if one.get("task") in (None, task)]
        entry = {key: value for key, value in (entries or [{}])[-1].items() if value is not None}
        knows_classes = "kd" in terms or "dkd" in terms
        usual = {"vid": 30.0, "kd": 1.0} if self.is_student else {"vid": 10.0, "kd": 4.0}
        return TeacherPlan(
            name=entry.get("teacher", "<Module>"),
            knows_classes=knows_classes,
            losses=entry.get("losses", usual if knows_classes else {"vid": 3.0 if self.is_student else 30.0}),
            mix=terms[-1] if terms[-1] in ("mixup", "cutmix") else "none",
            temperature=entry.get("temperature", 4.0),
            dkd_beta=entry.get("dkd_beta", 8.0),
            variance_lr_factor=entry.get("variance_lr_factor", 1.0),
            variance_rate=2.0 if self.is_student and not self.chose_optimizer else 0.0,
            narrow_means=self.is_student,
            at_own_size=not self.is_first_release,
            pairs=entry.get("pairs"),
        )

    def _phases(self) -> list[Phase]:
        identity, phases = self.identity, list[Phase]()
        lengths = identity.get("steps") or [[0, True]] * len(identity["epochs"])
        columns = (
            self._places(),
            identity["epochs"],
            lengths,
            identity["prune_ratio"],
            identity["optimizer"],
        )
        for (task, name), epochs, (steps, whole), ratio, (_, arguments) in zip(*columns, strict=True):
            phase = self._phase(task, name, phases[-1] if name == "retrain" else None)
            usual = {"momentum": 0.9, "weight_decay": 5e-4} if phase.optimizer == _SGD else {}
            length = {"epochs": epochs, "epoch_steps": steps, "whole_passes": whole}
            phases.append(replace(phase, **length, prune=ratio, optimizer_args=usual | arguments))
        if self.method == "JointTraining":
            return [replace(phases[0], task="all tasks", together=tuple(self.tasks))]
        return phases

    def _places(self) -> list[tuple[str, Any]]:
        """The task and the name of each phase."""
        first, *later = self.tasks
        if self.method == "JointTraining":
            return [(self.tasks[-1], "train")]
        if self.method == "LwF":
            return [(first, "train"), *((task, name) for task in later for name in ("head", "train"))]
        if self.method == "ClassifierOnly":
            return [
                (first, "head" if self.pretrained or self.origin else "train"),
                *((t, "head") for t in later),
            ]
        pruned = self.tasks[: len(self.identity["epochs"]) - len(self.tasks)]
        return [(task, name) for task in self.tasks for name in ("train", "retrain")[: 1 + (task in pruned)]]

    def _phase(self, task: str, name: Any, train: Phase | None) -> Phase:
        """Its optimiser, rates and schedule. `train` is the phase before a retraining."""
        given, is_own_recipe = self.given, (self.is_tuned or self.is_student) and not self.chose_optimizer
        own = {
            "optimizer": given.get("optimizer", "torch.optim.AdamW" if is_own_recipe else _SGD),
            "lr": given.get("lr", 0.02 if self.is_student and is_own_recipe else None),
            "schedule": given.get("schedule", "one_cycle" if self.is_tuned or self.is_student else "cosine"),
            "step_epochs": given.get("step_epochs", 30),
        }
        if train:
            own |= {"optimizer": train.optimizer, "lr": given.get("retrain_lr", train.lr / 2)}
            own["schedule"] = given.get("retrain_schedule", train.schedule)
        own["lr"] = own["lr"][self.tasks.index(task)] if isinstance(own["lr"], list) else own["lr"]
        for override in self.overrides:
            if override.get("task", task) == task and override.get("phase") in (
                None,
                "retrain" if train else "train",
            ):
                is_other = full_name(override.get("optimizer", own["optimizer"])) != full_name(
                    own["optimizer"]
                )
                own |= ({"lr": None} if is_other else {}) | {
                    key: override[key] for key in own if key in override
                }
        own["optimizer"] = full_name(own["optimizer"])
        if own["lr"] is None:
            is_sgd = own["optimizer"] == _SGD
            own["lr"] = (
                0.1 * self._sgd_scale(task) / (2 if train else 1) if is_sgd else declared_lr(own["optimizer"])
            )
        elif self.is_student and is_own_recipe and not self.saved["has_batchnorm"]:
            own["lr"] /= 10
        group = "head" if name == "head" or (self.base and self.method == "PackNetTask") else "network"
        return Phase(task, name, 0, **own, group=group, adam_rates=self._adam_rates(task, name))

    def _sgd_scale(self, task: str) -> float:
        if self.method != "PackNetTask":
            return 0.1 if self.pretrained and self.method != "ClassifierOnly" else 1.0
        if self.base and self.identity.get("fit_heads"):
            return 0.01
        is_frozen = self._shares_norm(task) or self.identity.get("frozen_statistics")
        return 0.1 if self.pretrained else 0.2 if is_frozen else 1.0

    def _adam_rates(self, task: str, name: str) -> dict[str, float]:
        given, rates = self.given, {}
        if (self.base or "norm_lr" in given) and not self._shares_norm(task):
            rates["gains"] = given.get("norm_lr", 0.003 if self.is_tuned else 0.01)
        if self.identity.get("masks") and self._inherits(task):
            rates["mask"] = given.get("mask_lr", 0.02)
        if self.identity.get("rank"):
            rates["lowrank"] = given.get("lowrank_lr", 0.04)
        if self.method in _BASELINES and self.is_tuned and not self.chose_optimizer:
            rates["weights"] = 0.004
        return {} if name == "head" else rates

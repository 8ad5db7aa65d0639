"""What PackNet and its baselines share: their arguments, and the network that a sequence starts from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Literal

from lightning.pytorch import Callback
from torch import nn

from packlight.adapters import Adapter, Gains
from packlight.adapters.protocol import AdaptedBackbone
from packlight.errors import require
from packlight.files import user_path
from packlight.inference.pack import Pack, open_pack
from packlight.inference.task_networks import check_fits
from packlight.networks.backbones import Backbone
from packlight.networks.classifier import Preprocess
from packlight.networks.published_head import published_head
from packlight.networks.state import State, assign
from packlight.norm import freeze_statistics
from packlight.packnet.ownership import prunable_weights
from packlight.training.adapter_choice import AdapterName
from packlight.training.callbacks.rate_probe import RateProbe
from packlight.training.defaults import ADAM_RATES
from packlight.training.distillation import DistillationSettings
from packlight.training.module import TaskModule
from packlight.training.origin import Origin
from packlight.training.plan import Plan
from packlight.training.pretrained_task import PretrainedTask
from packlight.training.schedule import Decay
from packlight.training.sequence_settings import SequenceSettings, resolve_sequence
from packlight.training.settings import Context, is_pretrained


class SequenceModule(TaskModule):
    """A method for many tasks. All of them accept PackNet's arguments, so that one config serves each."""

    settings: SequenceSettings
    left_alone: Mapping[str, nn.Parameter] = MappingProxyType(
        {}
    )  # Of the backbone, by key: no task adapts them.

    def __init__(
        self,
        *,
        retrain_epochs: int | None = None,
        retrain_lr: float | list[float] | None = None,
        retrain_schedule: Decay | None = None,
        prune_ratio: float | list[float] | None = None,
        prune_steps: int = 1,
        prune_by: str = "magnitude",
        accuracy_budget: float | None = None,
        reserve: int = 1,
        norm: Literal["frozen", "per_task"] | None = None,
        base: bool | None = None,
        adapter: AdapterName = "auto",
        rank: int | None = None,
        lowrank_lr: float | None = None,
        masks: bool | None = None,
        mask_lr: float | None = None,
        norm_lr: float | None = None,
        fit_heads: bool | None = None,
        frozen_statistics: bool | None = None,
        teachers: list[DistillationSettings] | None = None,
        pretrained_head: bool = False,
        pretrained_task: PretrainedTask | None = None,
        pack: str | None = None,
        update: list[str] | None = None,
        **kwargs: Any,
    ) -> None:
        """Many tasks. Only PackNetTask uses the settings for pruning, adapters, teachers and norm.

        Args:
            retrain_epochs: The epochs of each task after its pruning. A task that is not pruned, as in a
                baseline, adds them to epochs. Null is 4, or 0 on a base, or a third of steps.
            retrain_lr: The learning rate at the start of retraining: one, or one a task. Null is half of lr,
                or all of it on pretrained weights without pretrained_head.
            retrain_schedule: How that rate falls. Null is as schedule.
            prune_ratio: The fraction of a task's weights to free again: one for every task, the last too,
                or one a task. 0 leaves a task unpruned. Null gives all tasks equal shares, but the first
                keeps at least half of pretrained weights, unless it has pretrained_head.
            prune_steps: Reach that ratio in this many steps, over the first half of retraining.
            prune_by: Which weights go first: those of least magnitude, of least activation (magnitude times
                the size of their input), or with the lowest scores from a function of a layer's weight, which
                is given by its import path.
            accuracy_budget: Prune only as far as top-1 on held-out training images falls by at most this,
                such as 0.01. prune_ratio is then the limit, and null is 0.99.
            reserve: With equal shares, how many to keep free for tasks that are added later.
            norm: What becomes of BatchNorm, biases and all else that is not a prunable weight. frozen keeps
                the first task's, as published. per_task keeps a copy for each task, and is more accurate.
                Null is the setting of the pack that is added to, else per_task on pretrained weights without
                pretrained_head, else frozen.
            base: Keep the pretrained weights whole, as a base that all tasks share. With false the first
                task takes them over and is pruned, as published. Null is true if pretrained, unless
                pretrained_head is set, or PackNetTask is given a setting for pruning.
            adapter: What each task learns beside its head and gains. lowrank is a low-rank update of the
                base's weights, mask is a bit for each weight, and gains is nothing more. auto is lowrank on
                a base, and an updated task keeps what it has.
            rank: The rank of lowrank. Null is the largest from 2 to 8 that keeps a task of 20 classes within
                1% of the backbone.
            lowrank_lr: Adam's learning rate for the low-rank factors, relative to the size of each layer's
                weights. Null is 0.04, or 0.03 with stages. On pretrained weights, this, mask_lr and norm_lr
                follow lr.
            masks: Each task learns which of the base's or earlier tasks' weights to switch off, and then
                needs no free weights. true is adapter mask, and false on a base is adapter gains. Without a
                base, null is as in the pack that is added to.
            mask_lr: Adam's learning rate for the masks' scores, which start at 1 on average. Null is 0.02,
                or 0.01 with stages.
            norm_lr: Train gains, biases and the backbone's other tensors that are not prunable with Adam,
                at this rate. Null is 0.003 on a base, or 0.00225 with stages. Shared out, it is 0.003 for
                pretrained weights under AdamW, and else leaves them to the optimizer.
            fit_heads: Start each head as a logistic regression on the features, unless the backbone is still
                random. On a base with stages, end it as a ridge regression. Null is true on pretrained
                weights without pretrained_head.
            frozen_statistics: Never update BatchNorm's running statistics, and train with them. Null is as
                for fit_heads.
            teachers: Teachers for tasks, like {task: cars, teacher: cars.safetensors}. Later entries win.
            pretrained_head: The first task is the one that the pretrained network was trained on. It keeps
                that network's head, and skips its training phase.
            pretrained_task: Like {name: imagenet, images: FOLDER}. The pretrained network and its own head
                become the first task, which is pruned with only these unlabelled images: by half, unless
                prune_ratio is set. A list of ratios then starts with its ratio.
            pack: An existing pack to add these tasks to. It stays as it is, and a new one is written.
            update: Tasks of that pack to train again, on the images that data.tasks gives for them.
        """
        super().__init__(**kwargs)
        self.arguments.add(SequenceModule.__init__, locals())
        require(reserve >= 0, f"reserve must be 0 or more, not {reserve}.")
        require(norm in (None, "frozen", "per_task"), f"norm must be frozen or per_task, not {norm!r}.")
        require(prune_steps >= 1, f"prune_steps must be 1 or more, not {prune_steps}.")
        require(
            accuracy_budget is None or 0 <= accuracy_budget < 1,
            f"accuracy_budget is a fraction from 0 to below 1, so a point is 0.01. It is {accuracy_budget}.",
        )
        require(
            not pretrained_head or (is_pretrained(self.arguments) and pack is None),
            "pretrained_head needs `pretrained: true`, and no pack.",
        )
        require(
            not pretrained_task or (is_pretrained(self.arguments) and pack is None and not pretrained_head),
            "pretrained_task needs `pretrained: true`, and neither a pack nor pretrained_head.",
        )
        if isinstance(pretrained_task, dict):
            self.arguments.pretrained_task = PretrainedTask(**pretrained_task)
        for name, rate in {"lowrank_lr": lowrank_lr, "mask_lr": mask_lr, "norm_lr": norm_lr}.items():
            require(0 <= (rate or 0) < math.inf, f"{name} must be 0 or more, and finite, not {rate}.")
        self.arguments.teachers = [DistillationSettings.of(entry) for entry in teachers or []]
        self._old_pack: Pack | None = None

    def resolve(self, context: Context) -> SequenceSettings:
        return resolve_sequence(self.arguments, self.open_origin(self.arguments.pack, context), context)

    def open_origin(self, path: str | None, context: Context, updated: Sequence[str] = ()) -> Origin | None:
        """The pack that the run adds to. A checkpoint knows enough of it, and then it is not read."""
        if path is None:
            return None
        saved = context.stored and context.stored.origin
        if saved and saved["path"] == str(user_path(path)):
            return Origin.from_dict(saved)
        self._old_pack = open_pack(path)
        return Origin.of(self._old_pack, str(user_path(path)), updated)

    def build(self, training: bool) -> tuple[Backbone, Preprocess]:
        return super().build(training and self.settings.origin is None)  # A pack brings its own weights.

    def complete_plan(self, plan: Plan, stored: Plan | None) -> Plan:
        settings = self.settings
        # A random backbone has no running statistics yet, so training would see features of another scale.
        unfitted = {settings.comes_trained, *(self.start_at_random(plan) if settings.from_scratch else ())}
        tasks = {
            name: replace(
                task, fits_head=settings.fit_heads and name not in unfitted and task.as_target().learns
            )
            for name, task in plan.tasks.items()
        }
        return replace(
            plan,
            base=settings.base,
            frozen_statistics=settings.frozen_statistics,
            probed=list(ADAM_RATES) if settings.defaults.adapts else [],
            probe_step=settings.defaults.probe_step if settings.defaults.adapts else None,
            tasks=tasks,
        )

    def start_at_random(self, plan: Plan) -> Sequence[str]:
        """The tasks that begin with a backbone which has learnt nothing, in a run from scratch."""
        return plan.phases[0].tasks

    def prepare_method(self, training: bool) -> None:
        settings, weights = self.settings, prunable_weights(self.backbone, self.multihead.frozen)
        self.adapters = {"gains": Gains(weights), **self.further_adapters(weights)}
        for adapter in self.adapters.values():
            self.add_module(adapter.trained_as, adapter.to(self.dtype))
        if self.run_plan.frozen_statistics:
            freeze_statistics(self.backbone)
        first, task = next(iter(self.tasks.items()))
        if settings.keeps_published_head and training:
            require(task.as_target().competes, f"pretrained_head gives classes, and {first!r} has none.")
            head = published_head(self.spec, self.preprocess.size, self.features, task.classes)
            assign(self.head(first), head)
        if settings.origin:
            require(
                settings.origin.dtype in ("", str(self.dtype)),  # A pack that the run makes has none yet.
                f"the pack's weights are {settings.origin.dtype}, and this trainer.precision would make them "
                f"{self.dtype}. Use the precision that the pack was trained in, or a mixed one for float32.",
            )
        if self._old_pack:
            self._old_pack.contents.spec = self.spec  # With the user's module, if it takes one.
            self.start_from(self._old_pack)
            self._old_pack = None

    def further_adapters(self, weights: State) -> dict[str, Adapter]:
        """Those beside the gains, by their names in the plan."""
        return {}

    def start_from(self, pack: Pack) -> None:
        """Take over the network of the pack's last task."""
        last = pack.tasks[-1]
        check_fits(self.backbone, pack.contents)
        assign(self.backbone, pack.contents.seen_by(last))
        if last == self.settings.comes_trained:
            target = pack.task(last).target
            require(self.tasks[last].target == target, f"the target of {last!r} in the pack is {target}.")
            assign(self.head(last), self.tasks[last].as_target().unpacked(pack.task(last).head))

    def running_backbone(self) -> nn.Module:
        acting = [adapter for adapter in self.adapters.values() if list(adapter.parameters())]
        return AdaptedBackbone(self.backbone, *acting) if acting else self.backbone

    def method_callbacks(self) -> list[Callback]:
        # A subclass puts its own first, because they put the backbone into the state that a task starts from.
        plan = self.run_plan
        watched = (self.multihead, self.progress, self.record)
        return [RateProbe(*watched, plan.probe_step, self.left_alone.values())] if plan.probe_step else []

    def unused_settings(self) -> dict[str, str]:
        unused, settings = super().unused_settings(), self.settings
        # Where nothing is retrained, the epochs of such an override still lengthen the task.
        if all(
            override.sets_only_epochs for override in settings.recipe.overrides if override.phase == "retrain"
        ):
            unused.pop("overrides of the retrain phase", None)
        if settings.steps and all(phase.name != "retrain" for phase in self.progress.schedule.phases):
            unused["retrain_epochs"] = "steps sets the length, and no task is retrained"
        if settings.fit_heads and not any(task.fits_head for task in self.run_plan.tasks.values()):
            unused["fit_heads"] = "no task starts from a trained backbone with a new head"
        if settings.recalibrate and settings.frozen_statistics:
            unused["recalibrate"] = "frozen_statistics keeps the running statistics as they are"
        return unused

    def norm_is_frozen(self, task: str) -> bool:
        return self.run_plan.frozen_statistics

    def adam_groups(self) -> list[dict[str, Any]]:
        measured, trainable = self.record.tasks.get(self.phase.tasks[-1], {}), self.trainable(self.phase)
        groups = []
        for name, rate in self.phase.adam_rates.items():
            if name == "weights":
                own, rate = (
                    list(prunable_weights(self.backbone).values()),
                    rate * measured.get("weight_size", 1),
                )
            else:
                wanted = set(map(id, self.adapters[name].trainable(self.backbone)))
                own = [parameter for parameter in trainable if id(parameter) in wanted]
            factor = measured.get("rate_factor", 1) if name in self.run_plan.probed else 1
            groups.append({"name": name, "params": own, "own_lr": rate * factor})
        return groups

    def findings(self) -> dict[str, Any]:
        return {"base": self.run_plan.base}

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "pack": self.settings.origin and self.settings.origin.seal}

    def fixed_entries(self) -> dict[str, Any]:
        return {**super().fixed_entries(), "origin": self.settings.origin and self.settings.origin.to_dict()}

"""What PackNet and its baselines share: their settings, and the network that a sequence starts from."""

import math
from dataclasses import replace
from typing import Any, Literal

from lightning.pytorch import Callback

from packlight.errors import require
from packlight.files import user_path
from packlight.inference.pack import Pack, check_fits, check_import, load_pack
from packlight.networks.backbones import Backbone, build_backbone
from packlight.networks.classifier import Preprocess
from packlight.networks.published_head import published_head
from packlight.networks.state import assign
from packlight.norm import freeze_statistics
from packlight.packnet.ownership import MAX_TASKS, other_parameters
from packlight.training.callbacks.adapting import NORM_LR, HeadFitting, RateProbe
from packlight.training.distillation import Teaching
from packlight.training.module import TaskModule
from packlight.training.origin import Origin
from packlight.training.schedule import Decay, Phase


class SequenceModule(TaskModule):
    """A method for many tasks. All of them take PackNet's settings, so that one config serves each."""

    def __init__(
        self,
        *,
        epochs: int | None = None,
        retrain_epochs: int | None = None,
        retrain_lr: float | list[float] | None = None,
        retrain_schedule: Decay | None = None,
        prune_ratio: float | list[float] | None = None,
        prune_steps: int = 1,
        accuracy_budget: float | None = None,
        reserve: int = 1,
        norm: Literal["frozen", "per_task"] | None = None,
        base: bool | None = None,
        masks: bool | None = None,
        mask_lr: float | None = None,
        norm_lr: float | None = None,
        fit_heads: bool | None = None,
        frozen_statistics: bool | None = None,
        teachers: list[Teaching] | None = None,
        pretrained_head: bool = False,
        pack: str | None = None,
        allow_import: bool = False,
        **kwargs: Any,
    ) -> None:
        """A method for many tasks. The baselines ignore the settings for pruning, masks, teachers and `norm`.

        Args:
            epochs: The training epochs of each task. Null is 8, or 4 on a base.
            retrain_epochs: The epochs of each task after its pruning. A task that is not pruned, as in a
                baseline, adds them to epochs. Null is 4, or 0 on a base.
            retrain_lr: The learning rate at the start of retraining: one, or one a task. Null is half of lr.
            retrain_schedule: How that rate falls. Null is as schedule.
            prune_ratio: The fraction of a task's weights to free again: one for every task, the last too,
                or one a task. 0 leaves a task unpruned. Null gives all tasks equal shares.
            prune_steps: Reach that ratio in this many steps, over the first half of retraining.
            accuracy_budget: Prune only as far as top-1 on held-out training images falls by at most this,
                such as 0.01. prune_ratio is then the limit, and null is 0.99.
            reserve: With equal shares, how many to keep free for tasks that are added later.
            norm: What becomes of BatchNorm, biases and all else that is not a prunable weight. frozen keeps
                the first task's, as published. per_task keeps a copy for each task, and is more accurate.
                Null is the setting of the pack that is added to, else per_task on a base, else frozen.
            base: Keep the pretrained weights whole, as a base that all tasks share. With false the first
                task takes them over and is pruned, as published. Null is true if pretrained, unless
                pretrained_head or a setting for pruning is given.
            masks: Each task learns which of the base's or earlier tasks' weights to switch off, at one bit a
                weight. It then needs no free weights. Null is as in the pack, else true on a base.
            mask_lr: Adam's first learning rate for the masks' scores, which start at 1 on average. Null is
                0.02, or less on a sensitive base.
            norm_lr: Train gains, biases and the backbone's other tensors that are not prunable with Adam,
                from this rate. Null is 0.01 on a base, or less on a sensitive one. Elsewhere it leaves them
                to the optimizer.
            fit_heads: Start each head as a logistic regression on the features, unless the backbone is still
                random. Null is true on a base.
            frozen_statistics: Never update BatchNorm's running statistics, and train with them. Null is
                true on a base.
            teachers: Teachers for tasks, like {task: cars, teacher: cars.safetensors}. Later entries win.
            pretrained_head: The first task is the one that the pretrained network was trained on. It keeps
                that network's head, and skips its training phase.
            pack: An existing pack to add these tasks to. It stays as it is, and a new one is written.
            allow_import: Let that pack import the factory that it names as its backbone.
        """
        super().__init__(**kwargs)
        require(reserve >= 0, f"reserve must be 0 or more, not {reserve}.")
        require(norm in (None, "frozen", "per_task"), f"norm must be frozen or per_task, not {norm!r}.")
        require(prune_steps >= 1, f"prune_steps must be 1 or more, not {prune_steps}.")
        require(
            accuracy_budget is None or 0 <= accuracy_budget < 1,
            f"accuracy_budget is a fraction from 0 to below 1, so a point is 0.01. It is {accuracy_budget}.",
        )
        require(
            not pretrained_head or (self.pretrained and pack is None),
            "pretrained_head needs `pretrained: true`, and no pack.",
        )
        for name, rate in {"mask_lr": mask_lr or 0, "norm_lr": norm_lr or 0}.items():
            require(0 <= rate < math.inf, f"{name} must be 0 or more, and finite, not {rate}.")
        self._given_epochs, self.retrain_lr = (epochs, retrain_epochs), retrain_lr
        self.base, self.masks, self.mask_lr, self.norm_lr = base, masks, mask_lr, norm_lr
        self.fit_heads, self.frozen_statistics = fit_heads, frozen_statistics
        self.teachers = [(Teaching(**t) if isinstance(t, dict) else t).checked() for t in teachers or []]
        self.retrain_schedule, self.pretrained_head = retrain_schedule, pretrained_head
        self.prune_ratio, self.prune_steps, self.accuracy_budget = prune_ratio, prune_steps, accuracy_budget
        self.reserve, self.pack_path, self.allow_import = reserve, pack, allow_import
        self.norm: str | None = norm
        self.origin: Origin | None = None
        self._old_pack: Pack | None = None

    def expect_checkpoint(self, saved: dict[str, Any]) -> None:
        origin = saved.get("origin")
        if origin and self.pack_path and origin["path"] == str(user_path(self.pack_path)):
            self.origin = Origin.from_dict(origin)
        if self.base is None and not saved["identity"].get("base"):  # As in every checkpoint of format 1.
            self.base = False

    def build(self, training: bool) -> tuple[Backbone, Preprocess]:
        built = super().build(training) if self.pack_path is None else self._build_as_in(self.pack_path)
        self._settle_defaults()
        return built

    def _settle_defaults(self) -> None:
        """Decide whether the run is on a base, and with that the settings that were left null."""
        prunes = self.prune_ratio is not None or self.accuracy_budget is not None or self.prune_steps > 1
        possible = self.origin.base if self.origin else self.pretrained and not self.pretrained_head
        if self.origin:
            require(
                self.base in (None, possible),
                f"the pack has {'a' if possible else 'no'} base, and that cannot change. Leave base out.",
            )
            self.base = possible
        elif self.base is None:
            self.base = possible and not prunes
        require(possible or not self.base, "base needs `pretrained: true`, without pretrained_head.")
        require(
            not (self.base and prunes),
            "a base is never pruned: leave out prune_ratio, prune_steps and accuracy_budget.",
        )
        usual = (4, 0) if self.base else (8, 4)
        self.recipe.epochs, self.retrain_epochs = (
            default if given is None else given
            for given, default in zip(self._given_epochs, usual, strict=True)
        )
        self.fit_heads = self.base if self.fit_heads is None else self.fit_heads
        self.frozen_statistics = self.base if self.frozen_statistics is None else self.frozen_statistics

    def _build_as_in(self, pack_path: str) -> tuple[Backbone, Preprocess]:
        if self.origin is None:
            self._old_pack = load_pack(pack_path)
            self.origin = Origin.of(self._old_pack, str(user_path(pack_path)))
        spec, size = self.origin.spec, self.data.image_size or self.origin.preprocess.size
        require(
            self.backbone_name in (None, spec.name) and {**spec.args, **self.backbone_args} == spec.args,
            f"the pack's backbone is {spec.name!r} with the arguments {spec.args}, and the config names "
            "another. Leave backbone and backbone_args out.",
        )
        check_import(spec, self.allow_import or self.backbone_name == spec.name)
        self.pretrained = self.pretrained or self.origin.pretrained
        return build_backbone(spec, size), replace(self.origin.preprocess, size=size)

    def comes_trained(self, task: str) -> bool:
        """Whether the network that the run starts from has learnt this task, head and all."""
        first, listed = next(iter(self.data.tasks.items()))
        return task == first and (
            self.pretrained_head or (self.origin is not None and self.origin.hands_over(task, listed.classes))
        )

    def is_from_scratch(self) -> bool:
        """Whether the run starts from neither pretrained weights nor a pack."""
        return not (self.pretrained or self.origin)

    def starts_at_random(self) -> bool:
        """Whether the task in training starts from a backbone that has learnt nothing."""
        return self.is_from_scratch() and not self.finished_tasks()

    def train_and_retrain(self, task: str, gently: float) -> tuple[Phase, Phase]:
        """A task's two phases as the settings describe them. `gently` scales SGD's default rate."""
        tasks = list(self.data.tasks)
        require(len(tasks) <= MAX_TASKS, f"a pack holds at most {MAX_TASKS} tasks.")
        train = self.recipe.phase(tasks, task, "train", gently)
        retrain = self.recipe.phase(
            tasks,
            task,
            "retrain",
            gently / 2,
            epochs=self.retrain_epochs,
            lr=train.lr / 2 if self.retrain_lr is None else self.retrain_lr,
            schedule=self.retrain_schedule or train.schedule,
            optimizer=train.optimizer,
            optimizer_args=train.optimizer_args,
        )
        if self.comes_trained(task):
            return replace(train, epochs=0), retrain
        require(train.epochs, f"task {task!r} has 0 training epochs: set epochs to 1 or more.")
        return train, retrain

    def whole_phase(self, task: str, gently: float) -> Phase:
        """One phase as long as those two, where nothing is pruned. A task that comes trained gets none."""
        train, retrain = self.train_and_retrain(task, gently)
        return replace(train, epochs=train.epochs and train.epochs + retrain.epochs)

    def norm_is_frozen(self, task: str) -> bool:
        return bool(self.frozen_statistics)

    def own_rate(self, given: float | None, usual: float) -> float:
        """A rate of Adam's: the given one, or else the usual one as `RateProbe` has scaled it."""
        factor = self.record.tasks.get(self.phase.tasks[-1], {}).get("rate_factor", 1.0)
        return usual * factor if given is None else given

    def adam_groups(self) -> list[dict[str, Any]]:
        if self.norm_lr is None and not self.base:
            return []
        others = set(map(id, other_parameters(self.backbone)))
        chosen = [parameter for parameter in self.trainable(self.phase) if id(parameter) in others]
        return [{"params": chosen, "own_lr": self.own_rate(self.norm_lr, NORM_LR)}]

    def method_callbacks(self) -> list[Callback]:
        # A method's own come first, because they put the backbone into the state that a task starts from.
        return [HeadFitting(), RateProbe()]

    def prepare_method(self, training: bool) -> None:
        if self.frozen_statistics:
            freeze_statistics(self.backbone)
        first, task = next(iter(self.data.tasks.items()))
        if self.pretrained_head and training:
            head = published_head(self.spec, self.preprocess.size, self.features, task.classes)
            assign(self.head(first), head)
        if self.origin:
            require(
                self.origin.dtype == str(self.dtype),
                f"the pack's weights are {self.origin.dtype}, and this trainer.precision would make them "
                f"{self.dtype}. Use the precision that the pack was trained in, or a mixed one for float32.",
            )
        if self._old_pack:
            self.start_from(self._old_pack)
            self._old_pack = None

    def start_from(self, pack: Pack) -> None:
        """Take over the network of the pack's last task."""
        last = pack.tasks[-1]
        check_fits(self.backbone, pack.contents)
        assign(self.backbone, pack.state(last))
        if self.comes_trained(last):
            assign(self.head(last), pack.task(last).head)

    def identity(self) -> dict[str, Any]:
        # None for false, which is what a checkpoint from before these settings gives.
        switches = {name: getattr(self, name) or None for name in ("base", "fit_heads", "frozen_statistics")}
        switches["norm_lr"] = None if self.norm_lr is None or self.base else "given"  # Its value may change.
        return {**switches, **super().identity(), "pack": self.origin and self.origin.seal}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["packlight"]["origin"] = self.origin and self.origin.to_dict()

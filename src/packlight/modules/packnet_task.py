"""PackNet: train, prune and retrain each task in turn, in the weights that earlier tasks left free."""

from dataclasses import replace
from typing import Any, Literal

from lightning.pytorch import Callback
from torch import nn

from packlight.callbacks.packing import GradientMasks, NormFreezing, Pruning
from packlight.errors import PacklightError, require
from packlight.files import user_path
from packlight.modules.base import TaskModule
from packlight.modules.scoring import Network
from packlight.networks.backbones import Backbone, build_backbone
from packlight.networks.classifier import Preprocess
from packlight.networks.state import assign
from packlight.pack.contents import Contents
from packlight.pack.file import load_pack
from packlight.pack.ledger import Ledger
from packlight.pack.origin import Origin
from packlight.pack.pack import Pack, check_fits, check_import
from packlight.packnet.ownership import MAX_TASKS, prunable_weights
from packlight.packnet.pruning import first_starved, task_ratios
from packlight.packnet.schedule import Decay, Phase


class PackNetTask(TaskModule):
    """Packs a sequence of tasks into one backbone. No task changes once it is finished."""

    seals_tasks = True

    def __init__(
        self,
        *,
        retrain_epochs: int = 4,
        retrain_lr: float | list[float] | None = None,
        retrain_schedule: Decay | None = None,
        prune_ratio: float | list[float] | None = None,
        reserve: int = 1,
        norm: Literal["frozen", "per_task"] | None = None,
        pack: str | None = None,
        allow_import: bool = False,
        **kwargs: Any,
    ) -> None:
        """Packs a sequence of tasks into one backbone.

        Args:
            retrain_epochs: The epochs of each task after its pruning.
            retrain_lr: The learning rate at the start of retraining: one, or one a task. Null is half of lr.
            retrain_schedule: How that rate falls. Null is as schedule.
            prune_ratio: The fraction of a task's weights to free again: one for every task, the last too,
                or one a task. 0 leaves a task unpruned. Null gives all tasks equal shares.
            reserve: With equal shares, how many to keep free for tasks that are added later.
            norm: What becomes of BatchNorm, biases and all else that is not a prunable weight. frozen keeps
                the first task's, as published. per_task keeps a copy for each task, and is more accurate.
                Null is frozen, or the setting of the pack that is added to.
            pack: An existing pack to add these tasks to. It stays as it is, and a new one is written.
            allow_import: Let that pack import the factory that it names as its backbone.
        """
        super().__init__(**kwargs)
        require(reserve >= 0, f"reserve must be 0 or more, not {reserve}.")
        require(norm in (None, "frozen", "per_task"), f"norm must be frozen or per_task, not {norm!r}.")
        self.retrain_epochs, self.retrain_lr, self.retrain_schedule = (
            retrain_epochs,
            retrain_lr,
            retrain_schedule,
        )
        self.prune_ratio, self.reserve = prune_ratio, reserve
        self.norm: str | None = norm
        self.pack_path, self.allow_import = pack, allow_import
        self.origin: Origin | None = None
        self._old_pack: Pack | None = None

    def expect_checkpoint(self, saved: dict[str, Any]) -> None:
        origin = saved.get("origin")
        if origin and self.pack_path and origin["path"] == str(user_path(self.pack_path)):
            self.origin = Origin.from_dict(origin)

    def build(self, training: bool) -> tuple[Backbone, Preprocess]:
        if self.pack_path is None:
            self.norm = self.norm or "frozen"
            return super().build(training)
        if self.origin is None:
            self._old_pack = load_pack(self.pack_path)
            self.origin = Origin.of(self._old_pack, str(user_path(self.pack_path)))
        spec, size = self.origin.spec, self.data.image_size or self.origin.preprocess.size
        require(
            self.backbone_name in (None, spec.name) and {**spec.args, **self.backbone_args} == spec.args,
            f"the pack's backbone is {spec.name!r} with the arguments {spec.args}, and the config names "
            "another. Leave backbone and backbone_args out.",
        )
        check_import(spec, self.allow_import or self.backbone_name == spec.name)
        self.norm = self.norm or self.origin.norm or "frozen"
        self.pretrained = self.pretrained or self.origin.pretrained
        return build_backbone(spec, size), replace(self.origin.preprocess, size=size)

    def norm_is_frozen(self, task: str) -> bool:
        return self.norm == "frozen" and (bool(self._old_tasks) or task != next(iter(self.data.tasks)))

    def plan(self) -> list[Phase]:
        tasks, phases = list(self.data.tasks), []
        adopts = self.origin is not None and self.origin.adopts(
            {n: t.classes for n, t in self.data.tasks.items()}
        )
        self._old_tasks = list(self.origin.classes) if self.origin and not adopts else []
        require(len(self._old_tasks) + len(tasks) <= MAX_TASKS, f"a pack holds at most {MAX_TASKS} tasks.")
        for task, ratio in zip(tasks, task_ratios(self.prune_ratio, len(tasks), self.reserve), strict=True):
            # Nothing rescales the activations under frozen statistics, so large steps diverge.
            gently = 0.1 if self.pretrained else 0.2 if self.norm_is_frozen(task) else 1.0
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
            if adopts and task == tasks[0]:
                train = replace(train, epochs=0)
            else:
                require(train.epochs, f"task {task!r} has 0 training epochs: set epochs to 1 or more.")
            phases += [train, replace(retrain, prune=ratio)]
        return phases

    def prepare_method(self, training: bool) -> None:
        self.ledger = Ledger(self.spec, self.backbone)
        require(
            self.ledger.owners, f"backbone {self.spec.name!r} has no convolution or linear layer to prune."
        )
        free = [owners.numel() for owners in self.ledger.owners.values()]
        if self.origin:
            require(
                self.origin.dtype == str(self.dtype),
                f"the pack's weights are {self.origin.dtype}, and this trainer.precision would make them "
                f"{self.dtype}. Use the precision that the pack was trained in, or a mixed one for float32.",
            )
            free = self.origin.free if self._old_tasks else free
        if self._old_pack:
            self._start_from(self._old_pack)
            self._old_pack = None
        pruning = [phase for phase in self.schedule.phases if phase.name == "retrain"]
        starved = first_starved(free, [phase.prune for phase in pruning])
        if starved is not None:
            raise PacklightError(
                f"no free weights are left for task {pruning[starved].task!r}. Give the tasks before it a "
                "higher prune_ratio, or set it to null for equal shares."
            )

    def _start_from(self, pack: Pack) -> None:
        last = pack.tasks[-1]
        check_fits(self.backbone, pack.contents)
        assign(self.backbone, pack.state(last))
        if self._old_tasks:
            self.ledger.continue_from(pack.contents)
        else:  # Its one task becomes this run's first, trained already.
            assign(self.head(last), pack.task(last).head)

    def method_callbacks(self) -> list[Callback]:
        return [Pruning(), GradientMasks(), NormFreezing()]

    def trainable(self, phase: Phase) -> list[nn.Parameter]:
        if not self.norm_is_frozen(phase.task):
            return super().trainable(phase)
        prunable = set(map(id, prunable_weights(self.backbone).values()))
        return [
            *(p for p in self.backbone.parameters() if id(p) in prunable),
            *self.head(phase.task).parameters(),
        ]

    def network(self, task: str) -> Network:
        pack = Pack(self.contents(), allow_import=True)  # This run has built the same backbone already.
        return pack.network(task).to(self.device) if task in pack.tasks else super().network(task)

    def contents(self) -> Contents:
        return self.ledger.contents()

    def inherited_settings(self) -> dict[str, Any]:
        return {**super().inherited_settings(), "norm": self.norm}

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "norm": self.norm, "pack": self.origin and self.origin.seal}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["packlight"]["ledger"] = self.ledger.state_dict()
        checkpoint["packlight"]["origin"] = self.origin and self.origin.to_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.ledger.load_state_dict(checkpoint["packlight"]["ledger"])

    def on_fit_start(self) -> None:
        self.ledger.verify(state_is_shared=False)

    def on_test_start(self) -> None:
        self.ledger.verify(state_is_shared=False)

    def on_validation_start(self) -> None:
        if self.trainer.state.fn != "fit":
            self.ledger.verify(state_is_shared=False)

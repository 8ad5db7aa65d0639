"""PackNet: train, prune and retrain each task in turn, in the weights that earlier tasks left free."""

from dataclasses import replace
from typing import Any, Literal

from lightning.pytorch import Callback
from torch import nn

from packlight.callbacks.packing import GradientMasks, NormFreezing, Pruning
from packlight.errors import PacklightError, require
from packlight.modules.base import TaskModule
from packlight.modules.scoring import Network
from packlight.pack.contents import Contents
from packlight.pack.ledger import Ledger
from packlight.pack.pack import Pack
from packlight.packnet.ownership import FREE, prunable_weights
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
        norm: Literal["frozen", "per_task"] = "frozen",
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
        """
        super().__init__(**kwargs)
        require(reserve >= 0, f"reserve must be 0 or more, not {reserve}.")
        require(norm in ("frozen", "per_task"), f"norm must be frozen or per_task, not {norm!r}.")
        self.retrain_epochs, self.retrain_lr, self.retrain_schedule = (
            retrain_epochs,
            retrain_lr,
            retrain_schedule,
        )
        self.prune_ratio, self.reserve, self.norm = prune_ratio, reserve, norm

    def norm_is_frozen(self, task: str) -> bool:
        return self.norm == "frozen" and task != next(iter(self.data.tasks))

    def plan(self) -> list[Phase]:
        tasks, phases = list(self.data.tasks), []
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
            require(train.epochs, f"task {task!r} has 0 training epochs: set epochs to 1 or more.")
            phases += [train, replace(retrain, prune=ratio)]
        return phases

    def prepare_method(self, training: bool) -> None:
        self.ledger = Ledger(self.spec, self.backbone)
        require(
            self.ledger.owners, f"backbone {self.spec.name!r} has no convolution or linear layer to prune."
        )
        free = [int((owners == FREE).count_nonzero()) for owners in self.ledger.owners.values()]
        pruning = [phase for phase in self.schedule.phases if phase.name == "retrain"]
        starved = first_starved(free, [phase.prune for phase in pruning])
        if starved is not None:
            raise PacklightError(
                f"no free weights are left for task {pruning[starved].task!r}. Give the tasks before it a "
                "higher prune_ratio, or set it to null for equal shares."
            )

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

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "norm": self.norm}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["packlight"]["ledger"] = self.ledger.state_dict()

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

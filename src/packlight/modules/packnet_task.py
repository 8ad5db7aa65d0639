"""PackNet: train, prune and retrain each task in turn, in the weights that earlier tasks left free."""

from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback
from torch import Tensor, nn

from packlight.callbacks.packing import GradientMasks, NormFreezing, Ownership
from packlight.callbacks.pruning import Pruning
from packlight.data.tasks import HELD_OUT
from packlight.errors import PacklightError, require
from packlight.modules.scoring import Network
from packlight.modules.sequence import SequenceModule
from packlight.pack.contents import Contents
from packlight.pack.ledger import Ledger
from packlight.pack.pack import Pack
from packlight.packnet.ownership import prunable_weights
from packlight.packnet.pruning import first_starved, task_ratios
from packlight.packnet.schedule import Phase

_MOST_WITHIN_BUDGET = 0.99


class PackNetTask(SequenceModule):
    """Packs a sequence of tasks into one backbone. No task changes once it is finished."""

    seals_tasks = True

    def norm_is_frozen(self, task: str) -> bool:
        return self.norm == "frozen" and (self._adds_to_pack or task != next(iter(self.data.tasks)))

    def plan(self) -> list[Phase]:
        tasks, phases, limit = list(self.data.tasks), [], self.prune_ratio
        self.norm = self.norm or (self.origin.norm if self.origin else None) or "frozen"
        self._adds_to_pack = self.origin is not None and not self.comes_trained(tasks[0])
        if self.origin and self._adds_to_pack:
            self.origin.check_room(tasks)
        if self.accuracy_budget is not None:
            limit = _MOST_WITHIN_BUDGET if limit is None else limit
            require(
                all(task.images.origins["val"] == HELD_OUT for task in self.data.tasks.values()),
                "accuracy_budget decides on held-out training images, never on val or test ones. "
                "Set --data.holdout 0.1.",
            )
        for task, ratio in zip(tasks, task_ratios(limit, len(tasks), self.reserve), strict=True):
            # Nothing rescales the activations under frozen statistics, so large steps diverge.
            gently = 0.1 if self.pretrained else 0.2 if self.norm_is_frozen(task) else 1.0
            train, retrain = self.train_and_retrain(task, gently)
            phases += [train, replace(retrain, prune=ratio)]
        return phases

    def prepare_method(self, training: bool) -> None:
        self.ledger = Ledger(self.spec, self.backbone)
        require(
            self.ledger.owners, f"backbone {self.spec.name!r} has no convolution or linear layer to prune."
        )
        free = [owners.numel() for owners in self.ledger.owners.values()]
        super().prepare_method(training)
        pruning = [phase for phase in self.schedule.phases if phase.name == "retrain"]
        starved = first_starved(
            self.origin.free if self.origin and self._adds_to_pack else free, [p.prune for p in pruning]
        )
        if starved is not None:
            raise PacklightError(
                f"no free weights are left for task {pruning[starved].task!r}. Give the tasks before it a "
                "higher prune_ratio, or set it to null for equal shares."
            )

    def start_from(self, pack: Pack) -> None:
        super().start_from(pack)
        if self._adds_to_pack:
            self.ledger.continue_from(pack.contents)

    def method_callbacks(self) -> list[Callback]:
        return [Ownership(), Pruning(), GradientMasks(), NormFreezing()]

    def trainable(self, phase: Phase) -> list[nn.Parameter]:
        if not self.norm_is_frozen(phase.task):
            return super().trainable(phase)
        prunable = set(map(id, prunable_weights(self.backbone).values()))
        return [
            *(p for p in self.backbone.parameters() if id(p) in prunable),
            *self.head(phase.task).parameters(),
        ]

    def held_whole(self) -> list[Tensor]:
        return self.ledger.closed_layers()

    def network(self, task: str) -> Network:
        if all(task != sealed.name for sealed in self.ledger.tasks):
            return super().network(task)
        # This run has built the same backbone already, so importing it needs no further leave.
        return Pack(self.ledger.contents(), allow_import=True).network(task).to(self.device)

    def contents(self, task: str) -> Contents:
        return self.ledger.contents()

    def inherited_settings(self) -> dict[str, Any]:
        return {**super().inherited_settings(), "norm": self.norm}

    def identity(self) -> dict[str, Any]:
        return {
            **super().identity(),
            "norm": self.norm,
            "prune_steps": self.prune_steps if self.prune_steps > 1 else None,
            "accuracy_budget": self.accuracy_budget,
        }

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

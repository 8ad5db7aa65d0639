"""PackNet: each task in turn gets the weights that earlier ones left free, a mask over the rest, or both."""

from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback
from torch import Tensor, nn

from packlight.adapters import Gains
from packlight.adapters.mask import Mask
from packlight.adapters.protocol import AdaptedBackbone
from packlight.data.tasks import HELD_OUT
from packlight.errors import PacklightError, require
from packlight.inference.pack import Pack
from packlight.pack.ledger import Ledger
from packlight.pack.records import Contents
from packlight.packnet.ownership import other_parameters, prunable_weights
from packlight.packnet.pruning import first_starved, task_ratios
from packlight.training.callbacks.adapting import MASK_LR
from packlight.training.callbacks.packing import GradientMasks, NormFreezing, Ownership
from packlight.training.callbacks.pruning import Pruning
from packlight.training.schedule import Phase
from packlight.training.scoring import Network
from packlight.training.taught_sequence import TaughtSequence

_MOST_WITHIN_BUDGET = 0.99


class PackNetTask(TaughtSequence):
    """Packs a sequence of tasks into one backbone. No task changes once it is finished."""

    seals_tasks = True

    def plan(self) -> list[Phase]:
        tasks, origin = list(self.data.tasks), self.origin
        self.norm = self.norm or (origin.norm if origin else None) or ("per_task" if self.base else "frozen")
        if self.masks is None:
            self.masks = origin.masks if origin else self.base
        self._adds_to_pack = origin is not None and not self.comes_trained(tasks[0])
        if origin and self._adds_to_pack:
            origin.check_room(tasks, bool(self.masks))
        self._ratios = self._share_out(tasks)
        phases = []
        for task in tasks:
            # Nothing rescales the activations under frozen statistics, so large steps diverge.
            gently = 0.1 if self.pretrained else 0.2 if self.norm_is_frozen(task) else 1.0
            if self.gets_weights(task):
                train, retrain = self.train_and_retrain(task, gently)
                phases += [train, replace(retrain, prune=self._ratios[task])]
            else:
                # On a base the optimiser has only the head, which is fitted already.
                phases.append(self.whole_phase(task, 0.01 if self.base and self.fit_heads else gently))
        return phases

    def _share_out(self, tasks: list[str]) -> dict[str, float]:
        """The pruning ratio of each task that finds free weights."""
        free = [weight.numel() for weight in prunable_weights(self.backbone).values()]
        require(free, f"backbone {self.spec.name!r} has no convolution or linear layer to prune.")
        if self.base:
            return {}
        limit = self.prune_ratio
        if self.accuracy_budget is not None:
            limit = _MOST_WITHIN_BUDGET if limit is None else limit
            require(
                all(task.images.origins["val"] == HELD_OUT for task in self.data.tasks.values()),
                "accuracy_budget decides on held-out training images, never on val or test ones. "
                "Set --data.holdout 0.1.",
            )
        ratios = task_ratios(limit, len(tasks), self.reserve)
        starved = first_starved(self.origin.free if self.origin and self._adds_to_pack else free, ratios)
        if starved is not None and not self.masks:
            raise PacklightError(
                f"no free weights are left for task {tasks[starved]!r}. Give the tasks before it a higher "
                "prune_ratio, set it to null for equal shares, or set --model.masks true."
            )
        return dict(zip(tasks[:starved], ratios, strict=False))

    def gets_weights(self, task: str) -> bool:
        """Whether any weight is free for this task to train."""
        return task in self._ratios

    def inherits(self, task: str) -> bool:
        """Whether this task runs on weights that were there before it: a base, or earlier tasks'."""
        return self.base or self._adds_to_pack or task != next(iter(self.data.tasks))

    def shares_state(self, task: str) -> bool:
        """Whether this task must leave all that is not a prunable weight as it is."""
        return self.norm == "frozen" and self.inherits(task)

    def norm_is_frozen(self, task: str) -> bool:
        return self.shares_state(task) or super().norm_is_frozen(task)

    def prepare_method(self, training: bool) -> None:
        weights = prunable_weights(self.backbone)
        self.mask_scores = Mask(weights) if self.masks else None
        self.ledger = Ledger(self.spec, self.backbone, [Gains({}), *filter(None, [self.mask_scores])])
        if self.base:
            self.ledger.keep_as_base()
            for weight in weights.values():  # Before DDP wraps them, so that it never sends their gradients.
                weight.requires_grad_(False)
        super().prepare_method(training)

    def start_from(self, pack: Pack) -> None:
        super().start_from(pack)
        if self._adds_to_pack:
            self.ledger.continue_from(pack.contents)

    def method_callbacks(self) -> list[Callback]:
        return [Ownership(), Pruning(), GradientMasks(), NormFreezing(), *super().method_callbacks()]

    def running_backbone(self) -> nn.Module:
        return self.backbone if self.mask_scores is None else AdaptedBackbone(self.backbone, self.mask_scores)

    def trainable(self, phase: Phase) -> list[nn.Parameter]:
        held: set[int] = set()
        if not self.gets_weights(phase.task):
            held.update(map(id, prunable_weights(self.backbone).values()))
        if self.shares_state(phase.task):
            held.update(map(id, other_parameters(self.backbone)))
        return [*(p for p in super().trainable(phase) if id(p) not in held), *self._scores_in(phase)]

    def adam_groups(self) -> list[dict[str, Any]]:
        scores = {"params": self._scores_in(self.phase), "own_lr": self.own_rate(self.mask_lr, MASK_LR)}
        return [*super().adam_groups(), scores]

    def _scores_in(self, phase: Phase) -> list[nn.Parameter]:
        return [*self.mask_scores.parameters()] if self.mask_scores and self.inherits(phase.task) else []

    def held_whole(self) -> list[Tensor]:
        weights, unused = prunable_weights(self.backbone), set(map(id, self._unused))
        layers = self.mask_scores.layers() if self.mask_scores else ()
        return [*self.ledger.closed_layers(), *(s for key, s in layers if id(weights[key]) in unused)]

    def network(self, task: str) -> Network:
        if all(task != sealed.name for sealed in self.ledger.tasks):
            return super().network(task)
        # This run has built the same backbone already, so importing it needs no further leave.
        return Pack(self.ledger.contents(), allow_import=True).network(task).to(self.device)

    def contents(self, task: str) -> Contents:
        return self.ledger.contents()

    def inherited_settings(self) -> dict[str, Any]:
        return {**super().inherited_settings(), "norm": self.norm, "masks": bool(self.masks)}

    def identity(self) -> dict[str, Any]:
        return {
            **super().identity(),
            "norm": self.norm,
            "masks": self.masks or None,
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

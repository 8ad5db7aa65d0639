"""Tasks that share out a backbone, as in the PackNet paper: each trains the free weights, and keeps some."""

from collections.abc import Iterator
from dataclasses import replace

from lightning.pytorch import Callback
from torch import Tensor

from packlight.data.datamodule import data_of
from packlight.errors import PacklightError
from packlight.methods.sequence import SequenceModule
from packlight.networks.head_fitting import evenly
from packlight.pack.ledger import Ledger
from packlight.packnet.criteria import MAGNITUDE
from packlight.packnet.pruning import first_starved, task_ratios
from packlight.training.callbacks.packing import GradientMasks
from packlight.training.callbacks.pruning import Pruning
from packlight.training.defaults import FROZEN_NORM_SCALE, PRETRAINED_RATIO, PRETRAINED_SCALE
from packlight.training.plan import Plan
from packlight.training.recipe import in_steps
from packlight.training.schedule import Phase
from packlight.training.sequence_settings import PackNetSettings

SHARING = "Its weights are pruned and shared out among the tasks"
_IMAGES_TO_SCORE_BY = 256
_LEAST_SHARE, _SHARE_POWER = 0.02, 0.75  # The power was chosen on `spare` splits.


def plan(settings: PackNetSettings, sizes: list[int]) -> list[Phase]:
    """Train, prune and retrain each task that finds weights. `sizes` counts those of each layer."""
    free = settings.origin.free if settings.origin and settings.adds_to_pack else sizes
    ratios, phases, share = _ratios(settings, free) if sizes else {}, [], sum(free) / max(sum(sizes), 1)
    for task in settings.tasks:
        is_frozen = settings.shares_norm(task) or settings.frozen_statistics
        lr_scale = PRETRAINED_SCALE if settings.pretrained else FROZEN_NORM_SCALE if is_frozen else 1.0
        if task in ratios:
            train, retrain = _pruned_phases(settings, task, lr_scale, ratios[task])
            phases += [
                _on_share(settings, train, share),
                _on_share(settings, retrain, share * (1 - ratios[task])),
            ]
            share *= ratios[task]
        else:
            phases.append(settings.whole_phase(task, lr_scale))
    return phases


def _on_share(settings: PackNetSettings, phase: Phase, share: float) -> Phase:
    """The smaller the share of all weights that a phase trains, the further each must move."""
    if not settings.has_relative_rate(phase):
        return phase
    rate = settings.defaults.adam_rates["weights"] / max(share, _LEAST_SHARE) ** _SHARE_POWER
    return replace(phase, group="head", adam_rates={"weights": float(f"{rate:.2g}")})


def _ratios(settings: PackNetSettings, free: list[int]) -> dict[str, float]:
    tasks = settings.tasks
    ratios = task_ratios(settings.prune_ratio, len(tasks), settings.reserve)
    if settings.prune_ratio is None and settings.defaults.adapts and not settings.adds_to_pack:
        ratios[0] = min(ratios[0], PRETRAINED_RATIO)  # Its weights hold the pretraining, for all tasks.
    starved = first_starved(free, ratios)
    if starved is not None and settings.adapter != "mask":
        raise PacklightError(
            f"no free weights are left for task {tasks[starved]!r}. Give the tasks before it a higher "
            "prune_ratio, set it to null for equal shares, or set --model.masks true."
        )
    return dict(zip(tasks[:starved], ratios, strict=False))


def _pruned_phases(settings: PackNetSettings, task: str, lr_scale: float, ratio: float) -> list[Phase]:
    """Training, and retraining after the task has been pruned by `ratio`. They share `steps`."""
    steps = 0 if settings.fixed_retraining else settings.steps
    train = settings.train_phase(task, lr_scale, **(in_steps(steps - steps // 3) if steps else {}))
    retrain = settings.recipe.phase(
        settings.tasks,
        task,
        "retrain",
        lr_scale * settings.defaults.retrain_share,
        **settings.retraining(train),
        lr=train.lr * settings.defaults.retrain_share if settings.retrain_lr is None else settings.retrain_lr,
        schedule=settings.retrain_schedule or train.schedule,
        optimizer=train.optimizer,
        optimizer_args=train.optimizer_args,
    )
    return [train, replace(retrain, prune=ratio)]


def owning_tasks(plan: Plan) -> set[str]:
    """The tasks that get weights of their own."""
    return {phase.task for phase in plan.phases if phase.name == "retrain"}


def callbacks(module: SequenceModule, ledger: Ledger) -> list[Callback]:
    plan, owning = module.run_plan, owning_tasks(module.run_plan)

    def passes(task: str) -> Iterator[Tensor]:
        data = data_of(module.trainer)
        chosen = evenly(len(data.tasks[task].stores["train"]), _IMAGES_TO_SCORE_BY)
        for images in data.images_at(task, "train", chosen, module.device):
            yield module.running_backbone()(module.standardise(images))

    pruning = Pruning(
        ledger,
        module.progress,
        module.record,
        pruned={phase.task for phase in plan.phases if phase.prune},
        steps=plan.prune_steps or 1,
        budget=plan.accuracy_budget,
        merit=module.scorer.merit,
        recalibrate=module.recalibration.recalibrate,
        criterion=plan.prune_by or MAGNITUDE,
        passes=passes,
    )
    return [pruning, GradientMasks(ledger, module.progress, owning)]

"""The few lines of its plan that a fit prints."""

from itertools import groupby

from packlight.errors import listing
from packlight.networks.backbones import BackboneSpec
from packlight.report.text import printable
from packlight.training.plan import ADAM, Plan, TaskPlan
from packlight.training.schedule import Phase

_MOST_LINES = 6


def overview(plan: Plan) -> str:
    """The backbone, how it is shared, and a line for each stretch of tasks that train alike."""
    start = "pretrained" if plan.pretrained else "from scratch"
    described = {
        name: f"{_input(plan.tasks[own[0].tasks[-1]])}; {'; '.join(_phase(one, plan) for one in own)}"
        for name, phases in groupby(plan.phases, lambda phase: phase.task)
        for own in [list(phases)]
    }
    lines = [f"  {listing(names, 3)}: {text}" for text, names in groupby(described, described.__getitem__)]
    more = ["  and more, which --plan prints"] * (len(lines) > _MOST_LINES)
    first = f"Plan: {plan.backbone['name']}, {start}. {plan.sharing}"
    return "\n".join(map(printable, [first, *lines[:_MOST_LINES], *more]))


def _input(task: TaskPlan) -> str:
    way = task.preprocess
    central, pixels = ("centre", "{} x {}".format(*way.shape)) if way.shape else ("central square", way.size)
    view = central if way.keep_aspect else "whole image" if way.resize == way.size else "centre crop"
    evened = ", lopsided classes evened" if task.lopsided else ""
    return f"{view} at {pixels} pixels, batches of {task.batch_size}{evened}"


def _phase(phase: Phase, plan: Plan) -> str:
    if phase.name == "fit":
        return "fitted without a gradient step"
    is_held = phase.group == "head" and plan.base and BackboneSpec(**plan.backbone).stages
    main = "fitted" if is_held else f"{phase.optimizer.rpartition('.')[2]} {phase.lr:g}"
    adam = [f"{name} {ADAM.rpartition('.')[2]} {rate:g}" for name, rate in phase.adam_rates.items()]
    pruning = f"prune {phase.prune:.0%}, " if phase.prune else ""
    name = "retrain" if phase.name == "retrain" else "train"
    return f"{pruning}{name} {phase.steps:,} steps ({', '.join([f'{phase.group} {main}', *adam])})"

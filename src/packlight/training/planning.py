"""From the settings and a summary of the data to a run's plan."""

import math
from contextlib import suppress
from dataclasses import replace

from packlight.data.batches import batches_per_pass
from packlight.data.datamodule import BATCH_SIZE, TaskData, TaskInfo, as_steps
from packlight.data.tasks import Selection
from packlight.errors import PacklightError, naming, require
from packlight.images.shapes import following_images, with_shape
from packlight.images.survey import preprocess_for
from packlight.networks.backbones import Backbone
from packlight.networks.classifier import Preprocess
from packlight.targets import TARGETS
from packlight.training.plan import Plan, TaskPlan
from packlight.training.schedule import Phase
from packlight.training.settings import Context, Settings

_OWN_TRANSFORM = "transform"  # How a plan names a function of the user's.


def usual_input(task: Selection, settings: Settings, preprocess: Preprocess) -> TaskInfo:
    """How a new task's images reach a backbone that takes `preprocess`, unless the data has settings for it.

    The crop of published weights suits photos of one object. It could cut off what a user's classes differ
    in, so it is only for the published data sets and the weights' own head.
    """
    if not (task.found.is_published or task.name == settings.keeps_published_head):
        preprocess = replace(preprocess, resize=preprocess.size, keep_aspect=False, torchvision_crop=False)
    batch_size = min(max(len(task.splits["train"]) // 100, settings.defaults.least_batch), BATCH_SIZE)
    augment = [settings.defaults.movement, *(["flip"] if task.found.mirrorable else [])]
    with naming(f"task {task.name!r}"):
        planned = TARGETS[task.found.target](task.classes).planned(task.splits["train"].truth)
    return TaskInfo(task.classes, preprocess, batch_size, augment, target=task.found.target, **planned)


def new_task_input(
    task: Selection, data: TaskData, settings: Settings, preprocess: Preprocess, backbone: Backbone
) -> TaskInfo:
    """The input of a task that has not been planned before. It looks at its images' depth and shape."""
    info = task_input(task, data, usual_input(task, settings, preprocess), backbone)
    images = {split: own.items for split, own in task.splits.images.items()}
    way = preprocess_for(task.name, images, info.preprocess)
    is_whole = way.resize == way.size and not way.keep_aspect and _OWN_TRANSFORM not in info.augment
    if is_whole and not (data.shape or settings.one_shape):
        way = following_images(way, images["train"], backbone)
    if is_whole and not data.shape and (factor := info.as_target().least_side / way.size) > 1:
        with suppress(PacklightError):  # The backbone takes one size.
            way = with_shape(way, [round(factor * side) for side in way.input_shape], backbone)
    return replace(info, preprocess=way)


def task_input(task: Selection, data: TaskData, usual: TaskInfo, backbone: Backbone) -> TaskInfo:
    """`usual`, with whatever the data or the task's entry sets."""
    resize, keep_aspect, augment = (data.setting(task, name) for name in ("resize", "keep_aspect", "augment"))
    way = usual.preprocess
    if (resize, keep_aspect) != (None, None):
        resize = way.size if resize is None else resize
        require(
            resize >= way.size, f"task {task.name!r}: resize ({resize}) is below image_size ({way.size})."
        )
        way = replace(way, resize=resize, keep_aspect=bool(keep_aspect), torchvision_crop=False)
    if data.shape:
        way = with_shape(way, data.shape, backbone)
        require(
            not (way.shape and resize not in (None, way.size)),
            f"task {task.name!r}: resize is the side of a square, and image_size is {data.shape}.",
        )
        way = replace(way, resize=way.size, torchvision_crop=False) if way.shape else way
    steps = usual.augment if augment is None else as_steps(augment)
    names = [_OWN_TRANSFORM if callable(step) else step for step in steps]
    batch_size = data.setting(task, "batch_size") or usual.batch_size
    told = usual.lopsided, task.found.target, usual.moments
    return TaskInfo(task.classes, way, batch_size, names, len(task.splits["train"]), *told)


def make_plan(
    method: str,
    settings: Settings,
    preprocess: Preprocess,
    frozen: frozenset[str],
    tasks: dict[str, TaskInfo],
    phases: list[Phase],
) -> Plan:
    """The plan of a method that trains the whole backbone in these phases."""
    return Plan(
        method=method,
        backbone=settings.backbone.to_dict(),
        sharing="All its weights train.",
        preprocess=preprocess,
        holds_out_groups=True,
        frozen=sorted(frozen),
        tasks={name: TaskPlan(**vars(task)) for name, task in tasks.items()},
        phases=phases,
        **{name: getattr(settings, name) for name in _AS_SET},
    )


_AS_SET = (
    *("pretrained", "seed", "label_smoothing", "clip_norm", "patience", "recalibrate", "statistics"),
    *("channels_last", "compile", "cuda_graphs"),
)


def with_steps(plan: Plan, context: Context) -> Plan:
    """The plan with the optimiser steps of each phase, on the run's devices."""

    def steps(phase: Phase) -> int:
        tasks, limit = [plan.tasks[name] for name in phase.tasks], context.limit_batches
        images, size = sum(task.images for task in tasks), max(task.batch_size for task in tasks)
        batches = phase.batches_per_epoch(batches_per_pass(images, size, context.ranks), context.accumulate)
        batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
        return phase.epochs * math.ceil(batches / context.accumulate)

    return replace(plan, phases=[replace(phase, steps=steps(phase)) for phase in plan.phases])

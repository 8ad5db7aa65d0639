"""`calibrate` and `add-class`: the commands that write a new pack from an old one and some images."""

import sys
from argparse import Namespace
from pathlib import Path

from packlight.cli.evaluation import print_notes
from packlight.cli.packs import pack_and_task
from packlight.data.labelled import Labelled, read_training_images
from packlight.data.layouts.reading import Choices
from packlight.data.recognising import recorded_grouping
from packlight.errors import listing, require
from packlight.files import as_given
from packlight.images.listing import composed
from packlight.inference.amending import with_classes, with_statistics
from packlight.inference.task_networks import usable_device
from packlight.pack.records import TaskRecord
from packlight.targets import Target


def calibrate(options: Namespace) -> None:
    (pack, task), device = pack_and_task(options), usable_device(options.device)
    images = _images(options, pack.task(task), pack.task(task).as_target())
    with_statistics(pack, task, images, device).save(options.out)
    print(f"Wrote {options.out}, in which task {task!r} has statistics", file=sys.stderr)


def add_class(options: Namespace) -> None:
    (pack, task), device = pack_and_task(options), usable_device(options.device)
    target = pack.task(task).as_target()
    require(
        target.competes,
        f"the target of {task!r} is {target.name}, and only a class can be added without the old images. "
        "Train the task again with `fit --model.update`.",
    )
    images, old = _images(options, pack.task(task), type(target)([])), set(map(composed, pack.classes(task)))
    new = dict.fromkeys(images.labels.values())
    taken = [name for name in new if name in old]
    require(
        not taken,
        f"task {task!r} already has {listing(taken)}. Give only the new classes' images, or train the task "
        "again on all of them with `fit --model.update`.",
    )
    with_classes(pack, task, images, device).save(options.out)
    print(f"Wrote {options.out}, in which task {task!r} also has {listing(new)}", file=sys.stderr)


def _images(options: Namespace, task: TaskRecord, target: Target) -> Labelled:
    found = read_training_images(
        Path(as_given(options.path)), target, Choices.of(options), recorded_grouping(task.results)
    )
    print_notes(found.notes)
    return found

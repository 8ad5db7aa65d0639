"""A published network as a pack's first task, pruned without its training data. The run adds to that pack."""

import copy
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from packlight.data.datamodule import TaskData
from packlight.errors import require
from packlight.files import user_path
from packlight.images.decoding import Item
from packlight.images.listing import images_in
from packlight.inference.amending import batches_of
from packlight.inference.pack import Pack
from packlight.metrics.accuracy import main_score
from packlight.metrics.intervals import interval
from packlight.networks.backbones import build_backbone
from packlight.networks.classifier import Standardise, classifier
from packlight.networks.published_head import published_classes, published_head
from packlight.networks.state import assign
from packlight.pack.ledger import Ledger
from packlight.pack.records import TaskRecord
from packlight.packnet.criteria import activation_scores
from packlight.packnet.ownership import prunable_weights
from packlight.packnet.pruning import pruned_count, task_ratios
from packlight.packnet.recovering import match_statistics, teach
from packlight.packnet.refitting import input_grams, refitted
from packlight.results.record import AGREEMENT
from packlight.seeds import generator, seeded
from packlight.training.arguments import Arguments
from packlight.training.defaults import PRETRAINED_RATIO
from packlight.training.origin import Origin
from packlight.training.sequence_settings import PackNetSettings, resolve_packnet
from packlight.training.settings import Context, resolve_settings

log = logging.getLogger(__name__)
_FEWEST, _MOST, _SET_ASIDE = 16, 512, 4  # Images, of which every fourth is only scored.
_MOST_REFITTED, _BATCH = 256, 4


def with_pretrained_task(given: Arguments, context: Context) -> PackNetSettings:
    """The settings of a run that adds its tasks to the pack which `pruned_first_task` will make."""
    task, ratio, later = given.pretrained_task, PRETRAINED_RATIO, given.prune_ratio
    require(task.name not in context.classes, f"pretrained_task and a task are both called {task.name!r}.")
    require(not given.base, "pretrained_task is pruned, and a base never is. Leave base out.")
    if later is not None:
        ratio, *later = task_ratios(later, len(context.classes) + 1, given.reserve)
    saved = context.stored and context.stored.origin
    origin = Origin.from_dict(saved) if saved else _origin(given, context, ratio)
    settings = resolve_packnet(Arguments(**vars(given) | {"prune_ratio": later}), origin, context)
    planned = {"name": task.name, "prune_ratio": ratio, "images": task.images and str(user_path(task.images))}
    return replace(settings, pretrained_task=planned, reason=f"{task.name!r} comes first, and is pruned")


def _origin(given: Arguments, context: Context, ratio: float) -> Origin:
    """All that planning needs to know of that pack, which is known before any pruning."""
    published, native = (resolve_settings(given, one) for one in (context, replace(context, image_size=None)))
    if native.backbone == published.backbone:  # It takes any size, so the first task can keep its own.
        published = native
    with seeded("published"):
        weights = prunable_weights(build_backbone(published.backbone, published.preprocess.size).network)
    free = [pruned_count(weight.numel(), ratio) for weight in weights.values()]
    name, way = given.pretrained_task.name, published.preprocess
    return Origin(
        "", name, published.backbone, way, "", {name: []}, [0, *free[1:]], None, True, layers=[*weights]
    )


@torch.no_grad()
def pruned_first_task(settings: PackNetSettings, data: TaskData, dtype: torch.dtype) -> Pack:
    """The pack of that one task. It is made on the CPU, so that every rank gets the same."""
    assert settings.pretrained_task and settings.origin
    name, ratio, folder = (settings.pretrained_task[key] for key in ("name", "prune_ratio", "images"))
    spec, way = settings.backbone, replace(settings.origin.preprocess, follow_metadata=True)
    fitting, scored = _images(folder, data)
    log.info("Pruning %r by %.0f%% on %d unlabelled images.", name, 100 * ratio, len(fitting))
    with seeded("published"):
        built, classes = build_backbone(spec, way.size, pretrained=True), published_classes(spec, way.size)
        head = published_head(spec, way.size, built.features, classes)
        linear = nn.Linear(built.features, len(classes))
    assign(linear, head)
    network = classifier(Standardise(way.mean, way.std), built.network, linear).eval()

    def batches(items: Sequence[Item]) -> Iterator[Tensor]:
        return (few for batch in batches_of(items, way) for few in batch.split(_BATCH))

    def answers(items: Sequence[Item]) -> Iterator[Tensor]:
        return (network(batch).argmax(1) for batch in batches(items))

    before = torch.cat([*answers(scored)])
    grams = input_grams(built.network, answers(fitting[:_MOST_REFITTED]))
    teacher, ledger = copy.deepcopy(network), Ledger(spec, built.network)
    ledger.open_task(inherit_state=False)
    dense = prunable_weights(teacher.get_submodule("backbone"))
    sizes = {key: gram.diagonal().sqrt() for key, gram in grams.items()}
    ledger.prune(ratio, lambda key, weight: activation_scores(weight, sizes.get(key)))
    first = next(iter(dense))  # It has few weights, and all else depends on them. It stays whole.
    ledger.owners[first].fill_(ledger.current)
    refits = {
        key: refitted(dense[key], ledger.owners[key] == ledger.current, gram) for key, gram in grams.items()
    }
    assign(built.network, refits | {first: dense[first]})
    if ratio:
        match_statistics(network, teacher, next(iter(batches_of(fitting, way))))
        kept = {one: ledger.owners[key] == ledger.current for key, one in ledger.weights().items()}
        teach(network, teacher, kept, batches(fitting), math.ceil(len(fitting) / _BATCH))
    agree = (torch.cat([*answers(scored)]) == before).numpy()
    results = {
        **main_score(float(agree.mean()), interval(agree, np.arange(len(agree)))),
        "samples": len(scored),
        "evaluated_on": AGREEMENT + ("" if folder else ", on the run's images"),
        "prune_ratio": ratio,
        "pretrained": True,
    }
    built.network.to(dtype)
    ledger.seal_task(
        TaskRecord(name, classes, way, {k: own.to(dtype) for k, own in head.items()}, results=results)
    )
    return Pack(ledger.contents(), allow_import=True)


def _images(folder: str | None, data: TaskData) -> tuple[list[Item], list[Item]]:
    """Those to refit on, and those to score on."""
    if folder is None:
        log.warning(
            "pretrained_task has no `images`, so it is pruned on the run's own. It may then lose a few more "
            "points on the images that it was made for than its score shows."
        )
        items = [item for task in data.selected for item in task.splits["train"].items]
    else:
        require(Path(folder).is_dir(), f"pretrained_task.images must be a folder, and {folder} is none.")
        items = list(images_in(Path(folder)))
    require(len(items) >= _FEWEST, f"pretrained_task needs {_FEWEST} images or more, and found {len(items)}.")
    chosen = [items[n] for n in torch.randperm(len(items), generator=generator("published"))[:_MOST]]
    return [one for n, one in enumerate(chosen) if n % _SET_ASIDE], chosen[::_SET_ASIDE]

"""`inspect`, `predict` and `export`: the commands that work on a pack."""

import json
import sys
from argparse import Namespace
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from packlight.errors import listing, require
from packlight.files import as_given, user_path
from packlight.images.decoding import UnreadableImageError
from packlight.images.listing import composed, images_in
from packlight.inference.answers import Asking
from packlight.inference.labelling import Labeller
from packlight.inference.pack import Pack, load_pack, open_pack
from packlight.inference.routing import KNOWN_RATE, statistics_of
from packlight.pack.records import TaskRecord
from packlight.report.inspection import as_text, describe
from packlight.report.predictions import as_csv
from packlight.report.text import printable


def inspect(options: Namespace) -> None:
    found = describe(open_pack(options.pack), user_path(options.pack).stat().st_size)
    print(json.dumps(found, indent=2) if options.json else as_text(found))


def export(options: Namespace) -> None:
    pack, task = pack_and_task(options)
    wrote = f"Wrote task {task!r} to {options.out}"
    if not (small := pack.export(task, options.out, options.int8, options.standalone)):
        print(wrote, file=sys.stderr)
        return
    print(
        f"{wrote}: {len(small.model) / 1e6:.1f} MB, {small.share:.0%} of the float file. "
        f"{small.float_layers} of {small.layers} layers stay in float. It gives the float network's label "
        f"for {small.agreement:.1%} of {small.checked} images that it was not calibrated on.",
        file=sys.stderr,
    )


def predict(options: Namespace) -> None:
    """Print a line for each readable image and task. The status is 1 if anything was left out."""
    require(min(options.top_k, options.batch_size) >= 1, "--top-k and --batch-size must be 1 or more.")
    require(options.pick is None or options.pick >= 1, "--pick must be 1 or more.")
    require(options.pick is None or options.top_k >= 2, "--pick needs a --top-k of 2 or more.")
    pack, folder = load_pack(options.pack, options.allow_import), None
    require(not options.pick or len(options.task) < 2, "--pick chooses images for one task.")
    tasks = options.task or ([pack.named_or_only(None)] if options.pick else [])
    labeller = labeller_for(pack, tasks, options, options.top_k)
    if options.heat_maps is not None:
        (folder := Path(as_given(options.heat_maps))).mkdir(parents=True, exist_ok=True)
    found = {given: _images_at(given) for given in options.paths}
    empty = [given for given, paths in found.items() if not paths]
    if empty:
        print(f"packlight: no images in {listing(empty)}", file=sys.stderr)
    paths, failures = [path for paths in found.values() for path in paths], [*empty]

    def lines() -> Iterator[dict[str, Any]]:
        results, total = labeller.run(paths, options.batch_size), len(paths) * len(labeller.asked)
        for result in tqdm(results, total=total, unit="answer", disable=None):
            if isinstance(result, UnreadableImageError):
                failures.append(str(result))
                tqdm.write(f"packlight: {result}", file=sys.stderr)
            else:
                yield result

    chosen = labeller.picked([*lines()], options.pick) if options.pick else lines()
    whole = (labeller.with_heat_map(line, folder) if folder else line for line in chosen)
    targets = {name: own for name, own in labeller.targets.items() if name in tasks or not tasks}
    for text in (
        as_csv(whole, targets, options.top_k, bool(folder)) if options.csv else map(json.dumps, whole)
    ):
        if sys.stdout.isatty():
            tqdm.write(printable(text))  # Above the bar, not through it.
        else:
            print(text)
    require(not failures, f"{len(failures)} input(s) could not be read. The others are done.")


def labeller_for(pack: Pack, tasks: list[str], options: Namespace, top_k: int) -> Labeller:
    asking = asking_for(options, top_k)
    check_tasks(options, asking, [*map(pack.task, tasks)] or pack.contents.tasks)
    return Labeller(pack, tasks, options.device, asking)


def asking_for(options: Namespace, top_k: int) -> Asking:
    thresholds = {composed(name): score for name, score in options.threshold}
    require(len(thresholds) == len(options.threshold), "--threshold names a class twice.")
    return Asking(top_k, KNOWN_RATE if options.known_rate is None else options.known_rate, thresholds)


def check_tasks(options: Namespace, asking: Asking, tasks: Collection[TaskRecord]) -> None:
    """Refuse an option that would have no effect on these tasks."""
    asking.check_classes(tasks)
    require(
        options.known_rate is None or any(map(statistics_of, tasks)),
        "--known-rate needs statistics, and this task has none. Add them with `packlight calibrate`.",
    )


def _images_at(given: str) -> list[str]:
    path = as_given(given)
    return images_in(Path(path)) if Path(path).is_dir() else [path]


def pack_and_task(options: Namespace) -> tuple[Pack, str]:
    """The pack, and the task that --task names or that is its only one."""
    pack = load_pack(options.pack, options.allow_import)
    return pack, pack.named_or_only(options.task)

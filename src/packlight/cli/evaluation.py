"""`evaluate`: one task of a pack, or all of them without their names, on a labelled folder or table."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from packlight.cli.packs import as_given, labeller_for
from packlight.cli.reports import check_page_name
from packlight.data.labelled import Labelled
from packlight.data.layouts.reading import Choices
from packlight.data.unseen import read_for_scoring
from packlight.errors import require
from packlight.files import user_path, write_atomically
from packlight.images.decoding import UnreadableImageError
from packlight.inference.evaluation import score_predictions
from packlight.inference.labelling import Labeller
from packlight.inference.pack import load_pack
from packlight.inference.scores import TOP_K
from packlight.report.evaluation_page import render_evaluation
from packlight.report.evaluation_text import as_text
from packlight.report.text import printable


def evaluate(options: Namespace) -> int:
    """Print the scores of the readable images. The status is 1 if any was left out."""
    require(options.batch_size >= 1, "--batch-size must be 1 or more.")
    if options.html is not None:
        check_page_name("--html", options.html)
    pack, path = load_pack(options.pack, options.allow_import), Path(as_given(options.path))
    labeller = labeller_for(pack, options, TOP_K)
    task = labeller.task
    classes = list(
        dict.fromkeys(name for one in (pack.tasks if task is None else [task]) for name in pack.classes(one))
    )
    labels, split, _ = noted(
        read_for_scoring(
            path,
            [(t.classes, t.results) for t in pack.contents.tasks if task in (None, t.name)],
            options.split,
            Choices.of(options),
        )
    )
    source = f"the {split} split of {path}" if split else str(path)
    print(
        f"Scoring {'all tasks' if task is None else f'task {task!r}'} on {printable(source)}", file=sys.stderr
    )
    predictions = _predictions(labeller, list(labels), options.batch_size)
    evaluation = score_predictions(predictions, labels, classes)
    if options.html is not None:  # Before the text, whose reader may close the pipe.
        write_atomically(user_path(options.html), render_evaluation(evaluation, task or "all tasks", source))
    if options.json:
        print(json.dumps({"task": task, "split": split, **evaluation.to_dict()}))
    else:
        print(as_text(evaluation))
    if options.html is not None:
        print(f"Wrote the page to {options.html}", file=sys.stderr)
    failures = len(evaluation.unreadable)
    require(not failures, f"{failures} image(s) could not be read. The others are scored.")
    return 0


def noted(found: Labelled) -> Labelled:
    for note in found.notes:
        print(f"Note: {printable(note)}", file=sys.stderr)
    return found


def _predictions(
    labeller: Labeller, paths: list[str], batch_size: int
) -> Iterator[dict[str, Any] | UnreadableImageError]:
    results = labeller.run(paths, batch_size)
    for result in tqdm(results, total=len(paths), unit="image", leave=False, disable=None):
        if isinstance(result, UnreadableImageError):
            tqdm.write(f"packlight: {printable(str(result))}", file=sys.stderr)
        yield result

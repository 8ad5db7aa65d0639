"""`evaluate`: one task of a pack on a labelled folder or table."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from packlight.cli.packs import as_given, pack_and_task, usable_device
from packlight.cli.reports import check_page_name
from packlight.data.labelled import read_labelled
from packlight.errors import require
from packlight.files import user_path, write_atomically
from packlight.images.decoding import UnreadableImageError
from packlight.inference.evaluation import TOP_K, score_predictions
from packlight.inference.labelling import Labeller
from packlight.report.evaluation_page import render_evaluation
from packlight.report.evaluation_text import as_text
from packlight.report.text import printable


def evaluate(options: Namespace) -> int:
    """Print the scores of the readable images. The status is 1 if any was left out."""
    require(options.batch_size >= 1, "--batch-size must be 1 or more.")
    if options.html is not None:
        check_page_name("--html", options.html)
    (pack, task), path = pack_and_task(options), Path(as_given(options.path))
    labels, split = read_labelled(path, pack.classes(task), options.split)
    labeller = Labeller(pack, task, usable_device(options.device), TOP_K)
    source = f"the {split} split of {path}" if split else str(path)
    print(f"Scoring task {task!r} on {printable(source)}", file=sys.stderr)
    predictions = _predictions(labeller, list(labels), options.batch_size)
    evaluation = score_predictions(predictions, labels, pack.classes(task))
    if options.html is not None:  # Before the text, whose reader may close the pipe.
        write_atomically(user_path(options.html), render_evaluation(evaluation, task, source))
    if options.json:
        print(json.dumps({"task": task, "split": split, **evaluation.to_dict()}))
    else:
        print(as_text(evaluation))
    if options.html is not None:
        print(f"Wrote the page to {options.html}", file=sys.stderr)
    failures = len(evaluation.unreadable)
    require(not failures, f"{failures} image(s) could not be read. The others are scored.")
    return 0


def _predictions(
    labeller: Labeller, paths: list[str], batch_size: int
) -> Iterator[dict[str, Any] | UnreadableImageError]:
    results = labeller.run(paths, batch_size)
    for result in tqdm(results, total=len(paths), unit="image", leave=False, disable=None):
        if isinstance(result, UnreadableImageError):
            tqdm.write(f"packlight: {printable(str(result))}", file=sys.stderr)
        yield result

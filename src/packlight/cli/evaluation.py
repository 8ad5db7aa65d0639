"""`evaluate` and `review`: the commands that hold a pack against a labelled folder or table."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

from packlight.cli.packs import labeller_for, pack_and_task
from packlight.cli.reports import check_page_name
from packlight.data.layouts.reading import Choices
from packlight.errors import naming, require
from packlight.files import as_given, user_path, write_atomically
from packlight.inference.evaluation import Evaluator, counterpart
from packlight.inference.pack import load_pack
from packlight.inference.reviewing import review_images
from packlight.report.evaluation_page import render_evaluation
from packlight.report.evaluation_text import as_text
from packlight.report.review import review_page, review_text
from packlight.report.text import printable
from packlight.targets.classes import RANKED


def evaluate(options: Namespace) -> None:
    """Print the scores of the readable images. The status is 1 if any was left out."""
    require(options.batch_size >= 1, "--batch-size must be 1 or more.")
    if options.html is not None:
        check_page_name("--html", options.html)
    named = [] if options.task is None else [options.task]
    labeller = labeller_for(load_pack(options.pack, options.allow_import), named, options, RANKED)
    task, path = labeller.task, Path(as_given(options.path))
    evaluator = Evaluator(labeller, *(images := (str(path), options.split, Choices.of(options))))
    if options.against is not None:
        with naming(f"--against {options.against}"):
            other = load_pack(options.against, options.allow_import)
            evaluator.compare_with(
                Evaluator(labeller_for(other, counterpart(other, task), options, RANKED), *images)
            )
    print_notes(evaluator.notes)
    split = evaluator.split
    source = f"the {split} split of {path}" if split else str(path)
    print(
        f"Scoring {'all tasks' if task is None else f'task {task!r}'} on {printable(source)}", file=sys.stderr
    )
    evaluation = evaluator.run(options.batch_size)
    text = json.dumps(evaluator.scores(evaluation)) if options.json else as_text(evaluation)
    page = partial(render_evaluation, evaluation, task or "all tasks", source, labeller.predictor)
    _show(text, page, options.html, evaluation.unreadable)


def review(options: Namespace) -> None:
    if options.html is not None:
        check_page_name("--html", options.html)
    (pack, task), path = pack_and_task(options), Path(as_given(options.path))
    found = review_images(pack, task, path, Choices.of(options), options.device)
    print_notes(found.notes)
    text = json.dumps(found.to_dict()) if options.json else review_text(found)
    _show(text, partial(review_page, found, str(path)), options.html, found.unreadable)


def _show(text: str, page: Callable[[], str], file: str | None, unreadable: list[str]) -> None:
    for fault in unreadable:
        print(f"packlight: {printable(fault)}", file=sys.stderr)
    if file is not None:  # Before the text, whose reader may close the pipe.
        write_atomically(user_path(file), page())
    print(text)
    if file is not None:
        print(f"Wrote the page to {file}", file=sys.stderr)
    require(not unreadable, f"{len(unreadable)} image(s) could not be read. The others are scored.")


def print_notes(notes: list[str]) -> None:
    for note in notes:
        print(f"Note: {printable(note)}", file=sys.stderr)

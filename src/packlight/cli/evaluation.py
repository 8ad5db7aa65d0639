"""`evaluate`: one task of a pack, or all of them without their names, on a labelled folder or table."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from packlight.cli.packs import labeller_for
from packlight.cli.reports import check_page_name
from packlight.data.layouts.reading import Choices
from packlight.errors import require
from packlight.files import as_given, user_path, write_atomically
from packlight.inference.evaluation import RANKED, Evaluator
from packlight.inference.pack import load_pack
from packlight.report.evaluation_page import render_evaluation
from packlight.report.evaluation_text import as_text
from packlight.report.text import printable


def evaluate(options: Namespace) -> None:
    """Print the scores of the readable images. The status is 1 if any was left out."""
    require(options.batch_size >= 1, "--batch-size must be 1 or more.")
    if options.html is not None:
        check_page_name("--html", options.html)
    labeller = labeller_for(load_pack(options.pack, options.allow_import), options, RANKED)
    task, path = labeller.task, Path(as_given(options.path))
    evaluator = Evaluator(labeller, str(path), options.split, Choices.of(options))
    print_notes(evaluator.notes)
    split = evaluator.split
    source = f"the {split} split of {path}" if split else str(path)
    print(
        f"Scoring {'all tasks' if task is None else f'task {task!r}'} on {printable(source)}", file=sys.stderr
    )
    evaluation = evaluator.run(options.batch_size)
    for fault in evaluation.unreadable:
        print(f"packlight: {printable(fault)}", file=sys.stderr)
    if options.html is not None:  # Before the text, whose reader may close the pipe.
        write_atomically(user_path(options.html), render_evaluation(evaluation, task or "all tasks", source))
    print(json.dumps(evaluator.scores(evaluation)) if options.json else as_text(evaluation))
    if options.html is not None:
        print(f"Wrote the page to {options.html}", file=sys.stderr)
    failures = len(evaluation.unreadable)
    require(not failures, f"{failures} image(s) could not be read. The others are scored.")


def print_notes(notes: list[str]) -> None:
    for note in notes:
        print(f"Note: {printable(note)}", file=sys.stderr)

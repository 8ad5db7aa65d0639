"""`check`: what `fit` would make of some images, without training."""

import json
from argparse import Namespace
from collections import Counter
from pathlib import Path

from packlight.data.checks import describe, unreadable
from packlight.data.layouts.reading import Choices
from packlight.data.tasks import Selection, TaskSpec, select_tasks
from packlight.errors import require
from packlight.files import user_path
from packlight.report.data_text import as_text

_NAMED = 20  # The most unreadable files that the notes name.


def check(options: Namespace) -> int:
    tasks = {}
    for task in _selected(options):
        faults, found = unreadable(task), describe(task)
        if faults:
            found["notes"] += [
                f"{len(faults):,} file(s) are unreadable, which stops `fit`.",
                *faults[:_NAMED],
            ]
        tasks[task.name] = {**found, "unreadable": faults}
    print(json.dumps({"tasks": tasks}) if options.json else as_text(tasks, most=None))
    return 0


def _selected(options: Namespace) -> list[Selection]:
    choices = Choices.of(options)
    if options.config:
        from packlight.cli.training import data_for

        require(choices == Choices(), "with --config, settings such as `layout` go in the task's entry.")
        return data_for([*(f"--config={name}" for name in options.config), *options.fit_args]).select()
    require(options.paths, "give the paths to check, or --config.")
    names = {
        path: Path(user_path(path).resolve().name.removesuffix(".gz")).stem or path for path in options.paths
    }
    names |= {path: user_path(path).resolve().name or path for path in names if user_path(path).is_dir()}
    uses = Counter(names.values())
    specs = [
        TaskSpec(name if uses[name] == 1 else path, root=path, **vars(choices))
        for path, name in names.items()
    ]
    return select_tasks(specs, None)

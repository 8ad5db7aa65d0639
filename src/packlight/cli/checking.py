"""`check`: what `fit` would make of some images, without training."""

import json
from argparse import Namespace
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

from packlight.data.checks import describe, unreadable
from packlight.data.layouts.reading import Choices
from packlight.data.tasks import Selection, TaskSpec, select_tasks
from packlight.errors import PacklightError, require
from packlight.report.data_text import as_text
from packlight.runs.settings import task_entries

_NAMED = 20  # The most unreadable files that the notes name.


def check(options: Namespace) -> None:
    """Print what is found of each task. One that is refused gives the status 1, and stops no other."""
    tasks, errors = dict[str, Any](), dict[str, str]()
    for name, select in _readers(options).items():
        try:
            tasks |= {task.name: _checked(task) for task in select()}
        except PacklightError as error:
            errors[name] = str(error)
        except OSError as error:
            errors[name] = f"task {name!r}: {error.filename}: {error.strerror}"
    if options.json:
        print(json.dumps({"tasks": tasks, "errors": errors}))
    elif tasks:
        print(as_text(tasks, most=None), flush=True)
    require(not errors, "\n".join(errors.values()))


def _checked(task: Selection) -> dict[str, Any]:
    faults, found = unreadable(task), describe(task)
    if faults:
        found["notes"] += [f"{len(faults):,} file(s) are unreadable, which stops `fit`.", *faults[:_NAMED]]
    return {**found, "unreadable": faults}


def _readers(options: Namespace) -> dict[str, Callable[[], list[Selection]]]:
    """Return, by name, a function that selects the tasks of each path or entry of the config."""
    choices = Choices.of(options)
    if options.config:
        require(choices == Choices(), "with --config, settings such as `layout` go in the task's entry.")
        return _of_config([*(f"--config={name}" for name in options.config), *options.fit_args])
    require(options.paths, "give the paths to check, or --config.")
    specs = [TaskSpec(**entry, **vars(choices)) for entry in task_entries(options.paths)]
    return {spec.name: partial(select_tasks, [spec], None) for spec in specs}


def _of_config(args: list[str]) -> dict[str, Callable[[], list[Selection]]]:
    from packlight.cli.training import read_flags  # These import Lightning.
    from packlight.runs.config import Config

    data, readers = Config(read_flags(args)).build_data(), dict[str, Callable[[], list[Selection]]]()
    try:
        tasks = data.select()
    except (PacklightError, OSError):
        if data.arguments["order"] or len({spec.name for spec in data.specs}) < max(len(data.specs), 2):
            raise
    else:
        return {"config": lambda: tasks}
    for spec in data.specs:
        alone = copy(data)
        alone.specs = [spec]
        readers[spec.name] = alone.select
    return readers

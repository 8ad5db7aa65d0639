"""`fit`, `validate`, `test` and `study`: their flags become settings, which the library reads."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable

from lightning.pytorch.utilities.exceptions import SIGTERMException

from packlight.cli.help import show_help
from packlight.errors import require
from packlight.runs.config import Config
from packlight.runs.hardware import keep_freed_memory
from packlight.runs.messages import quiet_lightning
from packlight.runs.paths import with_tasks
from packlight.runs.placement import Placement
from packlight.runs.run import Run, execute
from packlight.runs.settings import FOLDER, Setting
from packlight.runs.studies import Study
from packlight.yaml_text import dump_yaml

_OTHER_NAMES = {"-c": "config", "--out": FOLDER}
# Flags without a value. Each prints something of the settings in place of training.
_PRINTERS: dict[str, Callable[[list[Setting]], str]] = {
    "--print_config": lambda settings: dump_yaml(Config(settings).as_dict()),
    "--plan": quiet_lightning()(lambda settings: json.dumps(Run("fit", settings).plan().to_dict(), indent=2)),
}


def train(command: str, args: list[str]) -> int:
    """Run `fit`, `validate` or `test`, and return its exit status."""
    show_help(command, args)
    settings = read_flags([arg for arg in args if arg not in _PRINTERS], takes_paths=command == "fit")
    placement = None
    if command == "fit":  # No config can hold these two.
        placement = Placement.of(dict(settings).get("jobs"), dict(settings).get("slurm"))
        settings = [one for one in settings if one[0] not in ("jobs", "slurm")]
    for flag in _PRINTERS.keys() & args:
        print(_PRINTERS[flag](settings).rstrip("\n"))
        return 0
    keep_freed_memory()
    try:
        execute(command, settings, placement)
    except SIGTERMException:  # Lightning would exit with status 0.
        print("packlight: terminated. --ckpt_path with the run's last.ckpt continues it.", file=sys.stderr)
        return 143
    return 0


def study(options: Namespace) -> None:
    variants = options.methods, options.ratios, options.keep_first
    own = Study(options.kind, read_flags(options.fit_args), options.out, *variants)
    keep_freed_memory()
    own.run(options.seeds, Placement.of(options.jobs, options.slurm))


def read_flags(args: list[str], takes_paths: bool = False) -> list[Setting]:
    """The settings that `--NAME VALUE` and `--NAME=VALUE` give. Any other word is the path of a task."""
    settings, paths, rest = list[Setting](), [], iter(args)
    for arg in rest:
        if not arg.startswith("-"):
            require(takes_paths, f"{arg!r} is neither a flag nor the value of one.")
            paths.append(arg)
            continue
        flag, has_value, value = arg.partition("=")
        if not has_value:
            value = next(rest, "--")
            require(
                not value.startswith("--"), f"{flag} needs a value. `packlight fit --help` lists the flags."
            )
        settings.append((_OTHER_NAMES.get(flag, flag.lstrip("-")), None if value == "null" else value))
    return with_tasks(settings, paths) if paths else settings

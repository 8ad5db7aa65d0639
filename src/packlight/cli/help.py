"""`--model.help`, `--data.help` and the like: every setting of a section."""

import sys
import textwrap

from lightning.pytorch import Trainer

from packlight.data.datamodule import TaskData
from packlight.runs.config import DEFAULT_METHOD, method_class
from packlight.runs.trainer_cli import TrainerCLI
from packlight.runs.values import clear_errors, new_parser, parameters_of
from packlight.training.module import TaskModule
from packlight.training.trainer_settings import REFUSED


def show_help(command: str, args: list[str]) -> None:
    """If the arguments ask for a section's help, print it and exit."""
    for index, arg in enumerate(args):
        flag, _, topic = arg.partition("=")
        if flag.startswith("--") and flag.endswith(".help"):
            topics = [topic] if topic else [one for one in args[index + 1 : index + 2] if one[:1] != "-"]
            with clear_errors():
                _show(command, flag, topics)
            sys.exit(0)


def _show(command: str, flag: str, topics: list[str]) -> None:
    parser = new_parser(prog=f"packlight {command}", usage="", print_config=None)
    parser.add_class_arguments(TaskData, "data", fail_untyped=False)
    if flag == "--data.help":
        print(parser.format_help().partition("\n\n")[2])
    elif flag == "--trainer.help":
        flags = " ".join(f"--trainer.{name}" for name in parameters_of(Trainer) if name not in REFUSED)
        print("--trainer takes the arguments of Lightning's Trainer:")
        print(textwrap.fill(flags, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False))
    elif flag == "--model.help":
        method = method_class(topics[0] if topics else DEFAULT_METHOD)
        parser.add_subclass_arguments(TaskModule, "model", default=DEFAULT_METHOD, fail_untyped=False)
        parser.parse_args([flag, f"{method.__module__}.{method.__name__}"])
    else:
        (TrainerCLI([]).parser if flag.startswith("--trainer.") else parser).parse_args([flag, *topics])

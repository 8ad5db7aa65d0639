"""The help of `fit`, `validate` and `test`."""

import sys
import textwrap

from lightning.pytorch import Trainer

import packlight
from packlight.data.datamodule import TaskData
from packlight.runs.config import DEFAULT_METHOD, method_class
from packlight.runs.trainer_cli import TrainerCLI
from packlight.runs.values import clear_errors, new_parser, parameters_of
from packlight.training.module import TaskModule

_FIT = """\
usage: packlight fit [PATH ...] [--out DIR] [--SETTING VALUE ...]

Train a task for each PATH, named after it: a folder, a table or an archive of labelled images.
They share a pretrained DINOv2 at 112 pixels. With no PATH and no config, train three digit tasks.

common settings:
  --out DIR                 the run's folder (default: a new one under runs/)
  --config FILE             settings in YAML, or a name from `packlight configs`; later ones win
  --model.backbone NAME     another network; a name like resnet18.a1_in1k is pretrained
  --plan                    print how the run would train, as JSON, and train nothing
  --model.steps N           about how many steps each task trains for
  --model.epochs N          or how many passes over its images
  --model.lr RATE           the learning rate
  --model.pack FILE         a pack to add the tasks to
  --data.image_size N       the side of the network's input, in pixels
  --data.batch_size N       the most images in a batch
  --ckpt_path FILE          a run's last.ckpt, to resume it
  --jobs N                  train N tasks on a base side by side; auto is one a GPU or core
  --slurm SETTINGS          send those jobs to SLURM, like '{partition: gpu}'
"""
_SCORING = "usage: packlight {} --ckpt_path RUN/last.ckpt [--SETTING VALUE ...]\n"
_REFUSED = ("max_steps", "min_steps", "val_check_interval", "overfit_batches")


def show_help(command: str, args: list[str]) -> None:
    """If the arguments ask for help, print it and exit."""
    for index, arg in enumerate(args):
        flag, _, topic = arg.partition("=")
        if flag in ("-h", "--help") or (flag.startswith("--") and flag.endswith(".help")):
            topics = [topic] if topic else [one for one in args[index + 1 : index + 2] if one[:1] != "-"]
            with clear_errors():
                _show(command, flag, topics)
            sys.exit(0)


def _show(command: str, flag: str, topics: list[str]) -> None:
    parser = new_parser(prog=f"packlight {command}", usage="", print_config=None)
    parser.add_argument("-c", "--config", action="config", help="A file of settings.")
    parser.add_argument("--print_config", action="store_true", help="Print every setting, and exit.")
    parser.add_argument("--seed_everything", type=bool | int, default=0, help="The seed of the run.")
    parser.add_argument("--ckpt_path", type=str | None, help="A run's last.ckpt, to resume or score.")
    parser.add_subclass_arguments(TaskModule, "model", default=DEFAULT_METHOD, fail_untyped=False)
    parser.add_class_arguments(TaskData, "data", fail_untyped=False)
    for name in packlight.__all__:
        getattr(packlight, name)  # Imported, so that the help lists every method.
    if flag == "--model.help":
        method = method_class(topics[0] if topics else DEFAULT_METHOD)
        topics = [f"{method.__module__}.{method.__name__}"]
    if flag not in ("-h", "--help", "--trainer.help"):
        (TrainerCLI([]).parser if flag.startswith("--trainer.") else parser).parse_args([flag, *topics])
    flags = " ".join(f"--trainer.{name}" for name in parameters_of(Trainer) if name not in _REFUSED)
    print(_FIT if command == "fit" else _SCORING.format(command))
    print(parser.format_help().partition("\n\n")[2])
    print("--trainer takes the arguments of Lightning's Trainer:")
    print(textwrap.fill(flags, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False))

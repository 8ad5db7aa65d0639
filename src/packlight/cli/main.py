"""The entry point. It imports no torch, so that help and usage errors come at once."""

import argparse
import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from packlight.cli.usage import usage
from packlight.errors import PacklightError
from packlight.runs.messages import shown

TRAINING_COMMANDS = {
    "fit": "train a task for each PATH; with no arguments, three digit tasks",
    "validate": "score a checkpoint on the validation images",
    "test": "score a checkpoint on the test images",
}
_HOMES = {"configs": "shipped", "report": "reports", "study": "training", "evaluate": "evaluation"}
_HOMES |= {"review": "evaluation", "serve": "serving", "check": "checking"}
_HOMES |= dict.fromkeys(["remove", "extract", "rename", "merge"], "edits")
_HOMES |= dict.fromkeys(["calibrate", "add-class"], "amendments")
# How long an idle thread spins before it sleeps. OpenMP's own 300,000 makes runs that share cores crawl.
SPINS = "500"
_READING = {
    "layout": "classes, splits, splits_in_classes, inner_classes or file_names",
    "images": "only the images in this folder, or that match this pattern",
    "table": "the table within PATH that has the labels",
    **{f"{role}-column": f"the table's column of {role}s" for role in ("path", "label", "split", "group")},
    "group-pattern": "a regular expression whose first brackets match an image's group in its path",
}


@shown()
def main(argv: Sequence[str]) -> int:
    """Run one command and return its exit status."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # For a user's factory beside their config.
    try:
        if argv and argv[0] in TRAINING_COMMANDS:
            if not {"-h", "--help"}.isdisjoint(argv):
                print(usage(argv[0]), end="")
                sys.exit(0)
            from packlight.cli.training import train

            return train(argv[0], list(argv[1:]))
        # After `check --config`, a bare word is the value of one of fit's flags.
        parser = _parser(with_paths=not any(arg.partition("=")[0] == "--config" for arg in argv))
        options, unknown = parser.parse_known_args(argv)
        options.fit_args = unknown
        if options.fit_args and not (options.command == "study" or getattr(options, "config", None)):
            parser.error(f"unrecognized arguments: {' '.join(options.fit_args)}")
        module = import_module(f"packlight.cli.{_HOMES.get(options.command, 'packs')}")
        getattr(module, options.command.replace("-", "_"))(options)
        sys.stdout.flush()  # Here, where a full disk or a closed pipe can still be reported.
        return 0
    except BrokenPipeError:  # As after `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except PacklightError as error:
        return _fail(str(error))
    except OSError as error:
        if error.strerror is None:
            raise
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else error.strerror)
    except KeyboardInterrupt as interrupt:
        if argv and argv[0] in ("fit", "study"):
            advice = str(interrupt) or "The same command starts it again."
            print(f"\npacklight: interrupted. {advice}", file=sys.stderr)
        return 130


def run() -> None:
    """The console script."""
    if "OMP_WAIT_POLICY" not in os.environ:  # OpenMP reads this once, when torch is imported.
        os.environ.setdefault("GOMP_SPINCOUNT", SPINS)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the terminal cannot show is no reason to fail.
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.argv[1:2] == ["predict"]:  # Most of its start is imports.
        gc.set_threshold(1_000_000)
        atexit.register(gc.freeze)
        if "--allow-import" not in sys.argv:  # timm imports W&B if it can. Only a user's code could need it.
            sys.modules["wandb"] = None  # type: ignore[assignment]
    sys.exit(main(sys.argv[1:]))


def _fail(message: str) -> int:
    print(f"packlight: error: {message}", file=sys.stderr)
    return 1


def _class_and_score(text: str) -> tuple[str, float]:
    name, _, score = text.rpartition("=")
    with suppress(ValueError):
        if name:
            return name, float(score)
    raise argparse.ArgumentTypeError(f"expected a class and a score, like defective=0.2, not {text!r}")


class _Once(argparse.Action):
    """Refuses a repeat, of which argparse would keep only the last."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"this command takes one {option_string}")
        setattr(namespace, self.dest, values)


def _parser(with_paths: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="packlight",
        description="Pack many image tasks into one network without changing any earlier task.",
        epilog="`packlight COMMAND --help` lists a command's options.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in TRAINING_COMMANDS.items():
        commands.add_parser(name, help=summary)

    def add(name: str, summary: str, **options: Any) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, **options)

    def on_a_pack(name: str, summary: str, one_task: bool) -> argparse.ArgumentParser:
        command = add(name, summary)
        command.add_argument("pack", metavar="PACK", help="a run's pack.safetensors")
        if one_task:
            without = (
                ". Without it, each image's task is found" if name == "evaluate" else ", if there are several"
            )
            command.add_argument("--task", action=_Once, help=f"the task's name{without}")
        if one_task or name in ("predict", "serve"):
            command.add_argument(
                "--allow-import", action="store_true", help="let the pack import the factory that it names"
            )
        return command

    inspect = on_a_pack("inspect", "show a pack's tasks, accuracy, ownership, seals and size", False)
    inspect.add_argument("--json", action="store_true", help="print JSON in place of tables")
    predict = on_a_pack("predict", "print a JSON line with the labels of each image", False)
    predict.add_argument(
        "--task",
        action="append",
        default=[],
        help="a task to ask; may repeat. Without it, each image's is found",
    )
    predict.add_argument(
        "--csv", action="store_true", help="print a table for a spreadsheet in place of JSON"
    )
    predict.add_argument("paths", metavar="PATH", nargs="+", help="image files, or folders to search")
    predict.add_argument(
        "--heat-maps", metavar="DIR", help="write each image there, with where its label shows"
    )
    predict.add_argument(
        "--pick", type=int, metavar="N", help="print only the N that are most worth labelling"
    )
    serve = on_a_pack("serve", "answer HTTP requests for any of a pack's tasks, and show a page", False)
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", type=int, default=8000, help="0 takes any free port (default: 8000)")
    serve.add_argument(
        "--api-key", metavar="KEY", help="require it in the header X-API-Key (default: $PACKLIGHT_API_KEY)"
    )
    serve.add_argument("--no-api-key", action="store_true", help="listen beyond loopback without a key")
    serve.add_argument(
        "--allow-host", action="append", default=[], metavar="NAME", help="answer to this name; may repeat"
    )
    for command in (predict, serve):
        command.add_argument("--top-k", type=int, default=5, help="how many labels to list (default: 5)")
    evaluate = on_a_pack("evaluate", "score a task or a whole pack on labelled images", True)
    review = on_a_pack("review", "find wrong labels and near copies among a task's training images", True)
    for command in (evaluate, review):
        command.add_argument("path", metavar="PATH", help="a folder of class folders, or a table of labels")
        command.add_argument("--json", action="store_true", help="print JSON in place of tables")
        command.add_argument("--html", metavar="FILE", help="also write a page that shows the mistakes")
    evaluate.add_argument("--against", metavar="PACK", help="say whether another pack is better or worse")
    evaluate.add_argument(
        "--split", choices=["train", "val", "test"], help="which split of PATH, if it has several"
    )
    for command in (predict, evaluate):
        command.add_argument("--batch-size", type=int, default=64, help="images in a batch (default: 64)")
    for command in (predict, evaluate, serve):
        command.add_argument(
            "--known-rate",
            type=float,
            metavar="RATE",
            help="the share of a task's own unseen images that count as known (default: 0.95)",
        )
        command.add_argument(
            "--threshold",
            type=_class_and_score,
            action="append",
            default=[],
            metavar="CLASS=SCORE",
            help="answer this class exactly when its score reaches this; may repeat",
        )
    calibrate = on_a_pack("calibrate", "add the statistics that find a task and calibrate its scores", True)
    calibrate.add_argument("path", metavar="PATH", help="the task's training images: a folder or a table")
    add_class = on_a_pack("add-class", "add classes to a task, without its old images", True)
    add_class.add_argument("path", metavar="PATH", help="one class's folder, a folder of them, or a table")
    for command in (predict, evaluate, review, serve, calibrate, add_class):
        command.add_argument("--device", default="cpu", help="a torch device, such as cuda (default: cpu)")
    summary = "show the layout, classes, counts and faults of some images, without training"
    check = add("check", summary, allow_abbrev=False)
    if with_paths:
        check.add_argument(
            "paths", metavar="PATH", nargs="*", help="a folder, table or archive for each task"
        )
    check.add_argument(
        "--config", action="append", default=[], help="check a config's tasks; it takes fit's flags"
    )
    check.add_argument("--json", action="store_true", help="print JSON in place of text")
    for command in (check, evaluate, review, calibrate, add_class):
        reading = command.add_argument_group("to choose between readings of PATH")
        for name, text in _READING.items():
            reading.add_argument(f"--{name}", help=text)
    check.add_argument("--target", help="what the tasks predict: class, labels, number or normal")
    remove = on_a_pack("remove", "write a pack without some tasks", False)
    extract = on_a_pack("extract", "write a pack with only some tasks", False)
    for command in (remove, extract):
        command.add_argument("--task", required=True, action="append", metavar="NAME", help="may repeat")
    extract.add_argument(
        "--without-base", action="store_true", help="leave out the base; merge joins it to one again"
    )
    rename = on_a_pack("rename", "write a pack in which a task has another name", False)
    rename.add_argument("--task", required=True, action=_Once, metavar="NAME", help="its name now")
    rename.add_argument("--to", required=True, metavar="NAME", help="its new name")
    merge = add("merge", "write a pack with the tasks of several packs on one base")
    merge.add_argument("packs", metavar="PACK", nargs="+", help="packs, with or without their base")
    merge.add_argument("--replace", action="store_true", help="a later task replaces one of the same name")
    for command in (remove, extract, rename, merge, calibrate, add_class):
        command.add_argument(
            "--out", required=True, metavar="FILE", help="the new pack; it may be PACK itself"
        )
    export = on_a_pack("export", "write one task as a dense network that needs no packlight", True)
    export.add_argument("--out", required=True, metavar="FILE", help="a .safetensors or .onnx file")
    export.add_argument("--int8", metavar="IMAGES", help="quantise the ONNX file on this folder of images")
    export.add_argument(
        "--standalone",
        action="store_true",
        help="an ONNX file that takes any image, and gives predict's scores",
    )
    report = add("report", "write one HTML page for one run or many")
    report.add_argument("runs", metavar="RUN", nargs="+", help="run folders, or folders that hold runs")
    report.add_argument(
        "--out",
        default="report.html",
        metavar="FILE",
        help="the page, or a .csv or .tex table (default: report.html)",
    )
    study = add(
        "study",
        "compare task orders, pruning ratios or methods over seeds, and report on them",
        epilog="Other arguments, such as --config, go to each fit. The same command continues a study.",
        allow_abbrev=False,
    )
    study.add_argument("kind", choices=["order", "ratio", "methods"])
    study.add_argument("--out", metavar="FOLDER", help="where the runs go (default: runs/KIND)")
    study.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="(default: 0 1 2)")
    study.add_argument("--ratios", type=float, nargs="+", help="for ratio (default: 0.5 0.75 0.9)")
    study.add_argument(
        "--methods", nargs="+", metavar="NAME", help="for methods: names, or classes' import paths"
    )
    study.add_argument("--keep-first", action="store_true", help="for order: the first task stays first")
    study.add_argument("--jobs", metavar="N", help="run this many fits side by side, or auto")
    study.add_argument("--slurm", metavar="SETTINGS", help="run them on SLURM, like '{partition: gpu}'")
    configs = commands.add_parser("configs", help="list the shipped configs, or print one")
    configs.add_argument("name", nargs="?", metavar="NAME")
    return parser

"""The entry point. It imports no torch, so that help and usage errors come at once."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from packlight.errors import PacklightError

TRAINING_COMMANDS = {
    "fit": "train; with no arguments, pack three digit tasks into one network",
    "validate": "score a checkpoint on the validation images",
    "test": "score a checkpoint on the test images",
}


def main(argv: Sequence[str]) -> int:
    """Run one command and return its exit status."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # For a user's factory beside their config.
    try:
        if argv and argv[0] in TRAINING_COMMANDS:
            from packlight.cli.training import train

            return train(argv[0], list(argv[1:]))
        _parser().parse_args(argv)
        return 0
    except PacklightError as error:
        return _fail(str(error))
    except OSError as error:
        if error.strerror is None:
            raise
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else error.strerror)
    except KeyboardInterrupt:
        return 130


def run() -> None:
    """The console script."""
    handler = logging.StreamHandler()
    logger = logging.getLogger("packlight")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if os.environ.get("LOCAL_RANK", "0") == "0" else logging.ERROR)
    logger.propagate = False
    sys.exit(main(sys.argv[1:]))


def _fail(message: str) -> int:
    print(f"packlight: error: {message}", file=sys.stderr)
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="packlight",
        description="Pack many image tasks into one network without changing any earlier task.",
        epilog="`packlight COMMAND --help` lists a command's options.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in TRAINING_COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser

"""What a run shows of logs and warnings. Each function puts the caller's settings back afterwards."""

import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module

output = logging.getLogger("packlight.output")  # What was found and scored. It goes to standard output.

# Warnings about things that packlight does on purpose, or that only Lightning can change.
_NOT_ACTIONABLE = (
    r"Found \d+ module\(s\) in eval mode|The number of training batches"
    r"|You're resuming from a checkpoint that ended before|It is recommended to use `self.log\("
    r"|`isinstance\(treespec, LeafSpec\)`"
)


class _Printer(logging.Handler):
    """Prints once for each machine. A forked rank learns its number late, so each line asks for it."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR or os.environ.get("LOCAL_RANK", "0") == "0":
            print(
                self.format(record), file=sys.stdout if record.name == output.name else sys.stderr, flush=True
            )


@contextmanager
def shown() -> Iterator[None]:
    """Print `output`, and packlight's other logs unless the caller has a handler for them."""
    ours = logging.getLogger("packlight")
    with warnings.catch_warnings(), ExitStack() as afterwards:
        # Pillow remarks on odd EXIF blocks and large images without naming the file. Both are handled.
        warnings.filterwarnings("ignore", module="PIL")
        afterwards.callback(ours.setLevel, ours.level)
        ours.setLevel(ours.level or logging.INFO)
        for logger in [output] * (not output.handlers) + [ours] * (not ours.hasHandlers()):
            logger.addHandler(printer := _Printer())
            afterwards.callback(logger.removeHandler, printer)
            afterwards.callback(setattr, logger, "propagate", logger.propagate)
            logger.propagate = False
        yield


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's tips, and those of its warnings that a user cannot act on."""
    with warnings.catch_warnings(), ExitStack() as afterwards:
        import_module("lightning.pytorch")  # It sets the levels of its loggers on import.
        warnings.filterwarnings("ignore", _NOT_ACTIONABLE)
        for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
            afterwards.callback(logger.setLevel, logger.level)
            logger.setLevel(max(logger.level, logging.WARNING))
        yield


@contextmanager
def on_ctrl_c(advice: Callable[[], str]) -> Iterator[None]:
    """Make Ctrl-C raise a KeyboardInterrupt that says how to go on."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except KeyboardInterrupt:
        raise KeyboardInterrupt(advice()) from None
    except SystemExit as stop:  # Lightning answers Ctrl-C by ignoring further ones, and exits with status 1.
        if not isinstance(stop.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, handler)
        raise KeyboardInterrupt(advice()) from None

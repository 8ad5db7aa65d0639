"""What the commands show of logs and warnings."""

import logging
import os
import warnings

# Warnings about things that packlight does on purpose, or that only Lightning can change.
_NOT_ACTIONABLE = (
    r"Found \d+ module\(s\) in eval mode|The number of training batches|LightningCLI's args parameter"
    r"|You're resuming from a checkpoint that ended before|It is recommended to use `self.log\("
    r"|`isinstance\(treespec, LeafSpec\)`"
)


def show_notices() -> None:
    """Print packlight's log, once for each machine."""
    handler, logger = logging.StreamHandler(), logging.getLogger("packlight")
    # Asked for each line, because a forked rank learns its number later.
    handler.addFilter(lambda line: line.levelno >= logging.ERROR or os.environ.get("LOCAL_RANK", "0") == "0")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # Pillow remarks on odd EXIF blocks and large images without naming the file. Both are handled.
    warnings.filterwarnings("ignore", module="PIL")


def quieten_lightning() -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", _NOT_ACTIONABLE)

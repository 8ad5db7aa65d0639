"""A fit that runs in a process of its own, and is started again until it is finished."""

import sys
from dataclasses import dataclass
from pathlib import Path

from packlight.results import run_files


@dataclass(frozen=True)
class Fit:
    """`config` is the file with all of its settings, and `name` is for messages."""

    name: str
    folder: Path
    config: Path

    def command(self) -> list[str]:
        """The command that starts it, or that resumes it."""
        args = ["fit", "--config", self.config, "--out", self.folder]
        if run_files.has_trained(self.folder):
            args += ["--ckpt_path", self.folder / run_files.LAST_CHECKPOINT]
        return [sys.executable, "-m", "packlight", *map(str, args)]

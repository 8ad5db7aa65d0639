"""A fit that another command starts, and starts again until it is finished."""

from dataclasses import dataclass
from pathlib import Path

from packlight.report import run_files


@dataclass(frozen=True)
class Fit:
    """`args` are those of `packlight fit`, without the folder. `name` is for messages."""

    name: str
    folder: Path
    args: list[str]

    @property
    def has_trained(self) -> bool:
        return any(
            (self.folder / name).exists() for name in (run_files.RESULTS, run_files.METRICS, run_files.PACK)
        )

    def command(self) -> list[str]:
        """The arguments that start it, or that resume it."""
        resume = ["--ckpt_path", str(self.folder / run_files.LAST_CHECKPOINT)] if self.has_trained else []
        return ["fit", *self.args, "--trainer.default_root_dir", str(self.folder), *resume]

"""Reads the records of a study, and of a run with jobs, that commit 8ff319b or an earlier one began.

Their fits that have a checkpoint end as that release would have ended them. The others get today's plan.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from packlight.runs.divided_run import TaskImages, images_by_task
from packlight.runs.run_folder import JOBS_RECORD, read_record
from packlight.runs.settings import Setting, model_and_data
from packlight.training.arguments import Arguments
from packlight.training.module import TaskModule
from packlight.training.settings import is_pretrained
from packlight.yaml_text import parse_yaml

RECORD_VERSION = 2


def study_settings(record: dict[str, Any]) -> list[Setting]:
    """Return the settings in a study.json. Format 1 has flags, with each config file as JSON text."""
    if record["format_version"] > 1:
        return record["settings"]
    flags = [("--config" if flag == "-c" else flag, text) for flag, text in record["settings"]]
    settings = model_and_data(
        (flag[2:], parse_yaml(text, "study.json") if flag == "--config" or text == "null" else text)
        for flag, text in flags
        if flag.startswith("--")
    )
    given = dict(settings)
    by_name = Arguments(backbone=given.get("model.backbone"), pretrained=None)
    if given.get("model.pretrained") is None and is_pretrained(by_name):  # A weights tag was not enough then.
        settings.append(("model.pretrained", False))
    return settings


def earlier_images(folder: Path, module: TaskModule, trainer: Trainer) -> dict[str, TaskImages]:
    """Return the images of each task that an earlier release may have begun here, as it held them out.

    `module` is prepared for `fit`, and is of no further use.
    """
    record = read_record(folder / JOBS_RECORD) if (folder / JOBS_RECORD).exists() else {"earlier": []}
    earlier = set(record["fingerprints"] if record.get("format_version") == 1 else record["earlier"])
    if not earlier:
        return {}
    module.run_plan = replace(module.run_plan, holds_out_by_content=False)
    module.prepare(trainer, module.data, "fit")
    return {task: images for task, images in images_by_task(module).items() if task in earlier}

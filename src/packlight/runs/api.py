"""`packlight.fit` and `packlight.study`. They import torch and Lightning only once they are called."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from packlight.results.run_files import PACK
from packlight.runs.messages import quiet_lightning, shown
from packlight.runs.settings import FOLDER, Setting, flattened

if TYPE_CHECKING:
    from packlight.inference.pack import Pack
    from packlight.report.runs import Run

Folder = str | os.PathLike[str]
_OTHER_NAMES = {"seed": "seed_everything", "method": "model", "data": "data", "trainer": "trainer"}


def fit(
    tasks: Any = None,
    out: Folder | None = None,
    *,
    jobs: int | str | None = None,
    slurm: Mapping[str, Any] | None = None,
    **settings: Any,
) -> "Pack | None":
    """Train as `packlight fit` does, and return the pack.

    Args:
        tasks: A path, an entry of `data.tasks`, or a list of those. A path's task is named after it.
            They train on the default pretrained base, unless a setting names another start.
        out: The run's folder. None is a new one under `runs/`.
        jobs: Train this many tasks side by side.
        slurm: Send those jobs to SLURM, with these parameters of submitit.
        settings: Any setting of the model, the data or the trainer, such as `steps=100`. Also `method` (a
            class or its import path), `config` (a file or a list of them), `seed`, and `ckpt_path` to resume.

    Returns:
        None if this process wrote no `pack.safetensors`: it stopped before a task was finished, it is not
        the first rank, or the method writes a pack for each task.
    """
    with _leaving_no_trace():
        from packlight.inference.pack import load_pack
        from packlight.runs.placement import Placement
        from packlight.runs.run import execute

        given = _named(tasks, settings) + ([] if out is None else [(FOLDER, out)])
        folder = execute("fit", given, Placement.of(jobs, slurm))
        if not (folder and (folder / PACK).exists()):
            return None
        backbone = dict(flattened(one for one in given if one[0] != "config")).get("model.backbone")
        # The run has just built this backbone, so the pack may import it.
        return load_pack(folder / PACK, True, None if isinstance(backbone, str | os.PathLike) else backbone)


def study(
    kind: str,
    tasks: Any = None,
    out: Folder | None = None,
    *,
    seeds: Sequence[int] = (0, 1, 2),
    methods: Sequence[str | type] | None = None,
    ratios: Sequence[float] | None = None,
    keep_first: bool = False,
    jobs: int | str | None = None,
    slurm: Mapping[str, Any] | None = None,
    **settings: Any,
) -> list["Run"]:
    """Compare `methods`, `order` or `ratio` as `packlight study` does, and return the runs.

    `tasks`, `jobs`, `slurm` and `settings` are as for `fit`.
    """
    with _leaving_no_trace():
        from packlight.runs.placement import Placement
        from packlight.runs.studies import Study

        own = Study(kind, _named(tasks, settings), out, methods, ratios, keep_first)
        return own.run(seeds, Placement.of(jobs, slurm))


def _named(tasks: Any, keywords: dict[str, Any]) -> list[Setting]:
    """Keywords under their full names. Configs come first, so that the others win over them."""
    from packlight.runs.config import setting_names
    from packlight.runs.paths import with_tasks

    configs = keywords.pop("config", [])
    settings = [("config", one) for one in (configs if isinstance(configs, list | tuple) else [configs])]
    known = {name.rpartition(".")[2]: name for name in setting_names()} | _OTHER_NAMES
    named = [(known.get(key, key if "." in key else f"model.{key}"), keywords[key]) for key in keywords]
    settings += sorted(named, key=lambda one: one[0] != "model")
    return settings if tasks is None else with_tasks(settings, tasks)


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Show only packlight's output, and put back the caller's random generators and Lightning's seed."""
    with shown(), quiet_lightning():
        from packlight.seeds import seeded_everywhere

        before = {name: os.environ.get(name) for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")}
        try:
            with seeded_everywhere("fit"):
                yield
        finally:
            for name in before:
                os.environ.pop(name, None)
            os.environ |= {name: value for name, value in before.items() if value is not None}

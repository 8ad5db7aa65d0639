"""A study: many runs of one config, over seeds. The same call continues one that was stopped."""

import gc
import json
import logging
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from itertools import chain
from typing import Any

import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException

from packlight.errors import PacklightError, listing, require
from packlight.files import user_path, write_atomically
from packlight.report.runs import Run as FinishedRun
from packlight.report.runs import load_run, load_runs
from packlight.results import run_files
from packlight.runs.config import Config, method_class
from packlight.runs.job import Fit
from packlight.runs.jobs import Jobs
from packlight.runs.messages import on_ctrl_c, output, quiet_lightning
from packlight.runs.migration import RECORD_VERSION, study_settings
from packlight.runs.placement import Placement
from packlight.runs.reports import write_report
from packlight.runs.run import Run, execute
from packlight.runs.run_folder import read_record, require_same_settings
from packlight.runs.settings import FOLDER, Setting, flattened, model_and_data
from packlight.runs.values import plain
from packlight.training.callbacks.locking import locked
from packlight.yaml_text import dump_yaml

log = logging.getLogger(__name__)

Variants = dict[str, dict[str, Any]]  # By its name, the settings in which each variant differs.
RATIOS = (0.5, 0.75, 0.9)
METHODS: Variants = {
    "packnet-frozen": {"model": "PackNetTask", "model.norm": "frozen", "model.prune_steps": 1},
    "packnet-per-task": {"model": "PackNetTask", "model.norm": "per_task", "model.prune_steps": 1},
    "packnet-frozen-gradual": {"model": "PackNetTask", "model.norm": "frozen", "model.prune_steps": 8},
    "packnet-per-task-gradual": {"model": "PackNetTask", "model.norm": "per_task", "model.prune_steps": 8},
    "classifier-only": {"model": "ClassifierOnly"},
    "individual": {"model": "IndividualNetworks"},
    "joint": {"model": "JointTraining"},
    "lwf": {"model": "LwF"},
    "fine-tune": {"model": "FineTune"},
}


class Study:
    """The variants of one kind of study, and the folder that their runs go into."""

    def __init__(
        self,
        kind: str,
        settings: Iterable[Setting],
        out: str | os.PathLike[str] | None = None,
        methods: Sequence[str | type] | None = None,
        ratios: Sequence[float] | None = None,
        keep_first: bool = False,
    ) -> None:
        require(
            kind in ("methods", "order", "ratio"), f"a study is of methods, order or ratio, not {kind!r}."
        )
        self._folder, settings = user_path(out or f"runs/{kind}"), list(settings)
        for name in ("seed_everything", FOLDER, "ckpt_path"):
            require(name not in dict(settings), f"a study sets --{name} itself. Use --seeds and --out.")
        for flag, its_kind, given in (
            ("methods", "methods", methods),
            ("ratios", "ratio", ratios),
            ("keep-first", "order", keep_first),
        ):
            require(not given or kind == its_kind, f"--{flag} is for `study {its_kind}`.")
        self._kind, self._shared, self._unfinished = kind, flattened(settings), list[str]()
        if kind == "methods":
            self._variants = _methods(methods or list(METHODS))
        elif kind == "ratio":
            self._variants = _ratios(ratios or RATIOS)
        else:
            tasks = Config(self._shared).build_data().select()
            self._variants = _rotations([task.name for task in tasks], keep_first)

    @quiet_lightning()
    def run(self, seeds: Sequence[int], placement: Placement | None = None) -> list[FinishedRun]:
        """Finish every run and write the report. A run that does not finish is an error, after the report."""
        require(seeds, "a study needs a seed or more.")
        configs = {name: Config([*self._shared, *own.items()]) for name, own in self._variants.items()}
        apart = bool(placement) or any(map(_needs_processes, configs.values()))
        for config in configs.values():
            config.require_plain("a study's fits", in_this_process=not apart)
        if placement:
            placement.check_folder(self._folder)
            first = [*self._shared, *next(iter(self._variants.values())).items(), (FOLDER, self._folder)]
            Run("fit", first, placement).prepare()
            gc.collect()  # The jobs need the memory of the decoded images.
        with locked(self._folder), on_ctrl_c(lambda: "The same command continues the study."):
            self._keep_settings()
            fits = [self._fit(*variant, seed) for seed in dict.fromkeys(seeds) for variant in configs.items()]
            waiting = [fit for fit in fits if not _is_finished(fit)]
            if placement:
                trainer = next(iter(configs.values())).as_dict()["trainer"]
                self._side_by_side(waiting, placement, placement.slots(len(fits), trainer))
            else:
                self._in_sequence(waiting, apart)
        runs = load_runs(self._folder)
        output.info("%s", write_report(runs, self._folder / "report.html"))
        require(
            not self._unfinished, f"{listing(self._unfinished)} did not finish. The same command goes on."
        )
        return runs

    def _keep_settings(self) -> None:
        """Once a run has trained, the folder keeps to its settings. The trainer's may change."""
        path, binding = self._folder / run_files.STUDY, model_and_data(self._shared)
        if path.exists() and self._has_trained():
            variant = next(iter(self._variants.values())).items()
            configs = (Config([*one, *variant]) for one in (study_settings(read_record(path)), binding))
            old, new = (dict(model_and_data([("config", config.as_dict())])) for config in configs)
            require_same_settings(self._folder, old, new)
        record = {"format_version": RECORD_VERSION, "kind": self._kind, "settings": plain(binding)}
        write_atomically(path, json.dumps(record))

    def _has_trained(self) -> bool:
        return any(self._folder.glob(f"*/*/{run_files.RESULTS}"))

    def _fit(self, variant: str, config: Config, seed: int) -> Fit:
        name, file = f"{variant}/seed{seed}", self._folder / ".configs" / f"{variant}-seed{seed}.yaml"
        write_atomically(file, dump_yaml({**config.as_dict(), "seed_everything": int(seed)}))
        return Fit(name, self._folder / name, file)

    def _in_sequence(self, fits: list[Fit], apart: bool) -> None:
        for fit in fits:
            log.info("Study: %s", fit.name)
            status = launch(fit.command()) if apart else fit_here(fit)
            if status == 130:
                raise KeyboardInterrupt
            if status and not self._has_trained():
                raise PacklightError(
                    f"{fit.name} failed before its first epoch ended, so the study stops here."
                )
            if status or not _is_finished(fit):
                self._unfinished.append(fit.name)

    def _side_by_side(self, fits: list[Fit], placement: Placement, slots: list[dict[str, str]]) -> None:
        with Jobs(self._folder, placement, slots) as jobs:
            jobs.add(fits)
            for one in chain.from_iterable(jobs.as_they_end()):
                if one.failure or not _is_finished(one.fit):
                    self._unfinished.append(one.fit.name)
                    log.warning("%s", one.explained(one.fit.name))
        require(self._has_trained(), "every run failed before its first epoch ended.")


def _methods(given: Sequence[str | type]) -> Variants:
    """Methods by their names in `METHODS`, by their classes, or by the import paths of those."""
    unknown = [one for one in given if isinstance(one, str) and one not in METHODS and "." not in one]
    require(not unknown, f"unknown method {listing(unknown)}. Choose from {listing(METHODS)}.")
    variants: Variants = {}
    for one in given:
        own = METHODS[one] if isinstance(one, str) and one in METHODS else {"model": method_class(one)}
        name = one.__name__ if isinstance(one, type) else one.replace(":", ".")
        require(variants.setdefault(name, own) == own, f"two methods are called {name}. Rename one.")
    return variants


def _ratios(ratios: Sequence[float]) -> Variants:
    require(all(0 <= ratio < 1 for ratio in ratios), f"ratios must be at least 0 and below 1, not {ratios}.")
    return {f"ratio-{float(ratio)}": {"model.prune_ratio": ratio} for ratio in ratios}


def _rotations(tasks: list[str], keep_first: bool) -> Variants:
    """The orders in which each task takes each place once. The first is the order as given."""
    fixed, moving = tasks[:keep_first], tasks[keep_first:]
    require(len(moving) > 1, f"an order study needs two tasks or more to move, and has {len(moving)}.")
    return {
        f"order-{turn + 1}": {"data.order": fixed + moving[turn:] + moving[:turn]} if turn else {}
        for turn in range(len(moving))
    }


def _is_finished(fit: Fit) -> bool:
    return (fit.folder / run_files.RESULTS).exists() and load_run(fit.folder).finished


def _needs_processes(config: Config) -> bool:
    """Several ranks start by repeating a command. Loggers and compilers keep state for a process's life."""
    trainer = config.trainer
    devices = torch.cuda.device_count() if trainer.devices == "auto" else trainer.devices
    is_one_rank = str(devices) in ("0", "1") and trainer.num_nodes == 1 and trainer.strategy == "auto"
    return not is_one_rank or bool(
        trainer.logger or config.model.get("compile") or config.model.get("cuda_graphs")
    )


def fit_here(fit: Fit) -> int:
    """Run a fit in this process, which spares it the imports. Returns the status that its command would."""
    try:
        with redirect_stdout(sys.stderr):
            execute("fit", [("config", fit.config), (FOLDER, fit.folder), ("ckpt_path", fit.checkpoint)])
    except SIGTERMException:  # Lightning would exit with status 0.
        sys.exit(143)
    except Exception as error:  # It may be a user's method, and the other runs are still worth having.
        log.error("%s failed: %s", fit.name, error, exc_info=not isinstance(error, PacklightError))
        return 1
    finally:
        gc.collect()  # A run is a cycle of references, which holds its networks and images.
    return 0


def launch(command: list[str]) -> int:
    """Run a fit in a process of its own."""
    return subprocess.run(command, stdout=sys.__stderr__, check=False).returncode

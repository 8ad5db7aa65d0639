"""`study`: many runs of one config, over seeds. The same command continues one that was stopped."""

import json
import subprocess
import sys
from argparse import Namespace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from packlight.cli.configs import flag_value, inline_configs, split_flags
from packlight.cli.fits import Fit
from packlight.cli.jobs import Jobs
from packlight.cli.placement import Placement
from packlight.cli.reports import write_report
from packlight.errors import PacklightError, listing, require
from packlight.files import user_path, write_atomically
from packlight.report import run_files
from packlight.report.runs import load_run, load_runs

RATIOS = [0.5, 0.75, 0.9]
_PACKNET = ["--model", "packlight.PackNetTask"]
METHODS = {
    **{
        f"packnet-{norm.replace('_', '-')}{name}": [
            *_PACKNET,
            "--model.norm",
            norm,
            "--model.prune_steps",
            steps,
        ]
        for name, steps in (("", "1"), ("-gradual", "8"))
        for norm in ("frozen", "per_task")
    },
    "classifier-only": ["--model", "packlight.ClassifierOnly"],
    "individual": ["--model", "packlight.IndividualNetworks"],
    "joint": ["--model", "packlight.JointTraining"],
    "lwf": ["--model", "packlight.LwF"],
    "fine-tune": ["--model", "packlight.FineTune"],
}
_OWN_FLAGS = ("--seed_everything", "--trainer.default_root_dir", "--ckpt_path")


def study(options: Namespace) -> int:
    """Run what is not finished yet, then write the report. Unknown arguments go to each fit."""
    folder, shared = user_path(options.out or f"runs/{options.kind}"), split_flags(options.fit_args)
    for flag in _OWN_FLAGS:
        require(flag_value(shared, flag) is None, f"a study sets {flag} itself. Use --seeds and --out.")
    for name, kind in (("methods", "methods"), ("ratios", "ratio"), ("keep_first", "order")):
        require(
            not getattr(options, name) or options.kind == kind,
            f"--{name.replace('_', '-')} is for `study {kind}`.",
        )
    variants, placement = _variants(options), Placement.of(options.jobs, options.slurm)
    runner, first = _Runner(folder, shared), next(iter(variants.items()))
    first_fit = runner.fit(*first, options.seeds[0])
    if placement:
        from packlight.cli.training import check_job  # A study in sequence needs no Lightning itself.

        placement.check_folder(folder)
        config, tasks = check_job([*first_fit.args, "--trainer.default_root_dir", str(folder)], placement)
    elif options.kind == "order":  # The first run shows which tasks there are.
        runner.finish(first_fit)
        tasks = list(load_run(first_fit.folder).results.get("classes", []))
    if options.kind == "order":
        variants |= _rotations(tasks, options.keep_first)
    fits = [
        runner.fit(*variant, seed) for seed in dict.fromkeys(options.seeds) for variant in variants.items()
    ]
    if placement:
        runner.finish_side_by_side(fits, placement, config["trainer"])
    else:
        for fit in fits:
            runner.finish(fit)
    write_report(load_runs(folder), str(folder / "report.html"))
    require(not runner.unfinished, f"{listing(runner.unfinished)} did not finish. The same command goes on.")
    return 0


def _variants(options: Namespace) -> dict[str, list[str]]:
    if options.kind == "methods":
        unknown = [name for name in options.methods or [] if name not in METHODS]
        require(not unknown, f"unknown method {listing(unknown)}. Choose from {listing(METHODS)}.")
        return {name: METHODS[name] for name in options.methods or METHODS}
    if options.kind == "ratio":
        ratios = options.ratios or RATIOS
        require(
            all(0 <= ratio < 1 for ratio in ratios), f"ratios must be at least 0 and below 1, not {ratios}."
        )
        return {f"ratio-{ratio}": ["--model.prune_ratio", str(ratio)] for ratio in ratios}
    return {"order-1": []}


def _rotations(tasks: list[str], keep_first: bool) -> dict[str, list[str]]:
    """The other orders in which each task takes each place once."""
    fixed, moving = tasks[:keep_first], tasks[keep_first:]
    require(len(moving) > 1, f"an order study needs two tasks or more to move, and has {len(moving)}.")
    return {
        f"order-{turn + 1}": ["--data.order", json.dumps(fixed + moving[turn:] + moving[:turn])]
        for turn in range(1, len(moving))
    }


class _Runner:
    """Runs fits into a study's folder, which it keeps to one set of shared settings."""

    def __init__(self, folder: Path, shared: list[str]) -> None:
        self._folder, self._shared = folder, shared
        self.unfinished: list[str] = []
        inlined = inline_configs(shared)
        # Trainer flags, such as the devices or a time limit, may change when a study is continued.
        settings = [
            pair
            for pair in pairwise(inlined)
            if pair[0].startswith("-") and not pair[0].startswith("--trainer.")
        ]
        record, content = folder / "study.json", json.dumps({"format_version": 1, "settings": settings})
        require(
            not record.exists() or record.read_text("utf-8") == content or not self._has_trained(),
            f"{folder} holds a study with other settings. Repeat those, or choose another --out.",
        )
        write_atomically(record, content)

    def _has_trained(self) -> bool:
        return any(self._folder.glob(f"*/*/{run_files.RESULTS}"))

    def fit(self, variant: str, flags: list[str], seed: int) -> Fit:
        name = f"{variant}/seed{seed}"
        return Fit(name, self._folder / name, [*self._shared, *flags, "--seed_everything", str(seed)])

    def finish(self, fit: Fit) -> None:
        if fit.name in self.unfinished or _is_finished(fit):
            return
        print(f"Study: {fit.name}", file=sys.stderr, flush=True)
        status = launch(fit.command())
        if status and not self._has_trained():
            raise PacklightError(f"{fit.name} failed before its first epoch ended, so the study stops here.")
        if status or not _is_finished(fit):
            self.unfinished.append(fit.name)

    def finish_side_by_side(self, fits: list[Fit], placement: Placement, trainer: dict[str, Any]) -> None:
        from packlight.training.callbacks.locking import locked

        slots = placement.slots(len(fits), trainer)
        with locked(self._folder), Jobs(self._folder, placement, slots) as jobs:
            jobs.add(fit for fit in fits if not _is_finished(fit))
            for one in chain.from_iterable(jobs.as_they_end()):
                if one.failure or not _is_finished(one.fit):
                    self.unfinished.append(one.fit.name)
                    print(one.explained(one.fit.name), file=sys.stderr, flush=True)
        require(self._has_trained(), "every run failed before its first epoch ended.")


def _is_finished(fit: Fit) -> bool:
    return (fit.folder / run_files.RESULTS).exists() and load_run(fit.folder).finished


def launch(args: list[str]) -> int:
    """A process for each fit, because DDP starts its other ranks by repeating the command."""
    command = [sys.executable, "-m", "packlight", *args]
    return subprocess.run(command, stdout=sys.__stderr__, check=False).returncode

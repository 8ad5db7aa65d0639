"""`study`: many runs of one config, over seeds. The same command continues one that was stopped."""

import json
import subprocess
import sys
from argparse import Namespace
from itertools import pairwise
from pathlib import Path

from packlight.cli.configs import flag_value, inline_configs, split_flags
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
    variants = _variants(options)
    runner = _Runner(folder, shared)
    if options.kind == "order":  # The first run shows which tasks there are.
        runner.finish("order-1", options.seeds[0], [])
        variants |= _rotations(folder / "order-1" / f"seed{options.seeds[0]}", options.keep_first)
    for seed in options.seeds:
        for name, flags in variants.items():
            runner.finish(name, seed, flags)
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


def _rotations(first_run: Path, keep_first: bool) -> dict[str, list[str]]:
    """The other orders in which each task takes each place once."""
    tasks = list(load_run(first_run).results.get("classes", []))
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

    def finish(self, variant: str, seed: int, flags: list[str]) -> None:
        name = f"{variant}/seed{seed}"
        run = self._folder / name
        has_results = (run / run_files.RESULTS).exists()
        if name in self.unfinished or (has_results and load_run(run).finished):
            return
        print(f"Study: {name}", file=sys.stderr, flush=True)
        place = ["--seed_everything", str(seed), "--trainer.default_root_dir", str(run)]
        resume = ["--ckpt_path", str(run / run_files.LAST_CHECKPOINT)] if has_results else []
        status = launch(["fit", *self._shared, *flags, *place, *resume])
        if status and not self._has_trained():
            raise PacklightError(f"{name} failed before its first epoch ended, so the study stops here.")
        if status or not (run / run_files.RESULTS).exists() or not load_run(run).finished:
            self.unfinished.append(name)


def launch(args: list[str]) -> int:
    """A process for each fit, because DDP starts its other ranks by repeating the command."""
    command = [sys.executable, "-m", "packlight", *args]
    return subprocess.run(command, stdout=sys.__stderr__, check=False).returncode

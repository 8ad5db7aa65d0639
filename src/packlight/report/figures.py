"""Figures of runs, for notebooks and docs. Each takes run folders by the label that they get."""

import os
from collections.abc import Mapping

import pandas as pd
from matplotlib.figure import Figure

from packlight.files import user_path
from packlight.report import run_files

Runs = Mapping[str, str | os.PathLike[str]]


def curves(run: str | os.PathLike[str]) -> pd.DataFrame:
    """A run's metrics.csv: one row an epoch."""
    return pd.read_csv(
        user_path(run) / run_files.METRICS, converters={"task": lambda name: name.removeprefix("'")}
    )


def accuracy_figure(runs: Runs) -> Figure:
    """Validation top-1 over the steps of training."""
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for label, run in runs.items():
        rows = curves(run).dropna(subset="val_top1")
        axes.plot(rows["step"], 100 * rows["val_top1"], label=label)
    axes.set(xlabel="step", ylabel="top-1 (%)")
    axes.legend()
    return figure


def percentiles_figure(runs: Runs) -> Figure:
    """The percentiles that `BNReference` logged, a panel for each run."""
    figure = Figure(figsize=(4 * len(runs), 3.6), layout="constrained")
    panels = figure.subplots(ncols=len(runs), sharey=True, squeeze=False)[0]
    for axes, (label, run) in zip(panels, runs.items(), strict=True):
        rows = curves(run).set_index("step").filter(regex=r"^p[\d.]+_")
        for column in rows:
            axes.plot(rows[column], label=column.replace("_", " of ", 1))
        axes.set(xlabel="step", title=label)
    panels[0].set_ylabel("activation")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure

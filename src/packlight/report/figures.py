"""Figures of runs, for the report, notebooks and docs."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from packlight.metrics.accuracy import Confusion
from packlight.report import tables
from packlight.report.runs import Run, by_label
from packlight.report.text import printable

_TOP1 = "top-1 (%)"
_MOST_LINES = 60  # With more tasks, a line for each cannot be told apart, and costs megabytes.
_MOMENT_STYLES = [
    ("before pruning", "0.55", "s"),
    ("after pruning", "C3", "v"),
    ("after retraining", "C0", "o"),
]


def methods_figure(runs: Sequence[Run]) -> Figure:
    """Mean top-1 and stored size, side by side. A bar is the mean, and a dot is one seed."""
    groups = {label: group for label, group in by_label(runs).items() if group}
    figure, (accuracy, size) = _panels(2, 4.5, 1.1 + 0.42 * len(groups))
    for axes, key, scale, name in (
        (accuracy, "mean_top1", 100, f"mean {_TOP1}"),
        (size, "stored_bytes", 1e-6, "stored (MB)"),
    ):
        for row, group in enumerate(groups.values()):
            values = [scale * (run.results[key] or 0) for run in group]
            axes.barh(row, np.mean(values), color="C0" if axes is accuracy else "0.65", alpha=0.75)
            axes.plot(
                values, [row] * len(values), "k.", markersize=3 * (len(values) > 1 and axes is accuracy)
            )
            axes.annotate(
                f"{np.mean(values):.1f}", (max(values), row), (4, 0), textcoords="offset points", va="center"
            )
        axes.margins(x=0.15)
        axes.set_xlabel(name)
    accuracy.set_yticks(range(len(groups)), [textwrap.fill(_text(label, 90), 45) for label in groups])
    accuracy.invert_yaxis()
    return figure


def history_figure(run: Run) -> Figure:
    """Each task's top-1 as later tasks are added. Of many tasks, only the first and the latest value."""
    figure, (axes,) = _panels(1, 9, 4)
    if len(ends := 100 * tables.history_table(run)) > _MOST_LINES:
        axes.plot(ends["at_its_end"].to_numpy(), "o", markersize=4, color="0.75")
        axes.plot(ends["latest"].to_numpy(), ".", markersize=3, color="C0")
        _name_ticks(axes, ends.index)
        axes.set(xlabel="task", ylabel=_TOP1)
        _legend(figure, axes.lines, ["when finished", "latest"])
        return figure
    matrix = tables.accuracy_matrix(run)
    for task, colour in zip(matrix, _colours(len(matrix.columns)), strict=True):
        axes.plot(100 * matrix[task].to_numpy(), marker="o", markersize=4, color=colour)
    _name_ticks(axes, matrix.index)
    axes.set(xlabel="after task", ylabel=_TOP1)
    _legend(figure, axes.lines, matrix.columns)
    return figure


def pruning_figure(run: Run) -> Figure:
    """Each task's top-1 before pruning, after pruning and, with its 95% interval, after retraining."""
    tasks = {name: task for name, task in run.tasks.items() if {"after_pruning", "top1"} <= task.keys()}
    values = 100 * np.array([[task[moment] for moment in tables.MOMENTS] for task in tasks.values()])
    figure, (axes,) = _panels(1, 9, 3.6)
    places = np.arange(len(tasks))[:, None] + [-0.25, 0, 0.25]
    axes.plot(places.T, values.T, color="0.8")
    for x, y, (_, colour, marker) in zip(places.T, values.T, _MOMENT_STYLES, strict=True):
        axes.plot(x, y, marker, color=colour)
    for place, task in zip(places[:, -1], tasks.values(), strict=True):
        if task.get("interval"):
            axes.vlines(place, *100 * np.array(task["interval"]), color="C0", alpha=0.5)
    _name_ticks(axes, list(tasks))
    axes.set_ylabel(_TOP1)
    _legend(figure, axes.lines[-3:], [name for name, _, _ in _MOMENT_STYLES])
    return figure


def ownership_figure(run: Run) -> Figure:
    """The share of each layer that each task owns."""
    counts = tables.ownership_table(run)
    shares = 100 * counts.to_numpy() / counts.to_numpy().sum(1, keepdims=True)
    figure, (axes,) = _panels(1, 9, 4)
    edges, tops = np.arange(len(counts) + 1) - 0.5, shares.cumsum(1)
    bands = [
        axes.stairs(top, edges, baseline=top - share, fill=True, color=colour)
        for top, share, colour in zip(tops.T, shares.T, [*_colours(len(run.tasks)), "0.92"], strict=True)
    ]
    _name_ticks(axes, [key.removesuffix(".weight") for key in counts.index])
    axes.set(ylabel="share of the layer (%)", xlim=edges[[0, -1]], ylim=(0, 100))
    _legend(figure, bands[::-1], counts.columns[::-1])
    return figure


def masks_figure(run: Run) -> Figure:
    """The share of each layer that each task switches off. Of many tasks, the most, median and least."""
    shares = 100 * tables.masks_table(run)
    if len(shares.columns) > _MOST_LINES:
        shares = shares.T.quantile([1, 0.5, 0]).set_axis(["most", "median", "least"]).T
    figure, (axes,) = _panels(1, 9, 4)
    lines = [
        axes.plot(share, marker=".", color=colour)[0]
        for share, colour in zip(shares.to_numpy().T, _colours(len(shares.columns)), strict=True)
    ]
    _name_ticks(axes, [key.removesuffix(".weight") for key in shares.index])
    axes.set(ylabel="masked share of the layer (%)", ylim=(0, None))
    _legend(figure, lines, shares.columns)
    return figure


def accuracy_figure(runs: Sequence[Run]) -> Figure:
    """Validation top-1 over the steps of training: a line a run, or for one run a line a task."""
    figure, (axes,) = _panels(1, 9, 3.6)
    axes.set(xlabel="step", ylabel=_TOP1)
    lines = [(run.label, run.curves()) for run in runs]
    if len(runs) == 1:
        curves = lines[0][1].reindex(columns=["task", "step", "val_top1"])
        if curves["task"].nunique() > _MOST_LINES:
            axes.plot(curves["step"], 100 * curves["val_top1"], ".", markersize=3, rasterized=True)
            return figure
        lines = [*curves.groupby("task", sort=False)]
    for (_, rows), colour in zip(lines, _colours(len(lines)), strict=True):
        rows = rows.reindex(columns=["step", "val_top1"]).dropna()
        axes.plot(rows["step"], 100 * rows["val_top1"], marker=".", color=colour)
    _legend(figure, axes.lines, [label for label, _ in lines])
    return figure


def training_figure(run: Run) -> Figure:
    """The training loss and each group's rate at the end of each epoch, with a line a task."""
    curves = run.curves().set_index("step")
    rates = curves.filter(regex="^lr(_|$)").loc[:, lambda table: table.any()]
    if "lr_head" in curves and "train_task" not in curves:  # The head is held, so `lr` trains nothing.
        rates = rates.drop(columns="lr", errors="ignore")
    figure, (loss, rate) = _panels(2, 4.5, 3.4, sharey=False)
    tasks = curves["task"] if curves["task"].nunique() <= _MOST_LINES else np.zeros(len(curves))
    for _, rows in curves.groupby(tasks, sort=False):
        loss.plot(rows["train_loss"], marker=".", color="0.3")
        rate.set_prop_cycle(None)  # Each group keeps its colour.
        rate.plot(rows[rates.columns], marker=".")
    loss.set(xlabel="step", ylabel="training loss")
    rate.set(xlabel="step", ylabel="learning rate", yscale="log" if len(rates.columns) else "linear")
    _legend(figure, rate.lines[: len(rates.columns)], [name.removeprefix("lr_") for name in rates])
    return figure


def confusion_figure(run: Run, task: str, split: str = "val") -> Figure:
    """The share of each of a task's labels that got each prediction."""
    return matrix_figure(run.confusion(task, split))


def matrix_figure(confusion: Confusion) -> Figure:
    """The same for any confusion matrix. The colours follow the square root, so that rare mistakes show."""
    counts, classes = confusion.matrix(), confusion.classes
    shares = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
    figure, (axes,) = _panels(1, 9, 8)
    picture = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 100), interpolation="none")
    figure.colorbar(picture, shrink=0.5, label="share of the label's images (%)")
    places = range(0, len(classes), (len(classes) - 1) // 50 + 1)
    names = [_text(classes[place], 24) for place in places]
    axes.set_xticks(places, names, rotation=90, fontsize=8)
    axes.set_yticks(places, names, fontsize=8)
    axes.set(xlabel="predicted", ylabel="label")
    return figure


def calibration_figure(bins: Sequence[tuple[int, float, float]]) -> Figure:
    """A reliability diagram, from the number of images, the mean score and the top-1 of each bin."""
    samples, scores, top1 = np.array(bins).T
    figure, (axes,) = _panels(1, 6, 4.2)
    axes.plot([0, 100], [0, 100], color="0.75", linestyle="--")
    axes.plot(100 * scores, 100 * top1, marker="o", markersize=4)
    for count, x, y in zip(samples, 100 * scores, 100 * top1, strict=True):
        axes.annotate(f"{count:,.0f}", (x, y), (0, 6), textcoords="offset points", ha="center", fontsize=8)
    axes.set(xlabel="mean score (%), with the number of images in each bin", ylabel=_TOP1)
    return figure


def values_figure(points: Sequence[Sequence[float]]) -> Figure:
    """Each image's predicted number against its true one."""
    figure, (axes,) = _panels(1, 5, 5)
    true, predicted = np.array(points).T
    axes.axline((true[0], true[0]), slope=1, color="0.75", linestyle="--")
    axes.plot(true, predicted, ".", alpha=0.5)
    axes.set(xlabel="true", ylabel="predicted")
    return figure


def information_figure(run: Run) -> Figure:
    """VID's estimate of the mutual information of each pair, over training."""
    curves, prefix = run.curves().set_index("epoch"), "train_information_"
    columns = [column for column in curves if column.startswith(prefix)]
    figure, (axes,) = _panels(1, 9, 3.6)
    axes.plot(curves[columns], marker=".")
    axes.set(xlabel="epoch", ylabel="information (nats an element)")
    _legend(figure, axes.lines, [column.removeprefix(prefix) for column in columns])
    return figure


def variance_figure(run: Run) -> Figure:
    """The learnt variance of each of the teacher's channels: low where the student predicts it well."""
    terms = [term for term in run.results["distillation"]["terms"] if term["variance"]]
    figure, panels = _panels(len(terms), 9 / len(terms), 3.2)
    for axes, term in zip(panels, terms, strict=True):
        axes.plot(term["variance"], ".")
        title = f"{term['teacher'] or 'logits'} from {term['student'] or 'features'}"
        axes.set(xlabel="channel", yscale="log", title=_text(title))
    panels[0].set_ylabel("variance")
    return figure


def likelihood_figure(image: np.ndarray, maps: Mapping[int, Mapping[str, np.ndarray]]) -> Figure:
    """An image, and by epoch and layer log q(t | s) over it: bright where the student predicts well."""
    epochs = [[*maps][place] for place in dict.fromkeys(np.linspace(0, len(maps) - 1, 5, dtype=int))]
    layers = list(maps[epochs[0]])
    figure = _Shown(figsize=(9, 1.5 * len(layers) + 0.3), layout="constrained")
    for row, layer in zip(figure.subplots(len(layers), len(epochs) + 1, squeeze=False), layers, strict=True):
        own = np.stack([maps[epoch][layer] for epoch in epochs])
        row[0].imshow(image)
        row[0].set_ylabel(_text(layer))
        for axes, epoch, values in zip(row[1:], epochs, own, strict=True):
            picture = axes.imshow(values, vmin=own.min(), vmax=own.max())
            axes.set_title(f"epoch {epoch}", fontsize=9)
        figure.colorbar(picture, ax=row[-1])
        for axes in row:
            axes.set(xticks=[], yticks=[])
    return figure


def percentiles_figure(runs: Sequence[Run]) -> Figure:
    """The percentiles that `BNReference` logged, a panel for each run."""
    figure, panels = _panels(len(runs), 9 / len(runs), 3.6)
    for axes, run in zip(panels, runs, strict=True):
        rows = run.curves().set_index("step").filter(regex=r"^p[\d.]+_")
        axes.plot(rows, marker=".")
        axes.set(xlabel="step", title=_text(run.label))
    panels[0].set_ylabel("activation")
    _legend(figure, panels[-1].lines, [column.replace("_", " of ", 1) for column in rows])
    return figure


def order_figure(runs: Sequence[Run]) -> Figure:
    """Each task's top-1 by its place in the sequence. A whisker is the deviation over seeds."""
    tasks = [*tables.order_table(runs).reset_index().groupby("task")]
    figure, (axes,) = _panels(1, 7, 3.6)
    for (_, rows), colour in zip(tasks, _colours(len(tasks)), strict=True):
        axes.errorbar(
            rows["place"],
            100 * rows["top1"],
            100 * rows["spread"].fillna(0),
            marker="o",
            color=colour,
            capsize=3,
        )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="place in the sequence", ylabel=_TOP1)
    _legend(figure, axes.containers, [task for task, _ in tasks])
    return figure


def ratio_figure(runs: Sequence[Run]) -> Figure:
    """Top-1 around pruning by the ratio pruned, as the mean over tasks and seeds."""
    means = 100 * tables.ratio_table(runs).groupby("prune_ratio")[tables.MOMENTS].mean()
    figure, (axes,) = _panels(1, 7, 3.6)
    for moment, (_, colour, marker) in zip(tables.MOMENTS, _MOMENT_STYLES, strict=True):
        axes.plot(100 * means.index, means[moment], marker=marker, color=colour)
    axes.set(xlabel="weights pruned (%)", ylabel=_TOP1)
    _legend(figure, axes.lines, [name for name, _, _ in _MOMENT_STYLES])
    return figure


class _Shown(Figure):
    """A notebook shows a plain figure only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        self.savefig(content := io.BytesIO(), format="png")
        return content.getvalue()


def _panels(count: int, width: float, height: float, sharey: bool = True) -> tuple[Figure, list[Axes]]:
    figure = _Shown(figsize=(count * width, height), layout="constrained")
    panels = list(figure.subplots(ncols=count, sharey=sharey, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _colours(count: int) -> list[Any]:
    if count <= 20:
        return [colormaps["tab20"](2 * index % 20 + index // 10) for index in range(count)]
    return list(colormaps["turbo"](np.linspace(0, 1, count)))


def _text(name: object, most: int = 40) -> str:
    """A user's name as plain text: matplotlib would read what stands between two dollars as a formula."""
    text = printable(str(name))
    return (text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2) :]}").replace("$", r"\$")


def _name_ticks(axes: Axes, names: Any) -> None:
    places = range(0, len(names), len(names) // 40 + 1)
    labels = [_text(names[place], 24) for place in places]
    slanted: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor", "fontsize": 8}
    axes.set_xticks(places, labels, **(slanted if sum(map(len, labels)) > 50 else {}))


def _legend(figure: Figure, handles: Any, names: Any) -> None:
    if len(names) <= 42:  # More would leave no room for the plot.
        columns, size = 1 + (len(names) - 1) // 14, 9 if len(names) <= 14 else 8
        labels = [" " + _text(name, 36 // columns) for name in names]  # A leading underscore would hide one.
        figure.legend(
            list(handles), labels, loc="outside right upper", ncols=columns, frameon=False, fontsize=size
        )

"""One HTML page for one run or many. It has no scripts, and refers to no other file."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from html import escape

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from packlight.report import figures, tables
from packlight.report.cells import cells
from packlight.report.runs import Run
from packlight.report.text import printable

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d232a; background: #fff; max-width: 66rem;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem } h2 { font-size: 1.25rem; margin-top: 2rem }
h3 { font-size: 1rem; margin-bottom: .3rem }
p, small { color: #59636e } img { display: block; max-width: 100% }
.scroll { overflow-x: auto; margin: .6rem 0 1rem }
table { border-collapse: collapse; font-size: .87rem; font-variant-numeric: tabular-nums;
        overflow-wrap: normal }
th, td { padding: .25rem .6rem; border-bottom: 1px solid #dde2e7; text-align: right }
td { white-space: nowrap } thead th { vertical-align: bottom } tbody th { font-weight: 500 }
th:first-child { text-align: left; min-width: 7rem }
.grid { font-size: .78rem } .grid th, .grid td { padding: .15rem .3rem }
.run { border-top: 1px solid #dde2e7; padding: .5rem 0 } summary { cursor: pointer }
mark { background: #ffe2b8; padding: .1rem .4rem; border-radius: .3rem }
"""
_OPEN_RUNS = 3


def render_page(runs: Sequence[Run]) -> str:
    """The methods side by side, then each run."""
    body = [*_comparison(runs), "<h2>Runs</h2>"]
    for run in runs:
        state = "" if run.finished else f" <mark>{run.state}</mark>"
        body += [
            f'<details class="run"{" open" * (len(runs) <= _OPEN_RUNS)}>',
            f"<summary><b>{_text(run.name)}</b> <small>{_text(run.label)}</small>{state}</summary>",
            *_sections(run),
            "</details>",
        ]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>packlight report</title><style>{_STYLE}</style></head>\n"
        "<body><h1>packlight report</h1>\n" + "\n".join(body) + "\n</body></html>\n"
    )


def _comparison(runs: Sequence[Run]) -> Iterator[str]:
    methods = tables.methods_table(runs)
    yield "<h2>Methods</h2>" + _table(methods)
    yield (
        "<p>Top-1 is the mean over tasks, then over finished runs. The spread is its deviation between runs, "
        "and backward transfer the mean change of earlier tasks, both in points.</p>"
    )
    if methods["runs"].sum() > 1:
        yield _image(figures.methods_figure(runs), "Mean top-1 and stored size of each method")
    if tables.varies_alone(runs, "order"):
        yield _figure("Task order", figures.order_figure(runs)) + _table(tables.order_table(runs))
    if tables.varies_alone(runs, "prune_ratio") and len(ratios := tables.ratio_table(runs)):
        yield _figure("Pruning ratio", figures.ratio_figure(runs)) + _table(ratios)


def _sections(run: Run) -> Iterator[str]:
    yield _table(tables.tasks_table(run)) if run.tasks else "<p>No task is finished yet.</p>"
    if len(matrix := tables.accuracy_matrix(run)) > 1:
        yield _figure("Accuracy as tasks are added", figures.history_figure(run))
        yield "<h3>Accuracy matrix (top-1, %)</h3>" + _table(100 * matrix, "{:.1f}")
    if any("after_pruning" in task for task in run.tasks.values()):
        yield _figure("Pruning and recovery", figures.pruning_figure(run))
        yield _figure("Ownership by layer", figures.ownership_figure(run))
        yield _folded("Weights by layer and task", _table(tables.ownership_table(run), "{:,}"))
    if len(tables.masks_table(run)):
        yield _figure("Masks by layer", figures.masks_figure(run))
    if len(taught := tables.teachers_table(run)):
        yield "<h3>Teachers</h3>" + _table(taught)
    curves = run.curves()
    if "val_top1" in curves:
        yield _figure("Validation accuracy in training", figures.accuracy_figure([run]))
    if len(terms := tables.distillation_table(run)):
        yield "<h3>Distillation</h3>" + _table(terms)
        if terms["information"].notna().any():
            yield _figure("Information by pair", figures.information_figure(run))
            yield _figure("Variance by channel", figures.variance_figure(run))
    if len(curves.filter(regex=r"^p[\d.]+_").columns):
        yield _figure("Percentiles of watched activations", figures.percentiles_figure([run]))
    if classes := run.results.get("classes"):
        lines = (f"<p><b>{_text(task)}</b>: {_text(', '.join(names))}</p>" for task, names in classes.items())
        yield _folded("Classes", "".join(lines))


def _text(text: str) -> str:
    return escape(printable(text))


def _folded(title: str, content: str) -> str:
    return f"<details><summary>{title}</summary>{content}</details>"


def _table(frame: pd.DataFrame, form: str | None = None) -> str:
    header, rows = cells(frame, form)
    head = "".join(f"<th>{escape(title)}</th>" for title in header)
    body = "".join(
        f"<tr><th>{escape(name)}</th>{''.join(f'<td>{escape(cell)}</td>' for cell in rest)}</tr>"
        for name, *rest in rows
    )
    kind = ' class="grid"' if form else ""
    return (
        f'<div class="scroll"><table{kind}><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'
    )


def _figure(title: str, figure: Figure) -> str:
    return f"<h3>{title}</h3>{_image(figure, title)}"


def _image(figure: Figure, description: str) -> str:
    content = io.BytesIO()
    # Text stays text in the SVG, so the browser's fonts draw the scripts that matplotlib's lack.
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "packlight"}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(content, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    encoded = base64.b64encode(content.getvalue()).decode()
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{encoded}">'

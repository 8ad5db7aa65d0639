"""One HTML page for one run or many. It has no scripts, and refers to no other file."""

import base64
import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from packlight.report import by_class, figures, paper, tables
from packlight.report.cells import cells
from packlight.report.runs import Run
from packlight.report.text import printable

_MAX_UNFOLDED_RUNS = 3


def render_page(runs: Sequence[Run]) -> str:
    """The methods side by side, then each run."""
    unfolded = len(runs) <= _MAX_UNFOLDED_RUNS
    return render_template("report.html", runs=runs, unfolded=unfolded)


def render_template(name: str, **values: Any) -> str:
    """Fill a template from the `templates` folder. Every value is escaped, so users' names stay text."""
    environment = Environment(
        loader=PackageLoader("packlight.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(cells=cells, tables=tables, figures=figures, by_class=by_class, paper=paper)
    environment.filters.update(printable=printable, svg_uri=_svg_uri)
    return environment.get_template(name).render(values)


def _svg_uri(figure: Figure) -> str:
    content = io.BytesIO()
    # Text stays text in the SVG, so the browser's fonts draw the scripts that matplotlib's lack.
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "packlight"}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(content, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return f"data:image/svg+xml;base64,{base64.b64encode(content.getvalue()).decode()}"

"""The report of some runs, as a file."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from packlight.errors import require
from packlight.files import user_path, write_atomically
from packlight.report.cells import any_text, cells
from packlight.report.page import render_page
from packlight.report.paper import as_csv, as_latex
from packlight.report.runs import Run
from packlight.report.tables import methods_table, paper_table
from packlight.report.text import table

log = logging.getLogger(__name__)
_SIGNATURE = 15  # The bytes before the first that depends on the runs.


@any_text()
def write_report(runs: Sequence[Run], out: str | os.PathLike[str]) -> str:
    """Write the page, or as `.csv` or `.tex` its table by task. Returns its first table as text."""
    file = user_path(out)
    if as_text := {".csv": as_csv, ".tex": as_latex}.get(file.suffix.lower()):
        require(any(run.finished for run in runs), "no run has finished, so there is no table to write.")
        _spare_others(file, content := as_text(paper_table(runs)))
    else:
        content = render_page(runs)
    write_atomically(file, content)
    log.info("Wrote the report of %d run(s) to %s", len(runs), out)
    return table(*cells(methods_table(runs)))


def _spare_others(file: Path, content: str) -> None:
    """The name could be that of a table of labels, or of a paper. An earlier report starts as this does."""
    if file.is_file():
        with file.open("rb") as earlier:
            start = earlier.read(_SIGNATURE)
        require(
            content.encode().startswith(start),
            f"{file} exists and is no report, so it is not replaced. Choose another name.",
        )

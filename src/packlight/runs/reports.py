"""The report of some runs, as a file."""

import logging
import os
from collections.abc import Sequence

from packlight.files import user_path, write_atomically
from packlight.report.cells import any_text, cells
from packlight.report.page import render_page
from packlight.report.runs import Run
from packlight.report.tables import methods_table
from packlight.report.text import table

log = logging.getLogger(__name__)


@any_text()
def write_report(runs: Sequence[Run], out: str | os.PathLike[str]) -> str:
    """Write the page, and return its first table as text."""
    write_atomically(user_path(out), render_page(runs))
    log.info("Wrote the report of %d run(s) to %s", len(runs), out)
    return table(*cells(methods_table(runs)))

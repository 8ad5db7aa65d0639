"""`report`: one page for one run or many."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from packlight.errors import require
from packlight.files import user_path, write_atomically
from packlight.report.cells import any_text, cells
from packlight.report.page import render_page
from packlight.report.runs import Run, load_runs
from packlight.report.tables import methods_table
from packlight.report.text import table


def report(options: Namespace) -> int:
    check_page_name("--out", options.out)
    write_report(load_runs(*options.runs), options.out)
    return 0


def check_page_name(flag: str, name: str) -> None:
    """Refuse a name that could be that of a pack or a table, which the page would replace."""
    require(name.lower().endswith((".html", ".htm")), f"{flag} must end in .html, and is {name}.")


@any_text()
def write_report(runs: Sequence[Run], out: str) -> None:
    """Write the page, and print its first table."""
    write_atomically(user_path(out), render_page(runs))
    print(table(*cells(methods_table(runs))))
    print(f"Wrote the report of {len(runs)} run(s) to {out}", file=sys.stderr)

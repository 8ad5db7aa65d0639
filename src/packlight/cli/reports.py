"""`report`: one page for one run or many."""

from argparse import Namespace

from packlight.errors import require
from packlight.report.runs import load_runs
from packlight.runs.reports import write_report


def report(options: Namespace) -> None:
    require(
        options.out.lower().endswith((".html", ".htm", ".csv", ".tex")),
        f"--out must end in .html, .csv or .tex, and is {options.out}.",
    )
    print(write_report(load_runs(*options.runs), options.out))


def check_page_name(flag: str, name: str) -> None:
    """Refuse a name that could be that of a pack or a table, which the page would replace."""
    require(name.lower().endswith((".html", ".htm")), f"{flag} must end in .html, and is {name}.")

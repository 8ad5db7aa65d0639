"""The table of a paper, methods by tasks, as text for a page, a spreadsheet or LaTeX."""

import csv
import io

import pandas as pd

from packlight.metrics.names import METRICS, TOP1, in_digits
from packlight.report.text import printable
from packlight.results.run_files import as_cell

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}


def text_rows(table: pd.DataFrame, plus_minus: str = " ± ") -> tuple[list[str], list[list[str]]]:
    """The header and the rows of `tables.paper_table`, with accuracies in percent."""

    def cell(mean: float, spread: float, form: str = ".1f") -> str:
        deviation = "" if pd.isna(spread) else f"{plus_minus}{100 * spread:.1f}"
        return "" if pd.isna(mean) else f"{100 * mean:{form}}{deviation}"

    def score(key: str, mean: float, spread: float) -> str:
        in_units = (in_digits(one) for one in (mean, spread) if not pd.isna(one))
        return cell(mean, spread) if METRICS[key].is_share else plus_minus.join(in_units)

    tasks = [(key, task) for key, task in table if key in METRICS]
    titles = [printable(task) + (f" ({METRICS[key].title})" if key != TOP1 else "") for key, task in tasks]
    header = ["method", *titles, "mean", "backward transfer", "size (MB)", "runs"]
    rows = [
        [
            printable(str(method)),
            *(score(key, row[key, task], row["spread", task]) for key, task in tasks),
            cell(row["all", "top1"], row["all", "spread"]),
            cell(row["all", "backward_transfer"], float("nan"), "+.1f"),
            f"{row['all', 'stored_bytes'] / 1e6:.2f}",
            f"{row['all', 'runs']:.0f}",
        ]
        for method, row in table.iterrows()
    ]
    return header, rows


def as_csv(table: pd.DataFrame) -> str:
    """A row a method, and a number a cell. Accuracies are fractions."""
    content = io.StringIO()
    writer = csv.writer(content, lineterminator="\n")
    writer.writerow(["method", *(name if kind == "all" else f"{kind} of {name}" for kind, name in table)])
    for method, row in table.iterrows():
        writer.writerow([as_cell(str(method)), *("" if pd.isna(one) else f"{one:.10g}" for one in row)])
    return content.getvalue()


def as_latex(table: pd.DataFrame) -> str:
    """A `tabular`, in which every name is plain text."""
    header, rows = text_rows(table, plus_minus="\0")  # `printable` has left no such character in a name.

    def line(cells: list[str]) -> str:
        escaped = (cell.translate(str.maketrans(_LATEX)) for cell in cells)
        return " & ".join(escaped).replace("\0", r" $\pm$ ") + r" \\"

    opening = rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}"
    lines = [
        "% From packlight report. It needs the package booktabs.",
        opening,
        r"\toprule",
        line(header),
        r"\midrule",
        *map(line, rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"

"""Draw the figures of docs/measurements.md from the studies' folders."""

import argparse
from pathlib import Path

from packlight.report.figures import methods_figure, order_figure, ratio_figure
from packlight.report.runs import load_runs

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="the folder that holds methods/, order/ and ratio/")
    runs = parser.parse_args().runs
    figures = {
        "methods": methods_figure(load_runs(runs / "methods")),
        "order": order_figure(load_runs(runs / "order")),
        "ratio": ratio_figure(load_runs(runs / "ratio")),
    }
    for name, figure in figures.items():
        figure.savefig(Path(__file__).parent.parent / f"docs/figures/{name}.png")

"""Draw the two figures of docs/measurements.md from two runs of configs/batchnorm-mnist.yaml."""

import argparse
from dataclasses import replace
from pathlib import Path

from packlight.report.figures import accuracy_figure, percentiles_figure
from packlight.report.runs import load_run

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", help="the run with --model.layer reference")
    parser.add_argument("none", help="the run with --model.layer none")
    options = parser.parse_args()
    runs = [
        replace(load_run(options.reference), label="with BatchNorm"),
        replace(load_run(options.none), label="without BatchNorm"),
    ]
    folder = Path(__file__).parent.parent / "docs/figures"
    accuracy_figure(runs).savefig(folder / "batchnorm-accuracy.png")
    percentiles_figure(runs).savefig(folder / "batchnorm-percentiles.png")

"""The table of methods by tasks, in Python, on the page, as CSV and as LaTeX."""

import csv
import statistics
from pathlib import Path

import pytest
from support import ON_A_BASE, SMALL, TASKS, cli, fit, flags, refusal, results

from packlight.report import figures, tables
from packlight.report.runs import load_run, load_runs

ODD = r"=50% & \input{x}_#"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder, tasks = tmp_path_factory.mktemp("study"), [TASKS[0], {**TASKS[1], "name": ODD}]
    methods = ["--methods", "packnet-frozen", "packlight.methods.fine_tune.FineTune", "--seeds", 0, 1]
    assert cli("study", "methods", *methods, "--out", folder, *flags({**SMALL, "data.tasks": tasks})) == 0
    return folder


def test_rows_have_the_users_names_and_cells_the_seeds_mean_and_deviation(study):
    table = tables.paper_table(load_runs(study))
    assert sorted(table.index) == ["packlight.methods.fine_tune.FineTune", "packnet-frozen"]
    for method, row in table.iterrows():
        runs = [results(study / method / f"seed{seed}") for seed in (0, 1)]
        for task in ("a", ODD):
            seeds = [run["tasks"][task]["top1"] for run in runs]
            assert (row["top1", task], row["spread", task]) == pytest.approx(
                (statistics.mean(seeds), statistics.stdev(seeds))
            )
        assert row["all", "backward_transfer"] == pytest.approx(
            statistics.mean(run["backward_transfer"] for run in runs)
        )


def test_files_hold_it_and_names_stay_text(study):
    row = tables.paper_table(load_runs(study)).loc["packnet-frozen"]
    cell = f"{100 * row['top1', 'a']:.1f} ± {100 * row['spread', 'a']:.1f}"
    assert f"<td>{cell}</td>" in (study / "report.html").read_text()
    for name in ("table.csv", "table.tex") * 2:
        assert cli("report", study, "--out", name) == 0
    with Path("table.csv").open(newline="") as file:
        rows = {own["method"]: own for own in csv.DictReader(file)}
    assert float(rows["packnet-frozen"][f"top1 of {ODD}"]) == pytest.approx(row["top1", ODD])
    latex = Path("table.tex").read_text()
    assert r"method & a & =50\% \& \textbackslash{}input\{x\}\_\# & mean" in latex
    assert "packnet-frozen & " + cell.replace("±", r"$\pm$") in latex


@pytest.mark.parametrize("name", ["labels.csv", "paper.tex"])
def test_another_file_is_not_replaced(study, name, capsys):
    Path(name).write_text("method,label\n")
    assert "is no report" in refusal(capsys, "report", study, "--out", name)
    assert Path(name).read_text() == "method,label\n"


def test_a_run_on_a_base_shows_its_network_loss_and_rates():
    run = load_run(fit("run", {**ON_A_BASE, "data.tasks": TASKS[:2]}))
    assert cli("report", "run") == 0
    page = Path("report.html").read_text()
    assert "support.published_net, as a base, with the adapter lowrank of rank 2" in page
    assert "By class, on held-out training images" in page
    assert ("weights owned" in page, "Accuracy as tasks are added" in page) == (False, False)
    figure = figures.training_figure(run)
    loss, _ = figure.axes
    assert [value for line in loss.lines for value in line.get_ydata()] == run.curves()["train_loss"].tolist()
    assert [text.get_text().strip() for text in figure.legends[0].texts] == ["lr", "gains", "lowrank"]
    assert figure._repr_png_().startswith(b"\x89PNG")

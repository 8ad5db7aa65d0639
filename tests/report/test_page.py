import base64
import json
import shutil
import statistics
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import ROOT, TASKS, cli, fit, refusal, results, write_images

from packlight.errors import PacklightError
from packlight.report import figures, tables
from packlight.report.flat_tables import flat_tables
from packlight.report.runs import load_run, load_runs


class Page(HTMLParser):
    """The tags and text of a report, and the text of each figure by its description."""

    def __init__(self, *runs):
        super().__init__()
        self.tags, self.text, self.figures = set(), [], {}
        assert cli("report", *runs, "--out", "out/page.html") == 0
        self.feed(Path("out/page.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        assert "href" not in attributes
        if "src" in attributes:
            kind, content = attributes["src"].split(",")
            assert kind == "data:image/svg+xml;base64"
            texts = ElementTree.fromstring(base64.b64decode(content)).itertext()
            self.figures[attributes["alt"]] = {text.strip() for text in texts}

    def handle_data(self, data):
        self.text.append(data)


def test_a_packnet_run_has_its_figures_and_numbers(digits_run):
    page = Page(digits_run)
    assert {"Accuracy as tasks are added", "Pruning and recovery", "Ownership by layer"} <= set(page.figures)
    assert f"{results(digits_run)['tasks']['b']['after_pruning']:.1%}" in page.text
    run = load_run(digits_run / "results.json")
    assert tables.ownership_table(run).sum().tolist() == [results(digits_run)["weights"]["total"] / 4] * 4
    assert tables.accuracy_matrix(run).loc["c", "a"] == results(digits_run)["tasks"]["a"]["top1"]


def test_seeds_share_a_row_and_unfinished_runs_stay_out_of_it():
    for seed in (0, 1):
        fit(f"runs/frozen{seed}", {"seed_everything": seed})
    fit("runs/stopped", {"seed_everything": 2, "trainer.max_epochs": 4})
    fit("runs/barely", {"model.norm": "per_task", "trainer.max_epochs": 1})
    fit("runs/tuned", {"model": "FineTune", "model.retrain_epochs": 1})
    shutil.copytree("runs/barely", "runs/killed", ignore=shutil.ignore_patterns("results.json", "*.csv"))
    table = tables.methods_table(load_runs("runs"))
    assert table[["runs", "unfinished"]].T.to_dict("list") == {
        "PackNetTask, norm per_task": [0, 2],
        "PackNetTask, norm frozen": [2, 1],
        "FineTune": [1, 0],
    }
    scores = [results(f"runs/frozen{seed}")["mean_top1"] for seed in (0, 1)]
    row = table.loc["PackNetTask, norm frozen"]
    assert [row["top1"], row["spread"]] == pytest.approx([statistics.mean(scores), statistics.stdev(scores)])
    assert row["stored_bytes"] == pytest.approx(
        Path("runs/frozen0/pack.safetensors").stat().st_size, rel=0.01
    )
    assert {"unfinished: 4 of 9 epochs", "unfinished: no epoch yet"} <= set(Page("runs").text)


def test_names_stay_text():
    names = ["<script>x</script>", r"$\frac{$", "_鳥 & co", "NA", "(free)"]
    write_images("images", ["<img src=x>", "b"], 3)
    page = Page(fit("<b>run", {"data.tasks": [{"name": name, "root": "images"} for name in names]}))
    assert "script" not in page.tags
    assert {*names, "<b>run"} <= set(page.text)
    assert any("<img src=x>" in text for text in page.text)
    for title, texts in page.figures.items():
        assert set(names) <= texts or title == "Loss and learning rates", title


def test_students_and_batchnorm_runs_have_their_own_figures(digits_run):
    teacher = {"model.teacher": digits_run / "pack.safetensors", "model.teacher_task": "a"}
    student = fit("student", {"model": "VIDStudent", "data.tasks": TASKS[:1], **teacher})
    logits_only = fit(
        "kd", {"model": "VIDStudent", "data.tasks": TASKS[:1], "model.losses": {"kd": 1}, **teacher}
    )
    page = Page(student, logits_only, fit("norm", {"model": "BNReference", "data.tasks": TASKS[:1]}))
    assert "vid_block2_block2" in page.figures["Information by pair"]
    assert "block2 from block2" in page.figures["Variance by channel"]
    assert "p50 of block3.norm" in page.figures["Percentiles of watched activations"]


def test_results_of_every_format_are_reported():
    assert "Ownership by layer" in Page(*(ROOT / "tests/fixtures").glob("format-*")).figures


def test_wrong_input_is_named(digits_run, capsys):
    assert "no run folder" in refusal(capsys, "report", "nowhere")
    assert "holds no run" in refusal(capsys, "report", ".")
    shutil.copytree(digits_run, "run")
    assert "must end in .html" in refusal(capsys, "report", "run", "--out", "run/pack.safetensors")
    Path("run/results.json").write_text(json.dumps({**results("run"), "format_version": 99}))
    assert "Upgrade packlight" in refusal(capsys, "report", "run")
    Path("run/results.json").write_text("{")
    assert "is damaged" in refusal(capsys, "report", "run")


def test_a_run_is_shown_by_class_where_it_has_the_counts(digits_run):
    shutil.copytree(digits_run, "run")
    assert cli("test", "--ckpt_path", "run/last.ckpt") == 0
    run, text = load_run("run"), Page("run").text
    assert {"By class, on held-out training images", "By class, as packlight test scored it"} <= set(text)
    for split in ("val", "test"):
        table = tables.classes_table(run, "c", split)
        assert sorted(table.index) == ["5", "6", "7"]
        hits = (table["recall"] * table["samples"]).sum()
        assert hits / table["samples"].sum() == pytest.approx(run.scores(split)["c"]["top1"])
        assert {f"{recall:.1%}" for recall in table["recall"]} <= set(text)
    drawn = figures.confusion_figure(run, "b").axes[0].images[0].get_array()
    assert drawn.diagonal().tolist() == pytest.approx(
        (100 * tables.classes_table(run, "b").loc[["3", "4"], "recall"]).tolist()
    )
    old = ROOT / "tests/fixtures/release-0.1/added-to-a-pack"
    assert "By class" not in Page(old).text
    with pytest.raises(PacklightError, match="no val confusion matrix of task 'a'"):
        tables.classes_table(load_run(old), "a")


def test_a_thousand_tasks_give_a_small_page_and_small_tables():
    found = results(ROOT / "tests/fixtures/release-0.1/on-a-base")
    scores = {f"task {number}": 1 - number / 2000 for number in range(1000)}
    task = {**next(iter(found["tasks"].values())), "confusion_counts": [[0, 0, 3], [1, 0, 1]]}
    found["tasks"] = {name: {**task, "top1": top1} for name, top1 in scores.items()}
    found["classes"] = {name: ["x", "y"] for name in scores}
    found["accuracy_matrix"] = {name: {name: top1} for name, top1 in scores.items()} | {"task 999": scores}
    layer = {"total": 2000, "owned": [0] * 1000, "masked": list(range(1000))}
    found["layers"] = {f"layer{number}.weight": layer for number in range(50)}
    Path("run").mkdir()
    Path("run/results.json").write_text(json.dumps(found))
    rows = (f"{n},{n},task {n // 4},train,0.5\n" for n in range(4000))
    Path("run/metrics.csv").write_text("epoch,step,task,phase,val_top1\n" + "".join(rows))

    page = Page("run")
    assert Path("out/page.html").stat().st_size < 1.5e6
    assert "median" in page.figures["Masks by layer"]
    assert [page.text.count(name) for name in ("task 0", "task 999")] == [3, 4]  # The weakest are by class.
    assert tables.history_table(load_run("run")).loc["task 500"].tolist() == [0.75, 0.75]
    sizes = {name: (len(rows), len(columns)) for name, (columns, rows) in flat_tables(found).items()}
    assert sizes == {"accuracy": (1999, 3), "per_class": (2000, 6), "confusion": (2000, 4)}

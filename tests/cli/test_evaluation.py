import base64
import io
import json
import shutil
import subprocess
import sys
import unicodedata
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics
from sklearn.datasets import load_digits
from support import cli, fit, pack_of, random_pack, refusal, results, write_images
from torchmetrics.functional.classification import multiclass_calibration_error

from packlight.data.samples import Samples
from packlight.inference.evaluation import score_predictions
from packlight.report import tables
from packlight.report.evaluation_page import render_evaluation
from packlight.report.evaluation_text import as_text
from packlight.report.runs import load_run
from packlight.targets.classes import Classes

# Not in the order of their folders, with one that is named like a split and two that could steer a display.
CLASSES = ["train", "café", "<script>two", "3", "four", "five\x1b[31m", "six"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Seven digits in train/ and val/, and a run that has half learnt them."""
    home, digits = tmp_path_factory.mktemp("evaluation"), load_digits()
    for digit, name in enumerate(CLASSES):
        for number, pixels in enumerate(digits.images[digits.target == digit][: 26 + digit]):
            folder = home / "images" / ("train" if number < 14 else "val") / name
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray((15 * pixels).astype(np.uint8)).save(folder / f"{number}.png")
    task = {"name": "digits", "root": str(home / "images"), "classes": CLASSES}
    fit(home / "run", {"data.tasks": [task], "data.augment": [], "model.prune_ratio": 0.5})
    return home


@pytest.fixture
def pack(home):
    shutil.copytree(home / "images", "images")
    return home / "run/pack.safetensors"


@pytest.fixture
def scored(pack, capsys):
    def scored(*args, status=0):
        capsys.readouterr()
        assert cli("evaluate", pack, *args, "--json") == status
        out, scored.err = capsys.readouterr()
        return json.loads(out)

    return scored


def write_table(rows, header="path,label,split"):
    Path("labels.csv").write_text("\n".join([header, *map(",".join, rows)]), "utf-8")
    return "labels.csv"


def rows_of(folder, *split):
    return [(str(file), file.parent.name, *split) for file in Path(folder).glob("*/*.png")]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.thumbnails = set(), [], {}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        assert attributes.get("href", "#").startswith("#")
        assert attributes.get("src", "data:").startswith("data:")
        if attributes.get("src", "").startswith("data:image/jpeg"):
            content = base64.b64decode(attributes["src"].partition(",")[2])
            self.thumbnails[attributes["alt"]] = Image.open(io.BytesIO(content))

    def handle_data(self, data):
        self.text.append(data)


def test_the_scores_are_those_of_the_run_and_of_scikit_learn(home, scored):
    found, recorded = scored("images"), results(home / "run")["tasks"]["digits"]
    assert 0.2 < found["top1"] < 0.95
    assert all(found[key] == recorded[key] for key in ("top1", "top5", "samples"))
    assert (found["task"], found["split"], found["classes"]) == ("digits", "val", CLASSES)

    files = sorted(Path("images/val").glob("*/*.png"))
    labels = np.array([CLASSES.index(file.parent.name) for file in files])
    pixels = torch.tensor(np.stack([Image.open(file).convert("RGB") for file in files]))
    with torch.no_grad():
        pack = pack_of(home / "run")
        temperature = pack.task("digits").parts["statistics"]["temperature"]
        scores = (pack.network("digits")(pixels.permute(0, 3, 1, 2) / 255) / temperature).softmax(1)
    predicted = scores.argmax(1).numpy()
    assert found["top1"] == metrics.accuracy_score(labels, predicted)
    assert found["top5"] == metrics.top_k_accuracy_score(labels, scores, k=5)
    assert found["confusion"] == metrics.confusion_matrix(labels, predicted).tolist()
    precision, recall, _, samples = metrics.precision_recall_fscore_support(
        labels, predicted, zero_division=0
    )
    for key, expected in {"precision": precision, "recall": recall, "samples": samples}.items():
        assert [found["per_class"][name][key] for name in CLASSES] == expected.tolist()
    ece = multiclass_calibration_error(scores, torch.tensor(labels), len(CLASSES), n_bins=15)
    assert found["ece"] == pytest.approx(float(ece), abs=1e-5)
    assert found["wrong"] == [
        {
            "path": str(files[row]),
            "label": CLASSES[labels[row]],
            "predicted": CLASSES[predicted[row]],
            "score": pytest.approx(float(scores[row].max()), abs=1e-5),
        }
        for row in scores.amax(1).argsort(descending=True).tolist()
        if labels[row] != predicted[row]
    ]

    run = load_run(home / "run")
    assert tables.confusion_table(run, "digits").to_numpy().tolist() == found["confusion"]
    by_class = tables.classes_table(run, "digits").loc[CLASSES].fillna(0)
    assert (by_class["precision"].tolist(), by_class["recall"].tolist()) == (list(precision), list(recall))


def test_every_form_of_the_same_images_gives_the_same_result(scored):
    expected = {**scored("images"), "split": None}
    assert "the val split of images" in scored.err
    assert scored("images/val") == {**expected, "split": "val"}
    assert scored(write_table(rows_of("images/val"), "File name,Class")) == expected
    assert scored(write_table(rows_of("images/val", "Test"))) == {**expected, "split": "test"}
    table = write_table(rows_of("images/train", "train") + rows_of("images/val", "valid"))
    assert scored(table) == {**expected, "split": "val"}
    assert scored(table, "--split", "train") == scored("images", "--split", "train")
    assert scored("images/val", "--batch-size", 5)["confusion"] == expected["confusion"]

    Path("images/val/café").rename(Path("images/val", unicodedata.normalize("NFD", "café")))
    Path("images/val/empty stranger").mkdir()
    Path("images/test").mkdir()
    assert scored("images")["confusion"] == expected["confusion"]
    shutil.copytree("images/val/six", "images/test/six")
    assert (scored("images")["split"], scored("images")["samples"]) == ("test", 18)
    for other in ("train", "val"):
        shutil.rmtree(f"images/{other}")
    assert scored("images")["samples"] == 18


@pytest.mark.parametrize("name", ["train", "six"])
def test_one_class_keeps_its_label(name, scored):
    row = CLASSES.index(name)
    whole = scored("images")["confusion"]
    expected = [cells if index == row else [0] * len(CLASSES) for index, cells in enumerate(whole)]
    shutil.copytree(f"images/val/{name}", f"few/{name}")
    assert scored("few")["confusion"] == scored(f"few/{name}")["confusion"] == expected
    assert scored("few")["per_class"]["four"]["samples"] == 0


def test_unreadable_images_are_named_and_the_rest_are_scored(scored):
    expected = scored("images")
    Path("images/val/six/cut\x1b.png").write_bytes(Path("images/val/six/14.png").read_bytes()[:60])
    table = write_table([*rows_of("images/val"), ("gone.png", "3")], "path,label")
    found = scored(table, "--html", "page.html", "--batch-size", 1, status=1)
    assert (found["confusion"], len(found["unreadable"])) == (expected["confusion"], 2)
    assert all(part in scored.err for part in ("gone.png", r"cut\x1b.png", "2 image(s) could not be read"))
    assert "gone.png" in Path("page.html").read_text("utf-8")


def test_the_page_and_the_terminal_show_the_numbers_and_keep_names_as_text(pack, scored, capsys):
    found = scored("images")
    assert cli("evaluate", pack, "images", "--html", "out/page.html") == 0
    printed, html = capsys.readouterr().out, Path("out/page.html").read_text("utf-8")
    page = Page(html)
    assert "script" not in page.tags
    assert "\x1b" not in printed + html
    shown = [f"{found[key]:.1%}" for key in ("top1", "top5", "ece")] + ["<script>two", r"five\x1b[31m"]
    shown += [f"{own['recall']:.1%}" for own in found["per_class"].values()]
    assert all(text in page.text and text in printed for text in shown)
    paths = {mistake["path"].replace("\x1b", r"\x1b"): mistake["path"] for mistake in found["wrong"]}
    assert page.thumbnails.keys() == paths.keys()
    for path, thumbnail in ((paths[name], own) for name, own in page.thumbnails.items()):
        assert abs(np.asarray(thumbnail.convert("L"), int) - np.asarray(Image.open(path))).mean() < 5


def test_images_without_a_mistake_get_a_page_too(pack, scored):
    for mistake in scored("images")["wrong"]:
        Path(mistake["path"]).unlink()
    assert cli("evaluate", pack, "images", "--html", "page.html") == 0
    assert {"100.0%", "Every image got its label."} <= set(Page(Path("page.html").read_text("utf-8")).text)


def test_few_classes_have_no_top5_and_a_task_is_chosen_by_name(capsys):
    random_pack("pack.safetensors", tasks=4)
    write_images("images", ["class 1", "class 0"])
    assert "Choose one with --task" in refusal(capsys, "evaluate", "pack.safetensors", "images")
    assert cli("evaluate", "pack.safetensors", "--task", "täsk 3", "images", "--json") == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["top5"], len(found["classes"]), found["samples"]) == (None, 5, 12)


def test_wrong_input_is_named(pack, capsys):
    def refused(*args):
        return refusal(capsys, "evaluate", pack, *args)

    assert "no folder or table" in refused("nowhere")
    Path("empty").mkdir()
    assert "no labelled images" in refused("empty")
    Path("empty/six").mkdir()
    assert "no labelled images" in refused("empty")
    assert "no labelled images" in refused(write_table([]))
    assert "none of the 1 image(s)" in refused(write_table([("gone.png", "six", "val")]))
    assert "an image without a label" in refused("images/val/six/14.png")
    assert "has no test split. It has 'val', 'train'" in refused("images", "--split", "test")
    assert "no test split" in refused("images/val", "--split", "test")
    assert "must end in .html" in refused("images", "--html", "labels.csv")
    assert "--batch-size" in refused("images", "--batch-size", 0)
    assert "cannot use the device" in refused("images", "--device", "abacus")
    shutil.copytree("images/val/six", "images/test")
    assert "has no test split" in refused("images", "--split", "test")
    write_images("images/val", ["Six", "owl"], 1)
    assert "images of 'Six', 'owl', and the task has no such class" in refused("images/val")
    assert "images of 'owl'" in refused(write_table([("a.png", "owl", "test")]))


def test_a_thousand_classes_and_many_mistakes_stay_small():
    classes, random = [f"class {number}" for number in range(1000)], np.random.default_rng(0)
    labels = {f"{number}.png": classes[number % 1000] for number in range(10_000)}
    guesses = [
        {"path": path, "label": classes[guess], "score": 0.5, "top_k": [], "task": "t", "known": None}
        for path, guess in zip(labels, random.integers(0, 1000, len(labels)), strict=True)
    ]
    samples = Samples.of_files([(path, classes.index(name)) for path, name in labels.items()])
    evaluation = score_predictions(guesses, samples, Classes(classes))
    html = render_evaluation(evaluation, "task", "images", None)
    assert len(html) < 1e6
    assert f"The first 2,000 of {len(evaluation.wrong):,} mistakes" in html
    assert len(as_text(evaluation).splitlines()) < 60


def test_it_imports_no_lightning(pack):
    program = (
        "import sys; from packlight.cli.main import main; assert main(sys.argv[1:]) == 0;"
        "assert not [name for name in sys.modules if 'lightning' in name.partition('.')[0]]"
    )
    args = [sys.executable, "-c", program, "evaluate", pack, "images", "--html", "page.html"]
    subprocess.run(args, check=True, capture_output=True)

"""From a first model to its wrong labels, the images worth labelling, where it looks, and a better model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import binomtest
from support import ON_A_BASE, cli, fit, pack_of, refusal, results, tiny_vit, write_images

from packlight.inference.heat_maps import placed
from packlight.inference.picking import picks
from packlight.networks.classifier import Preprocess
from packlight.report import gallery

PACK, TRUSTED = "run/pack.safetensors", "--allow-import"
MARKUP = "<b>dog"


def trained(folder="run", **settings):
    return fit(folder, {**ON_A_BASE, "data.tasks": [{"name": "pets", "root": "pets"}], **settings})


def printed(capsys, *args):
    capsys.readouterr()
    assert cli(*args, TRUSTED) == 0
    return capsys.readouterr().out


@pytest.fixture
def pets():
    write_images("pets/train", ("cat", MARKUP), 20), write_images("pets/val", ("cat", MARKUP), 12, seed=1)


def swap(split):
    for old, new in (("cat", "other"), (MARKUP, "cat"), ("other", MARKUP)):
        Path("pets", split, old).rename(Path("pets", split, new))


def test_review_finds_planted_labels_and_copies(pets, capsys):
    planted = {shutil.move(f"pets/train/cat/{n}.png", f"pets/train/{MARKUP}/moved{n}.png") for n in range(3)}
    Image.open("pets/train/cat/5.png").save("pets/val/cat/again.bmp")
    trained()
    found = json.loads(printed(capsys, "review", PACK, "pets", "--json", "--html", "page.html"))
    assert {(one["path"], one["label"], one["suggested"]) for one in found["suspects"]} == {
        (path, MARKUP, "cat") for path in planted
    }
    assert list(map(sorted, found["duplicates"])) == [["pets/train/cat/5.png", "pets/val/cat/again.bmp"]]
    assert found == pack_of("run").review("pets")
    page = Path("page.html").read_text()
    assert (page.count("<figure>"), MARKUP in page) == (5, False)
    assert "3 of 40 images may be mislabelled" in printed(capsys, "review", PACK, "pets")


def test_against_and_an_update_say_whether_the_difference_is_real(pets, capsys):
    swap("train"), trained("old"), swap("train")
    capsys.readouterr()
    trained(**{"model.pack": "old/pack.safetensors", "model.update": ["pets"]})
    assert "The update of 'pets' is better than the old task: +100.0 points" in capsys.readouterr().out
    found = json.loads(
        printed(capsys, "evaluate", PACK, "pets", "--against", "old/pack.safetensors", "--json")
    )
    assert (found["difference"], found["p_value"]) == (1, pytest.approx(binomtest(24, 24).pvalue))
    assert found.items() >= results("run")["tasks"]["pets"]["against_old"].items()
    assert not {"against_old", "hits_before"} & pack_of("run").results["pets"].keys()
    assert "is worse" in printed(capsys, "evaluate", "old/pack.safetensors", "pets", "--against", PACK)
    assert "may be no different" in printed(capsys, "evaluate", PACK, "pets", "--against", PACK)


def test_against_scores_no_image_that_either_pack_trained_on():
    write_images("pets", count=40)
    one, other = (pack_of(trained(f"run{n}", **{"data.split_seed": n, "data.holdout": 0.5})) for n in (0, 1))
    alone, both = one.evaluate("pets")["samples"], one.evaluate("pets", against=other)["samples"]
    assert alone / 4 < both < 3 * alone / 4
    assert both == other.evaluate("pets", against=one)["samples"]


def test_picks_are_uncertain_and_unlike_each_other():
    features = torch.eye(4)[[0, 0, 0, 1, 2, 3]]
    assert picks([0.1, 0.0, 0.1, 0.3, 0.99, 0.2], features.__getitem__, 3) == [1, 5, 3]
    assert sorted(picks([0.5] * 6, features.__getitem__, 9)) == [*range(6)]


def test_pick_prints_the_images_between_the_classes(pets, capsys):
    trained(), write_images("new", ("cat", MARKUP), 5, seed=2)
    Image.blend(*(Image.open(f"new/{name}/0.png") for name in ("cat", MARKUP)), 0.5).save("new/between.png")
    lines = [*map(json.loads, printed(capsys, "predict", PACK, "new", "--pick", 3).splitlines())]
    assert (len(lines), lines[0]["path"]) == (3, "new/between.png")
    assert "1 or more" in refusal(capsys, "predict", PACK, "new", "--pick", 0)


def write_spots(root, count, seed):
    """A red or a green spot somewhere on grey. Returns each one's centre, as shares of height and width."""
    random, centres = np.random.default_rng(seed), {}
    for number in range(count):
        pixels, (top, left) = random.integers(110, 130, (32, 64, 3), np.uint8), random.integers(0, 4, 2)
        pixels[8 * top : 8 * top + 8, 16 * left : 16 * left + 16] = 255 * np.eye(3)[number % 2]
        (file := Path(root, "rg"[number % 2], f"{number}.png")).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(file)
        centres[str(file)] = (top + 0.5) / 4, (left + 0.5) / 4
    return centres


@pytest.mark.parametrize("kind", ["lowrank", "mask", "gains", "shared out", "vit"])
def test_a_heat_map_peaks_on_what_decides(kind, capsys):
    write_spots("pets", 60, 0)
    settings = {
        "shared out": {"model.base": False},
        "vit": {"model.backbone": tiny_vit("vit"), "model.backbone_args": {"stages": [1, 3]}},
    }.get(kind, {"model.adapter": kind})
    trained(**settings, **{"data.image_size": [16, 16]})
    centres, predictor, hits = write_spots("new", 10, 1), pack_of("run").predictor(), 0
    for line in map(json.loads, printed(capsys, "predict", PACK, "new", "--heat-maps", "maps").splitlines()):
        assert Image.open(line["heat_map"]).size == (256, 128)
        heat = np.asarray(predictor.heat_overlay(line["path"], "pets", line["label"], (64, 32)))[..., 0]
        peak = np.array(np.unravel_index(heat.argmax(), heat.shape)) / heat.shape
        hits += np.abs(peak - centres[line["path"]]).max() < 0.2
    assert (hits >= 8, len([*Path("maps").iterdir()])) == (True, 10)


def test_a_map_covers_only_what_the_task_sees():
    heat = placed(np.ones((4, 4), np.float32), Preprocess(8, 16, keep_aspect=True), (40, 20))
    assert (heat[5:15, 15:25].min(), heat.sum()) == pytest.approx((1, 100))


def test_the_page_groups_links_enlarges_and_counts_on_a_dark_phone(pets, browser, monkeypatch, capsys):
    def find(selector):
        return browser.find_element("css selector", selector)

    other = {"name": "other", "root": str(write_images("other", ("a", "b", "c"), 8, (8, 8), 3))}
    fit("run", {**ON_A_BASE, "data.tasks": [{"name": "pets", "root": "pets"}, other]}), swap("val")
    monkeypatch.setattr(gallery, "MOST_PICTURES", 6)
    printed(capsys, "evaluate", PACK, "pets", "--html", "page.html")
    dark = {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", dark)
    browser.get(Path("page.html").absolute().as_uri())
    assert all(said in find("body").text for said in ("18 of 24 are not", "Where the images went", "known"))
    assert find("body").value_of_css_property("background-color") == "rgba(21, 25, 30, 1)"
    assert browser.execute_script("return document.documentElement.scrollWidth") == 360
    link = browser.find_element("link text", MARKUP)
    assert find(link.get_dom_attribute("href")).text == f"Labelled {MARKUP} 3 of 12"
    small = find("figure img").rect["width"]
    find("figure label").click()
    assert find("figure img").rect["width"] > 2 * small
    assert not find(".heat").is_displayed()
    find("#heat").click()
    assert find(".heat").rect == find("figure img").rect

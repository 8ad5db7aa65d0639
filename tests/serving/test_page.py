"""The page in Chromium, at the size of a phone."""

import base64
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from running_server import serving, wait_for
from selenium.webdriver.support.select import Select

from packlight import load_pack

MARKUP = "<img src=x onerror=alert(1)>&amp;" + "long" * 12
DROP = """
const transfer = new DataTransfer();
transfer.items.add(new File([Uint8Array.from(atob(arguments[0]), (one) => one.charCodeAt(0))], arguments[1]));
document.body.dispatchEvent(new DragEvent("drop", { dataTransfer: transfer, bubbles: true }));
"""


@pytest.fixture
def find(browser):
    return lambda selector: browser.find_elements("css selector", selector)


@pytest.fixture
def texts(browser):
    script = "return [...document.querySelectorAll(arguments[0])].map((one) => one.textContent)"
    return lambda selector: browser.execute_script(script, selector)


def test_photos_get_labels_and_names_stay_text(browser, find, texts, pack, images, tmp_path):
    load_pack(pack).renamed("cool", MARKUP).save("renamed")
    Image.fromarray((np.indices((8, 8)).sum(0) % 2 * 255).astype(np.uint8)).save("board.png")
    (tmp_path / "notes.png").write_text("no image")
    photos = [images / "warm/val/red/0.png", tmp_path / "board.png", tmp_path / "notes.png"]
    with serving("renamed", tmp_path, "--api-key", "sesame", "--known-rate", 0.999) as server:
        browser.get(server.url)
        wait_for(find("#key")[0].is_displayed)
        find("#key")[0].send_keys("sesame\n")
        wait_for(lambda: texts("option") == ["Find the task", "warm", MARKUP])
        find("#photos")[0].send_keys("\n".join(map(str, photos)))
        blue = base64.b64encode((images / "cool/train/blue/0.png").read_bytes()).decode()
        browser.execute_script(DROP, blue, MARKUP)
        wait_for(lambda: len(texts("h2")) == 4 and "…" not in texts("h2"))
        assert texts("h2") == ["blue", "red", "None of these", "No answer"]
        assert (texts(".file")[0], texts(".task")[:2]) == (MARKUP, [f"Task: {MARKUP}", "Task: warm"])
        assert "not a JPEG" in texts("article .problem")[3]
        score = load_pack(pack, allow_import=True).predictor().predict(photos[:1])[0]["score"]
        assert float(texts("article:nth-child(2) li span")[0][:-1]) == pytest.approx(100 * score, abs=0.1)
        assert [one.get_property("naturalWidth") for one in find("img:not(.heat)")] == [8, 8, 8, 0]
        assert browser.execute_script("return document.documentElement.scrollWidth") == 360

        Select(find("#task")[0]).select_by_visible_text("warm")
        find(".again")[0].click()
        wait_for(lambda: texts(".task")[0] == "Nearest task: warm")
        assert texts("h2") == ["None of these", "blue", "red", "None of these", "No answer"]
        assert [one.is_displayed() for one in find(".doubt")] == [True, False, False, True, False]
        assert server.log.count("POST") == 5
        find(".remove")[1].click()
        assert texts("h2")[:2] == ["None of these", "red"]
        loaded = browser.execute_script(
            "return performance.getEntriesByType('resource').map((one) => one.name)"
        )
        assert loaded and all(name.startswith(server.url) for name in loaded)


def test_a_switch_lays_the_heat_map_over_the_photo(browser, pack, images, tmp_path):
    Image.open(images / "warm/val/red/0.png").resize((16, 8)).save("wide.png")
    with serving(pack, tmp_path) as server:
        browser.get(server.url)
        browser.find_element("id", "photos").send_keys(str(tmp_path / "wide.png"))
        wait_for(lambda: browser.find_elements("css selector", "li"))
        photo, heat = browser.find_elements("css selector", "img")
        assert not heat.is_displayed()
        browser.find_element("id", "heat").click()
        wait_for(lambda: heat.is_displayed() and heat.get_property("naturalWidth"))
        assert (heat.get_property("naturalWidth"), heat.get_property("naturalHeight")) == (16, 8)
        assert heat.rect == photo.rect


def test_a_wrong_key_and_a_stopped_server_are_named_and_can_be_retried(
    browser, find, texts, pack, images, tmp_path
):
    def enter(key):
        find("#key")[0].clear()
        find("#key")[0].send_keys(f"{key}\n")

    with serving(pack, tmp_path, "--api-key", "sesame") as server:
        browser.get(server.url)
        wait_for(find("#key")[0].is_displayed)
        enter("wrong")
        wait_for(lambda: texts("#problem") == ["The server refused that API key."])
        enter("sesame")
        wait_for(lambda: len(find("option")) == 3)
        Select(find("#task")[0]).select_by_visible_text("cool")
    find("#photos")[0].send_keys(str(images / "cool/train/blue/0.png"))
    wait_for(lambda: texts("h2") == ["No answer"] and find("#retry")[0].is_displayed())
    assert all("may have stopped" in text for text in texts(".problem"))
    assert not find("#key")[0].is_displayed()
    Path("second").mkdir()
    with serving(pack, tmp_path / "second", "--api-key", "other", "--port", server.url.rpartition(":")[2]):
        find("#retry")[0].click()
        wait_for(find("#key")[0].is_displayed)
        enter("other")
        wait_for(lambda: texts("h2") == ["blue"])
        assert (texts("option:checked"), texts(".problem")) == (["cool"], ["", ""])


def test_a_dropped_folder_is_searched_and_the_tasks_follow_the_pack(
    browser, find, texts, pack, images, tmp_path
):
    (tmp_path / "album/deeper").mkdir(parents=True)
    Image.open(images / "warm/val/red/0.png").save("album/a.tiff")
    shutil.copy(Path(__file__).parents[1] / "data/colours.heic", "album/deeper")
    for name in ("notes.txt", ".hidden.png"):
        Path("album", name).write_text("no image")
    with serving(pack, tmp_path) as server:
        browser.get(server.url)
        wait_for(lambda: len(find("option")) == 3)
        Select(find("#task")[0]).select_by_visible_text("cool")
        data = {"items": [], "files": [str(tmp_path / "album")], "dragOperationsMask": 1}
        for kind in ("dragEnter", "dragOver", "drop"):
            browser.execute_cdp_cmd("Input.dispatchDragEvent", {"type": kind, "x": 50, "y": 50, "data": data})
        wait_for(lambda: texts("h2") and "…" not in texts("h2"))
        assert (texts(".file"), texts("article .problem")) == (["a.tiff", "colours.heic"], ["", ""])
        wait_for(lambda: all(one.get_property("naturalWidth") for one in find("img:not(.heat)")))

        load_pack(pack).renamed("cool", "cold").save(server.pack)
        wait_for(lambda: "again" in server.log)
        browser.execute_script("window.dispatchEvent(new Event('focus'))")
        wait_for(lambda: texts("option") == ["Find the task", "warm", "cold"])
        assert texts("#notice") == ["The pack no longer has the task cool."]

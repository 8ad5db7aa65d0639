"""Tasks of 16-bit images, from `fit` to `predict`."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import fit, fit_args, pack_bytes, pack_of, refusal, write_images

from packlight.errors import PacklightError
from packlight.training import planning


def task(name, bits=None, classes=("cat", "dog"), seed=0):
    """Grey images of two brightnesses. With `bits`, they are stored in 16-bit files."""
    write_images(name, classes, 12, seed=seed)
    for file in Path(name).rglob("*.png"):
        with Image.open(file) as image:
            grey = np.asarray(image)[..., 0]
        Image.fromarray(grey.astype(np.uint16) << (bits - 8) if bits else grey).save(file)
    return {"name": name, "root": name}


@pytest.mark.parametrize("augment", ["crop", "resized_crop"])
def test_a_task_answers_for_its_16_bit_files_as_for_their_8_bit_copies(augment):
    task("plain")
    pack = pack_of(fit("run", {"data.tasks": [task("deep", 12)], "data.augment": [augment]}))
    assert pack.preprocess("deep").bits == 12
    with Image.open("deep/dog/0.png") as image:
        first, *others = pack.predictor().predict(["plain/dog/0.png", "deep/dog/0.png", image])
    assert [one["score"] for one in others] == pytest.approx([first["score"]] * 2)


def test_a_task_that_an_image_is_too_deep_for_is_not_asked():
    predictor = pack_of(fit("run", {"data.tasks": [task("a", 10), task("b", 16, "xy", 1)]})).predictor()
    images = ["b/x/0.png", "a/cat/0.png", "b/x/1.png"]
    assert [line["task"] for line in predictor.predict(images)] == ["b", "a", "b"]
    with pytest.raises(PacklightError, match="had 10 bits"):
        predictor.predict(images, "a")


def test_a_run_that_began_with_the_old_decoding_ends_with_it(monkeypatch):
    settings = {"data.tasks": [task("deep", 12)]}
    with monkeypatch.context() as old:
        old.setattr(planning, "preprocess_for", lambda name, splits, usual: usual)
        fit("whole", settings)
        fit("run", settings | {"trainer.max_epochs": 1})
    fit("run", settings | {"ckpt_path": "run/last.ckpt"})
    assert pack_bytes("run") == pack_bytes("whole")
    assert not pack_of("run").preprocess("deep").follow_metadata


def test_fit_refuses_blank_images(capsys):
    write_images("images")
    for file in Path("images").rglob("*.png"):
        with Image.open(file) as image:
            image.putalpha(0)
            image.save(file)
    error = refusal(capsys, *fit_args("run", {"data.tasks": [{"name": "t", "root": "images"}]}))
    assert "are blank" in error
    assert "transparent" in error

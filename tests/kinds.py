"""A small task of each target. Each has a background of its own, by which a pack finds it."""

import csv
from pathlib import Path

import numpy as np
from colours import COLOURS, paint
from PIL import Image
from support import fit

SPOTS = {"red": (250, 0, 0), "green": (0, 250, 0), "light blue": (0, 120, 250)}
TARGETS = {"warm": "class", "spots": "labels", "level": "number", "parts": "normal"}


def _ground(chance, colour):
    return colour + chance.normal(0, 10, (16, 16, 3))


def _save(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)


def write_table(path, header, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return Path(path)


def _split(number):
    return "val" if number % 3 == 2 else "train"


def spots(root, count=150):
    chance, rows = np.random.default_rng(1), []
    for number in range(count):
        pixels, present = _ground(chance, (20, 20, 20)), chance.random(3) < 0.4
        for place, colour in enumerate(SPOTS.values()):
            pixels[2:14, 1 + 5 * place : 5 + 5 * place] += present[place] * np.array(colour)
        _save(pixels, root / f"images/{number}.png")
        rows.append([f"images/{number}.png", ";".join(np.array([*SPOTS])[present]), _split(number)])
    write_table(root / "labels.csv", ["path", "tags", "split"], rows)


def level(root, count=150):
    """Its numbers are far from 0 and 1, and carry noise of deviation 10."""
    chance, rows = np.random.default_rng(2), []
    for number, amount in enumerate(chance.random(count)):
        _save(_ground(chance, (130 + 100 * amount, 0, 230)), root / f"images/{number}.png")
        rows.append(
            [f"images/{number}.png", f"{5000 + 400 * amount + chance.normal(0, 10):.2f}", _split(number)]
        )
    write_table(root / "labels.csv", ["path", "grams", "split"], rows)


def parts(root):
    """In MVTec AD's layout."""
    chance = np.random.default_rng(3)
    for folder, count in {"train/good": 60, "test/good": 40, "test/hole": 12}.items():
        for number in range(count):
            pixels, mask = _ground(chance, (220, 220, 120)), np.zeros((16, 16))
            if folder == "test/hole":
                top, left = 4 * chance.integers(4, size=2)
                pixels[top : top + 4, left : left + 4], mask[top : top + 4, left : left + 4] = 0, 255
                _save(mask, root / f"ground_truth/hole/{number}_mask.png")
            _save(pixels, root / folder / f"{number}.png")


def write_all(root):
    for split, count in {"train": 12, "val": 6}.items():
        paint(root / "warm" / split, COLOURS["warm"], count)
    for write in (spots, level, parts):
        write(root / write.__name__)
    return root


def entries(root, names=TARGETS):
    return [{"name": name, "root": str(root / name), "target": TARGETS[name]} for name in names]


def on_stages(backbone):
    arguments = {
        "model.backbone_args": {"stages": [1, 3], "dynamic_img_size": True},
        "model.retrain_epochs": ...,
    }
    return {"model.backbone": backbone, **arguments, "data.image_size": [16, 16]}


def train(folder, world, names=TARGETS, **settings):
    return fit(folder, {**on_stages(world.backbone), "data.tasks": entries(world.root, names), **settings})

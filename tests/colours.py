"""Small tasks of coloured squares, which a pack can tell apart without their names."""

from pathlib import Path

import numpy as np
from PIL import Image
from support import ON_A_BASE, fit

# Two tasks share a class name, and cool's teal is twin's cyan under another.
COLOURS = {
    "warm": {"red": (200, 30, 30), "other": (200, 150, 30)},
    "cool": {"blue": (30, 30, 200), "other": (30, 200, 30), "teal": (30, 170, 170)},
    "twin": {"cyan": (30, 170, 170), "grey": (110, 110, 110)},
}


def paint(root, colours, count, seed=0):
    chance = np.random.default_rng([seed, *str(Path(root).parts[-2:]).encode()])
    for name, colour in colours.items():
        Path(root, name).mkdir(parents=True)
        for index in range(count):
            pixels = colour + chance.normal(0, 4, 3) + chance.normal(0, 12, (8, 8, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(Path(root, name, f"{index}.png"))
    return Path(root)


def paint_tasks(root, validation):
    """Every task, with 12 training images of each class and this many to validate on."""
    for task, colours in COLOURS.items():
        paint(root / task / "train", colours, 12)
        paint(root / task / "val", colours, validation)
    return root


def train(folder, images, tasks=COLOURS, **settings):
    listed = [{"name": task, "root": str(images / task)} for task in tasks]
    return fit(folder, {**ON_A_BASE, "model.epochs": 4, "data.tasks": listed, **settings})

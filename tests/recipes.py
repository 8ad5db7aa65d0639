"""Small runs that between them use every method and adapter, for the tests of devices and launchers."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from support import DROPOUT_NET, ON_A_BASE, TASKS, WIDTHS

from packlight.networks.builtin import convnet
from packlight.networks.classifier import IMAGENET_MEAN, IMAGENET_STD, Standardise
from packlight.seeds import seeded

TWO = {"data.tasks": TASKS[:2], "data.holdout": 0.05}
ONE = {**TWO, "data.tasks": TASKS[:1]}
TEACHER = {
    "teacher": "recipes.teacher",
    "teacher_preprocess": {"size": 12},
    "teacher_classes": ["2", "1", "0"],
}
EVERY_LOSS = dict.fromkeys(("vid", "fitnet", "attention", "vid_lp", "kd", "dkd"), 0.1)

# Those whose finished tasks never change.
PACKS = {
    "scratch": {**TWO, **DROPOUT_NET, "model.prune_steps": 2},
    "scratch-masks": {**TWO, "model.norm": "per_task", "model.masks": True, "model.mask_lr": 0.1},
    "gains": {**TWO, **ON_A_BASE, "model.adapter": "gains"},
    "lowrank": {**TWO, **ON_A_BASE},
    "mask": {**TWO, **ON_A_BASE, "model.adapter": "mask", "model.mask_lr": 0.1},
    "taught": {**TWO, "model.teachers": [{"task": "a", **TEACHER}, {"task": "b", "teacher": "self"}]},
}
RECIPES = {
    **PACKS,
    "budget": {**TWO, "model.accuracy_budget": 0.1, "model.patience": 1, "data.holdout": 0.3},
    "Classifier": {"model": "Classifier", **ONE, "data.augment": ["crop", "flip"]},
    "VIDStudent": {
        "model": "VIDStudent",
        **ONE,
        **{f"model.{key}": value for key, value in TEACHER.items()},
        "model.losses": EVERY_LOSS,
    },
    "BNReference": {"model": "BNReference", **ONE},
    **{
        name: {"model": name, **TWO}
        for name in ("ClassifierOnly", "IndividualNetworks", "JointTraining", "LwF", "FineTune")
    },
}


def teacher():
    """A network that has learnt the digits 2, 1 and 0, in that order."""
    digits = load_digits(n_class=3)
    images = torch.tensor(digits.images[:90, None] / 16, dtype=torch.float32).expand(-1, 3, -1, -1)
    images = Standardise(IMAGENET_MEAN, IMAGENET_STD)(F.interpolate(images, 12, mode="bilinear"))
    with seeded("a taught teacher"), torch.enable_grad():
        network = convnet(3, WIDTHS)
        optimizer = torch.optim.Adam(network.parameters(), 0.02)
        for _ in range(30):
            optimizer.zero_grad()
            F.cross_entropy(network(images), 2 - torch.tensor(digits.target[:90])).backward()
            optimizer.step()
    return network

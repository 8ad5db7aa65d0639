"""What `pretrained_task` costs a published network, on ImageNet photos that it was not pruned with.

PHOTOS is a clone of EliSchwartz/imagenet-sample-images, which has one photo of each class.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import timm
import torch

import packlight
from packlight.inference.amending import batches_of
from packlight.networks.classifier import Standardise

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--backbone", default="resnet18.a1_in1k")
    options = parser.parse_args()
    photos = sorted(options.photos.glob("n*.JPEG"))  # By WordNet id, which is the order of the classes.
    with tempfile.TemporaryDirectory() as scratch:
        (given := Path(scratch, "given")).mkdir()
        for photo in photos[::2]:
            shutil.copy(photo, given)
        later = {"name": "later", "source": "digits", "classes": ["0", "1"], "per_class": 4}
        first = {"name": "imagenet", "images": str(given)}
        short = {"epochs": 1, "retrain_epochs": 0, "statistics": False, "holdout": 0.02}
        pack = packlight.fit(
            later, f"{scratch}/run", backbone=options.backbone, pretrained_task=first, **short
        )
        way, pruned = pack.preprocess("imagenet"), pack.network("imagenet")
    dense = torch.nn.Sequential(
        Standardise(way.mean, way.std), timm.create_model(options.backbone, True)
    ).eval()
    labels = torch.arange(len(photos))[1::2]
    for name, network in {"dense": dense, "pruned by half": pruned}.items():
        with torch.no_grad():
            answers = torch.cat(
                [network(batch).argmax(1) for batch in batches_of([*map(str, photos[1::2])], way)]
            )
        print(f"{name}: top-1 {(answers == labels).double().mean():.1%} on {len(labels)} photos")

"""What `pretrained_task` has cost a published network, on ImageNet photos that it was not pruned with.

The photos are those that domain_data.py writes to photos/test, each named after its class's WordNet id.
"""

import argparse
from pathlib import Path

import timm
import torch

import packlight
from packlight.inference.amending import batches_of
from packlight.networks.classifier import Standardise

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pack", type=Path)
    parser.add_argument("photos", type=Path)
    options = parser.parse_args()
    pack, photos = packlight.load_pack(options.pack), sorted(options.photos.glob("n*.JPEG"))
    way, names = pack.preprocess(pack.tasks[0]), timm.data.ImageNetInfo().label_names()
    labels = torch.tensor([names.index(photo.name.partition("_")[0]) for photo in photos])
    published = timm.create_model(pack.contents.spec.name, pretrained=True)
    networks = {
        "dense": torch.nn.Sequential(Standardise(way.mean, way.std), published).eval(),
        "pruned": pack.network(pack.tasks[0]),
    }
    for name, network in networks.items():
        with torch.no_grad():
            batches = (few for batch in batches_of([*map(str, photos)], way) for few in batch.split(8))
            answers = torch.cat([network(batch).argmax(1) for batch in batches])
        print(f"{name}: top-1 {(answers == labels).double().mean():.1%} on {len(labels)} photos")
